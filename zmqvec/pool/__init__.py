"""Finding workers, placing batches on them, and moving those while a client runs."""
