"""Speeds and returns over time, in bounded memory: each span keeps as many points, of its own length."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

SPANS = (300, 3600, 86400)  # Seconds.
_POINTS = 300
_MOST_KEYS = 64  # Clients, and pairs of a client and an env, in one point.
_MOST_BANDS, _MOST_LINES = 8, 4

Run = tuple[str, str]  # A client and an env.
Ended = dict[Run, tuple[float, float]]  # How many episodes ended, and the sum of their returns.


@dataclass
class _Point:
    """Sums over the samples that fell into one stretch of time."""

    number: int
    time: float = 0.0  # Of the last sample.
    samples: int = 0
    total_speed: float = 0.0
    speeds: dict[str, float] = field(default_factory=dict)
    ended: Ended = field(default_factory=dict)


def add_ended(into: Ended, more: Ended) -> None:
    for run, (count, total) in more.items():
        if run in into or len(into) < _MOST_KEYS:
            old_count, old_total = into.get(run, (0, 0.0))
            into[run] = (old_count + count, old_total + total)


class History:
    def __init__(self) -> None:
        self._points = {span: deque[_Point](maxlen=_POINTS) for span in SPANS}

    def add(self, now: float, speeds: Mapping[str, float], ended: Ended) -> None:
        """Record each client's steps per second, and the episodes that ended since the last call."""
        fastest = sorted(speeds, key=lambda client: -speeds[client])
        for span, points in self._points.items():
            number = int(now * _POINTS / span)
            if not points or points[-1].number != number:
                points.append(_Point(number))
            point = points[-1]
            point.time, point.samples = now, point.samples + 1
            point.total_speed += sum(speeds.values())
            for client in fastest:
                if client in point.speeds or len(point.speeds) < _MOST_KEYS:
                    point.speeds[client] = point.speeds.get(client, 0.0) + speeds[client]
            add_ended(point.ended, ended)

    def view(self, now: float, span: int, clients: Collection[str], chosen: str | None) -> dict[str, Any]:
        """Return the total speed, that of the fastest `clients`, and the mean returns of the chosen one."""
        points = [point for point in self._points[span] if now - point.time <= span]
        steps: Counter[str] = Counter()
        for point in points:
            steps.update(point.speeds)
        fastest = [client for client, _ in steps.most_common() if client in clients][:_MOST_BANDS]
        envs = sorted({env for point in points for client, env in point.ended if client == chosen})
        return {
            "span": span,
            "ages": [round(now - point.time, 1) for point in points],
            "total": [round(point.total_speed / point.samples, 2) for point in points],
            "speeds": [
                {"client": name, "values": [round(p.speeds.get(name, 0) / p.samples, 2) for p in points]}
                for name in clients
                if name in fastest
            ],
            "returns": [
                {"env": env, "values": [_mean(point.ended.get((chosen or "", env))) for point in points]}
                for env in envs[:_MOST_LINES]
            ],
        }


def _mean(ended: tuple[float, float] | None) -> float | None:
    return float(f"{ended[1] / ended[0]:.6g}") if ended else None
