"""The client: many batches on many workers, presented as one vector env."""
