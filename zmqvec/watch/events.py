"""The page's list of what has happened, with repeats folded into one line."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Any

# Other kinds are routine. Workers report the kinds in section 7.12 of the protocol, and `pool.py` the rest.
_LEVELS = {
    **dict.fromkeys(("crash", "kill", "env_error", "failed_open", "down", "refused", "hung"), "failure"),
    **dict.fromkeys(("expiry", "draining", "restarted"), "warning"),
    **dict.fromkeys(("recovery", "back"), "recovery"),
    "move": "move",
}
_KEPT = 60  # Lines of routine, and as many others: busy clients must not push a failure off the list.
_FOLD_SECONDS = 10.0
_MOST_WORKERS = 1000


@dataclass
class _Line:
    subject: tuple[str, str, str, str]  # Kind, client, env, and for a failure of envs the worker.
    time: float
    text: str
    count: int = 0
    workers: set[str] = field(default_factory=set)


class Events:
    def __init__(self) -> None:
        self._routine: deque[_Line] = deque(maxlen=_KEPT)
        self._notable: deque[_Line] = deque(maxlen=_KEPT)

    def add(self, time: float, worker: str, kind: str, text: str, client: str = "", env: str = "") -> None:
        lines = self._notable if kind in _LEVELS else self._routine
        subject = (kind, client, env, worker if client and _LEVELS.get(kind) == "failure" else "")
        alike = (each for each in lines if each.subject == subject and abs(time - each.time) < _FOLD_SECONDS)
        if line := next(alike, None):
            lines.remove(line)
        else:
            line = _Line(subject, time, text)
        if time >= line.time:
            line.time, line.text = time, text
        line.count += 1
        if len(line.workers) < _MOST_WORKERS:
            line.workers.add(worker)
        if len(lines) == _KEPT:
            # Not simply the first: a worker's first report brings events from long ago.
            oldest = min(lines, key=lambda each: each.time)
            if oldest.time > line.time:
                return
            lines.remove(oldest)
        lines.append(line)

    def view(self, now: float) -> list[dict[str, Any]]:
        """Return the lines, newest first."""
        return [
            {
                "age_seconds": now - line.time,
                "kind": line.subject[0],
                "level": _LEVELS.get(line.subject[0], "routine"),
                "client": line.subject[1],
                "env": line.subject[2],
                "text": line.text,
                "count": line.count,
                "worker": min(line.workers),
                "workers": len(line.workers),
            }
            for line in sorted((*self._routine, *self._notable), key=lambda line: -line.time)
        ]
