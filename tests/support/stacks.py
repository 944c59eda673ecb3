"""Print a log with the stacks in it shortened, so that those of a run that hung fit on its last screen.

    python -m tests.support.stacks FILE

Each thread gets one line, innermost call first, without the calls of pytest and of thread pools. Threads that
are in the same place share a line.
"""

import re
import sys
from collections import Counter
from pathlib import Path

_STACK = r"(?:Current thread|Thread) 0x.*\n(?:  .*\n)*\n?"  # As faulthandler writes it.
_CALL = re.compile(r'File "(.*)", line (\d+) in (.*)')
_PLUMBING = re.compile(r"/(_pytest|pluggy|xdist|execnet)/|/futures/thread\.py|/bin/pytest$")


def _one_line(stack):
    return " < ".join(
        f"{function} ({Path(file).name}:{line})"
        for file, line, function in _CALL.findall(stack)
        if not (_PLUMBING.search(file) or function.startswith("_bootstrap"))
    )


def _shorten(stacks):
    places = Counter(map(_one_line, re.findall(_STACK, stacks[0])))
    return "".join(f"{count} in {place or 'no call of ours'}\n" for place, count in places.items())


if __name__ == "__main__":
    print(re.sub(f"(?:{_STACK})+", _shorten, Path(sys.argv[1]).read_text(errors="replace")), end="")
