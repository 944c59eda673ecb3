"""The ways to reach a batch. Each is a `Link`, and the router picks one for each batch."""
