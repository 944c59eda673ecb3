"""The worker: a server that hosts batches of envs in runner processes, and never runs env code itself."""
