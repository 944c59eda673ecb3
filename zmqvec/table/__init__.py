"""A step as rows: a column for each leaf of a space and each info, and the shared memory that holds them."""
