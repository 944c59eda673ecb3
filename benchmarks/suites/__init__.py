"""One module for each suite, whose `run(report)` takes its figures."""
