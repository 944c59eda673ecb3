"""`zmqvec watch`: a read-only page that shows a pool of workers. Nothing here is public."""
