"""What a client remembers of its envs, and the requests that make them again from that. No I/O."""
