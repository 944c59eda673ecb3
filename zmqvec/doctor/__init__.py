"""`zmqvec doctor`: what can be promised for an env. `findings.py` is the way in."""
