"""The tables of `zmqvec status`. Cells come from a peer, so any can be missing or of a wrong type."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from zmqvec.errors import printable
from zmqvec.transport.survey import Row, maps

_PIPE_COLUMNS = 400  # Lines stay whole for grep.
_LONG_SECONDS = 2.0


@contextlib.contextmanager
def showing_tables(watch: bool) -> Iterator[Callable[[list[Row]], None]]:
    console = Console()
    if not console.is_terminal:
        console.width = _PIPE_COLUMNS
    if watch and console.is_terminal:
        with Live(console=console, auto_refresh=False) as live:
            yield lambda rows: live.update(_tables(rows), refresh=True)
    else:
        yield lambda rows: console.print(_tables(rows), *[""] * watch)


def _tables(workers: list[Row]) -> Group:
    parts: list[RenderableType] = []
    for worker in workers:
        parts += [Text()] * bool(parts) + _worker(worker)
    return Group(*parts)


def _worker(worker: Row) -> list[RenderableType]:
    address = (worker["address"], "bold")
    if not worker["up"]:
        state = ("refuses this client", "yellow") if worker.get("refused") else ("down", "red")
        return [Text.assemble(address, "  ", state), Text(printable(worker["error"]))]
    state = ("draining", "yellow") if worker.get("draining") else ("up", "green")
    uptime = f" {_duration(worker['uptime_seconds'])}" if "uptime_seconds" in worker else ""
    about = f"{uptime}, {_text(worker.get('software'))}, {_number(worker.get('cores'))} cores"
    if "loop" in worker:
        about += f", {_text(worker['loop'])} loop"
    names = ", ".join(_text(env.get("name")) for env in maps(worker.get("envs")))
    if (keys := worker.get("snapshot_keys")) and isinstance(keys, list):
        names += f"; snapshots with the key {_text(keys[0])}"
    parts: list[RenderableType] = [Text.assemble(address, "  ", state, about), Text(f"serves  {names}")]
    if "batches" not in worker:
        return [*parts, Text("This worker reports no figures.")]

    def n(key: str) -> str:
        return _number(worker.get(key))

    batches = maps(worker["batches"])
    clients = len({_text(batch.get("client")) for batch in batches})
    failures = f", {n('failed_opens')} failed opens, {n('env_errors')} env errors" * (
        "failed_opens" in worker
    )
    parts += [
        Text(
            f"in use  {n('num_envs')}/{n('max_envs')} envs, {n('runners')}/{n('max_runners')} runners "
            f"({n('warm_runners')} warm), {_memory(worker.get('memory_bytes'))}"
        ),
        Text(
            f"totals  {clients} client{'s' * (clients != 1)}, {n('steps_per_second')} steps/s, "
            f"{n('restarts')} restarts, {n('runner_crashes')} crashes{failures}"
        ),
    ]
    parts += [Text(f"built   {env}, revision {revision}") for env, revision in _builds(batches)]
    parts += [
        Text(
            f"played  {_text(env.get('name'))}, {_number(env['episodes'])} episodes, "
            f"mean return {_return(_mean_return(env))}"
        )
        for env in maps(worker.get("envs"))
        if env.get("episodes")
    ]
    parts += [
        Text(f"failed  {_text(env.get('name'))}, last: {printable(env['last_error'], 300)}", "red")
        for env in maps(worker.get("envs"))
        if env.get("last_error")
    ]
    parts += [
        Text(
            f"waiting {_text(each.get('client'))} for {_number(each.get('num_envs'))} envs, "
            f"{_duration(each.get('age_seconds'))} so far"
        )
        for each in maps(worker.get("waiting"))
    ]
    return [*parts, _batches(batches)] if batches else parts


def _batches(batches: Sequence[Row]) -> Table:
    columns: list[tuple[str, str, Callable[[Any], str]]] = [
        ("slot", "slot", _number),
        ("client", "client", _text),
        ("env", "env", _text),
        ("envs", "num_envs", _number),
        ("path", "path", _text),
        ("state", "state", _text),
        ("steps/s", "steps_per_second", _number),
        ("step", "step_seconds", _duration),
        ("episodes", "episodes", _number),
        ("return", "mean_return", _return),
        ("memory", "memory_bytes", _memory),
    ]
    builds = _builds(batches)
    if len(builds) > len(dict(builds)):  # Some env has several revisions.
        columns.append(("revision", "revision", _text))
    table = Table(box=None, pad_edge=False, collapse_padding=True)
    for title, _, show in columns:
        justify: Any = "left" if show is _text else "right"
        table.add_column(
            title, justify=justify, overflow="fold", no_wrap=title not in ("client", "env", "revision")
        )
    for batch in batches:
        cells = batch | {"state": _state(batch), "mean_return": _mean_return(batch)}
        table.add_row(*(Text(show(cells.get(key))) for _, key, show in columns))
    return table


def _builds(batches: Sequence[Row]) -> list[tuple[str, str]]:
    """Return each different pair of an env and its revision."""
    return sorted(
        {(_text(each.get("env")), _text(each["revision"])) for each in batches if each.get("revision")}
    )


def _state(batch: Row) -> Any:
    """Return a batch's state, or how long it has been at one request if that is long."""
    busy = batch.get("busy_seconds")
    is_slow = batch.get("state") == "open" and isinstance(busy, int | float) and busy >= _LONG_SECONDS
    return f"busy {_duration(busy)}" if is_slow else batch.get("state")


def _mean_return(row: Row) -> float | None:
    total, episodes = row.get("return_sum"), row.get("episodes")
    return (
        total / episodes
        if isinstance(total, int | float) and isinstance(episodes, int) and episodes
        else None
    )


def _return(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def _text(value: Any) -> str:
    return "-" if value is None else printable(value, 80)


def _number(value: Any) -> str:
    return f"{value:,.0f}" if isinstance(value, int | float) else "-"


def _memory(value: Any) -> str:
    return f"{value / 2**20:,.0f} MiB" if isinstance(value, int | float) else "-"


def _duration(value: Any) -> str:
    if not isinstance(value, int | float):
        return "-"
    for unit, seconds in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if value >= 2 * seconds:
            return f"{value / seconds:.1f} {unit}"
    return f"{value * 1e3:.{2 if value < 0.01 else 0}f} ms"
