"""What a runner pays for being watched, with pictures from observations and from rendering."""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import zmqvec
from benchmarks import ours
from benchmarks.report import Report
from benchmarks.workloads import CARTPOLE, PONG, Workload
from zmqvec.transport import addresses
from zmqvec.transport.exchange import exchange

ASKS_PER_SECOND = 10
TURN_SECONDS = 1.5
WAYS = {PONG: ("image observations", []), CARTPOLE: ("rendering", ["--render-mode", "rgb_array"])}


def _ask(address: str, **request: Any) -> dict[str, Any]:
    (reply,) = exchange({addresses.parse(address): request}, None, 10).values()
    if not isinstance(reply, dict) or "error" in reply:
        raise RuntimeError(f"expected an answer to `{request['op']}`, got {reply}")
    return reply


def _ages(address: str, client: str) -> dict[int, float]:
    """Ask for pictures, and return the age of each image that came, by its place."""
    pictures = _ask(address, op="pictures", client=client, count=16, size=256)["pictures"]
    return {at: each["age_seconds"] for at, each in enumerate(pictures) if "image" in each}


@contextlib.contextmanager
def _watching(address: str, client: str) -> Iterator[list[int]]:
    """Ask for pictures all the time. Yields the number of new images in each reply."""
    new: list[int] = []
    stop = threading.Event()

    def watch() -> None:
        ages = _ages(address, client)
        while not stop.wait(1 / ASKS_PER_SECOND):
            before, ages = ages, _ages(address, client)
            # A picture that was there before has aged by a whole wait.
            new.append(sum(age < before.get(at, age) + 0.5 / ASKS_PER_SECOND for at, age in ages.items()))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield new
    finally:
        stop.set()
        thread.join()


def _cpu_seconds(pid: int) -> float:
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


def _measure(report: Report, workload: Workload) -> None:
    way, flags = WAYS[workload]
    name, turn = f"{workload.name}, {way}", report.seconds(TURN_SECONDS)
    with (
        ours.workers(workload.env, "--allow-watch", *flags) as (address,),
        zmqvec.connect(address, num_envs=16, processes=1) as envs,
    ):
        envs.reset(seed=0)
        (batch,) = _ask(address, op="status")["status"]["batches"]
        deadline = time.monotonic() + 30
        while not _ages(address, batch["client"]):  # The first picture loads the renderer.
            if time.monotonic() > deadline:
                raise RuntimeError(f"no picture of {workload.name} came; rendering needs pygame")
            time.sleep(0.1)

        # A runner that does not step spends its time on nothing but the pictures.
        with _watching(address, batch["client"]) as new:
            time.sleep(turn)  # It first uses up the time that it had saved.
            seen, used, started = sum(new), _cpu_seconds(batch["pid"]), time.monotonic()
            time.sleep(3 * turn)
            seconds = time.monotonic() - started
            share, seen = (_cpu_seconds(batch["pid"]) - used) / seconds, sum(new) - seen
        report.add(f"{name}: share of a runner's time", [100 * share], "%", ("<", 3))
        report.add(f"{name}: new pictures from one runner", [seen / seconds], "a second")

        rates: dict[str, list[float]] = {"unwatched": [], "watched": []}
        step = ours.step(envs)
        for _ in report.rounds(5):
            rates["unwatched"].append(step(turn))
            with _watching(address, batch["client"]):
                rates["watched"].append(step(turn))
        report.ratio(f"{name}: steps watched / unwatched", rates, "watched", "unwatched")


def run(report: Report) -> None:
    for workload in report.workloads([*WAYS]):
        _measure(report, workload)
    report.notes.append(
        f"One runner has 16 envs. A watcher asks for all, at 256 pixels, {ASKS_PER_SECOND} times a second."
    )
