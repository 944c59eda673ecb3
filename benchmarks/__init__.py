"""Every published speed figure of zmqvec. Run `python -m benchmarks --help` from the checkout."""
