"""Counting the calls that a thread makes, of Python's functions and of built-in ones."""

import os
from collections import Counter


class CallCounter:
    """A function for `sys.setprofile`."""

    def __init__(self):
        self._counts = Counter()

    def __call__(self, frame, event, argument):
        if event in ("call", "c_call"):
            self._counts[frame.f_code, argument.__name__ if event == "c_call" else ""] += 1

    def take(self):
        """Return the counts by function, and start again. A built-in is listed under its caller."""
        counts, self._counts = self._counts, Counter()
        named = Counter()
        for (code, built_in), count in counts.items():
            named[
                f"{os.path.basename(code.co_filename)}:{code.co_firstlineno} {code.co_name} {built_in}"
            ] += count
        return named
