"""Taking a suite's figures in interleaved rounds, and showing them beside their targets."""

import dataclasses
import operator
import statistics
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from benchmarks import released
from benchmarks.hosts import Opener, hosted
from benchmarks.workloads import WORKLOADS, Workload

RACE_ROUNDS = 25  # Many short turns pair better than a few long ones, where a core's speed drifts.
TURN_SECONDS = 0.15
WARM_UP_SECONDS = 0.25
LEAD_IN_SECONDS = 0.04  # Untimed, before each turn, and at most half of one: the caches are cold.

Samples = dict[str, list[float]]  # For each contender, a value from each round.

_SIGNS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}


class Settings(NamedTuple):
    rounds: int | None
    seconds: float | None
    only: str
    contenders: list[str]
    vs_release: bool


@dataclasses.dataclass
class Figure:
    name: str
    value: float
    samples: list[float]
    unit: str
    target: tuple[str, float] | None
    met: bool | None


@dataclasses.dataclass
class Report:
    settings: Settings
    rates: dict[str, Samples] = dataclasses.field(default_factory=dict)  # Env steps per second, by row.
    pss: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)  # MiB after the last round.
    figures: list[Figure] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def wants(self, row: str) -> bool:
        """Tell whether `row` has every word of --only, or of one of its parts between commas."""
        choices = [part.split() for part in self.settings.only.lower().split(",") if part.strip()]
        return any(all(word in row.lower() for word in words) for words in choices or [[]])

    def workloads(self, among: Sequence[Workload] = WORKLOADS) -> list[Workload]:
        return [each for each in among if self.wants(each.name)]

    def contenders(self, names: Iterable[str]) -> list[str]:
        offered = list(names)
        chosen = [name for name in offered if name in (self.settings.contenders or offered)]
        if not self.settings.vs_release:
            return chosen
        pairs = [(name, released.name_of(name)) for name in chosen]
        return [name for pair in pairs if pair[1] in offered for name in pair]

    def rounds(self, default: int = 5) -> range:
        return range(self.settings.rounds or default)

    def seconds(self, default: float = TURN_SECONDS) -> float:
        return self.settings.seconds or default

    def race(
        self,
        row: object,
        openers: Mapping[str, Opener],
        rounds: int = RACE_ROUNDS,
        seconds: float = TURN_SECONDS,
        longer: float = 1,
    ) -> Samples:
        """Let contenders that return env steps per second take turns, and add a row to the table of rates."""
        if rates := self.take_turns(row, openers, rounds, seconds, longer):
            self.rates[str(row)] = rates
        return rates

    def take_turns(
        self,
        row: object,
        openers: Mapping[str, Opener],
        rounds: int = RACE_ROUNDS,
        seconds: float = TURN_SECONDS,
        longer: float = 1,
    ) -> dict[str, list[Any]]:
        """Give each contender a turn in each round, with all processes of the others stopped.

        The command line overrides `rounds` and `seconds`, and `longer` multiplies the length of a turn.
        Return what each contender returned in each round.
        """
        results: dict[str, list[Any]] = {name: [] for name in self.contenders(openers)}
        if not results:
            return results
        print(f"{row}: {', '.join(results)}", file=sys.stderr, flush=True)
        turn = self.seconds(seconds) * longer
        with hosted(openers[name] for name in results) as hosts:
            turns = list(zip(results, hosts, strict=True))
            for host in hosts:
                host.pause()
            for host in hosts:
                host.resume()
                host(WARM_UP_SECONDS)
                host.pause()
            self.notes += [f"{row}, {name}: {host.note}." for name, host in turns if host.note]
            for number in self.rounds(rounds):
                # Neighbours stay close in time, and each goes before the other in half of the rounds.
                for name, host in reversed(turns) if number % 2 else turns:
                    host.resume()
                    host(min(LEAD_IN_SECONDS, turn / 2))
                    results[name].append(host(turn))
                    host.pause()
            self.pss[str(row)] = {name: host.pss() for name, host in turns}
        return results

    def add(
        self,
        name: str,
        samples: Iterable[float],
        unit: str = "",
        target: tuple[str, float] | None = None,
        summary: Any = statistics.median,
    ) -> None:
        values = list(samples)
        value = summary(values)
        met = bool(_SIGNS[target[0]](value, target[1])) if target else None
        self.figures.append(Figure(name, value, values, unit, target, met))

    def ratio(
        self, name: str, samples: Samples, top: str, bottom: str, target: tuple[str, float] | None = None
    ) -> None:
        """Add the median of the ratios within each round, unless one of the contenders was left out."""
        if top in samples and bottom in samples:
            self.add(name, map(operator.truediv, samples[top], samples[bottom]), target=target)

    def markdown(self) -> str:
        parts = []
        groups: dict[tuple[str, ...], list[list[str]]] = {}
        for row, rates in self.rates.items():
            medians = [_number(statistics.median(each)) for each in rates.values()]
            groups.setdefault(tuple(rates), []).append([row, *medians])
        parts += [_table(["Env steps per second", *names], rows) for names, rows in groups.items()]
        if self.figures:
            parts.append(
                _table(["Figure", "Measured", "Range", "Target", "Result"], map(_cells, self.figures))
            )
        parts = parts or ["Nothing was measured. Check --only and --contenders."]
        if self.notes:
            parts.append("\n".join(f"- {note}" for note in self.notes))
        return "\n\n".join(parts)


def _cells(figure: Figure) -> list[str]:
    low, high = min(figure.samples), max(figure.samples)
    return [
        figure.name,
        f"{_number(figure.value)} {figure.unit}".strip(),
        f"{_number(low)} to {_number(high)}" if len(figure.samples) > 1 else "",
        f"{figure.target[0]} {_number(figure.target[1])} {figure.unit}".strip() if figure.target else "",
        {True: "met", False: "**missed**", None: ""}[figure.met],
    ]


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
