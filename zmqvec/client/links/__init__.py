"""The ways to reach a batch. Each is a `Link`, and `Links` picks one for each batch."""
