"""One env's state as data. `state.py` is the way in, and docs/snapshots.md gives the format."""
