"""zmqvec as a contender. Options not named by the caller keep their defaults.

The release runs this module too, so it may use only the public API that both versions have.
"""

import contextlib
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import zmqvec
from benchmarks.loops import Run, first_ready, stepping
from benchmarks.workloads import ACTION_STEPS, Workload, draw_actions
from tests.support.proxy import proxy_process

START_SECONDS = 120
CHUNK = 16


@contextlib.contextmanager
def workers(env: str, *flags: str, count: int = 1) -> Iterator[list[str]]:
    """Run `zmqvec serve` `count` times on loopback, and yield the addresses."""
    command = [sys.executable, "-m", "zmqvec", "serve", env, "--bind", "tcp://127.0.0.1:0", *flags]
    with tempfile.TemporaryDirectory() as folder:
        started = {}
        try:
            for number in range(count):
                path = Path(folder, f"{number}.log")
                with path.open("w") as log:
                    started[path] = subprocess.Popen(command, stdout=log, stderr=log)
            yield [_address(process, path) for path, process in started.items()]
        finally:
            for process in started.values():
                process.terminate()
            for process in started.values():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(10)
                process.kill()


def _address(process: subprocess.Popen, log: Path) -> str:
    deadline = time.monotonic() + START_SECONDS
    while not (found := re.search(r"listening on (tcp://[\d.]+:\d+)\D", log.read_text())):
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"`zmqvec serve` did not start:\n{log.read_text()}")
        time.sleep(0.02)
    return found[1]


@contextlib.contextmanager
def open_envs(
    path: str,
    workload: Workload,
    link: dict[str, float] | None = None,
    flags: Sequence[str] = (),
    **options: Any,
) -> Iterator[Any]:
    """Open envs on the path "direct" (`make_vec`) or "tcp" (a `zmqvec serve`, behind a proxy if `link`)."""
    with contextlib.ExitStack() as stack:
        if path == "direct":
            envs = zmqvec.make_vec(workload.env, num_envs=workload.num_envs, **options)
        else:
            flags = [*flags, "--keys", options["keys"]] if "keys" in options else [*flags]
            if options.get("on_failure") == "restore":
                key = Path(stack.enter_context(tempfile.TemporaryDirectory()), "snapshot.key")
                key.write_text(secrets.token_hex(32))
                flags += ["--allow-snapshots", "--snapshot-key", str(key)]
            (address,) = stack.enter_context(workers(workload.env, *flags))
            if link:
                address = stack.enter_context(proxy_process(address, **link))
            envs = zmqvec.connect(address, num_envs=workload.num_envs, direct=False, **options)
        stack.enter_context(envs)
        envs.reset(seed=0)
        require_path(envs, path)
        yield envs


def require_path(envs: Any, path: str) -> None:
    """Refuse to time a client that fell back to another path than the one its figure names."""
    taken = {batch["path"] for batch in envs.stats()}
    if any((each == "direct") != (path == "direct") for each in taken):
        raise RuntimeError(f"expected every batch on the {path} path, got {sorted(taken)}")


def require_no_restarts(envs: Any) -> None:
    """Refuse a timing that holds a recovery, which `on_failure="replay"` would hide."""
    if restarts := sum(batch["restarts"] for batch in envs.stats()):
        raise RuntimeError(f"expected no batch to fail, got {restarts} restarts")


def step(envs: Any) -> Run:
    return stepping(envs.step, draw_actions(envs.single_action_space, envs.num_envs))


def step_text(envs: Any) -> Run:
    envs.action_space.seed(0)
    return stepping(envs.step, [envs.action_space.sample() for _ in range(ACTION_STEPS)])


def step_every_other(envs: Any) -> Run:
    ids = range(0, envs.num_envs, 2)
    return stepping(lambda row: envs.step(row, env_ids=ids), draw_actions(envs.single_action_space, len(ids)))


def reset(envs: Any) -> Run:
    return stepping(lambda _: envs.reset(), [None], envs.num_envs)


def send_recv(envs: Any) -> Run:
    return first_ready(envs, draw_actions(envs.single_action_space, envs.num_envs))


def step_many(envs: Any) -> Run:
    actions = draw_actions(envs.single_action_space, envs.num_envs)
    return stepping(envs.step_many, actions.reshape(-1, CHUNK, *actions.shape[1:]), CHUNK * envs.num_envs)


@contextlib.contextmanager
def contender(
    path: str, workload: Workload, loop: Callable[[Any], Run] = step, **options: Any
) -> Iterator[Run]:
    def run(seconds: float) -> float:
        rate = timed(seconds)
        require_no_restarts(envs)
        return rate

    with open_envs(path, workload, **options) as envs:
        timed = loop(envs)
        yield run
