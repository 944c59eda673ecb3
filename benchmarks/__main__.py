"""Measure zmqvec against its targets. Use a machine that is otherwise idle.

A ratio is the median of the ratios within interleaved rounds. A missed target is reported, and only a suite
that fails to run makes the exit status non-zero.
"""

import argparse
import dataclasses
import importlib
import json
import os
import platform
import re
import signal
import sys
import time
import traceback
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.hosts import CORES
from benchmarks.report import Report, Settings
from benchmarks.workloads import WORKLOADS
from tests.support import release

SUITES = {
    "core": "each kind of call against the release; `step` against Gymnasium, the limit and the barrier",
    "isolation": "what keeping envs apart costs a small env and MiniGrid; seeded resets; start time",
    "wide": "the client's and the worker's CPU per step with 2, 16 and 64 runners",
    "peers": "against Stable-Baselines3, EnvPool and Ray, which it needs; draws docs/benchmark.png",
    "rollouts": "with a policy, against TorchRL and EnvPool, which it needs; draws docs/rollouts.png",
    "agents": "simple_spread against SuperSuit, which it needs, and the limit",
    "footprint": "start time, memory and idle CPU",
    "ready": "send/recv against step, when some steps are slow",
    "raw": "a third party's client on our worker and on the release's",
    "recovery": "noticing and replacing a dead runner; the cost of replay",
    "snapshots": "the CPU time of automatic snapshots and of clones; recovery late in an episode",
    "sharing": "32 clients on a worker; status while runners hang; the cost of CURVE",
    "watch": "the share of a runner's time that pictures take, from observations and from rendering",
    "pool": "rebalancing as workers come, go and slow down; recycling; takes 10 minutes",
    "links": "compression; a narrow link; a distant one",
    "scale": "up to 6,400 envs; 256 batches on 16 workers",
    "cpp": "4,096 envs on the C++ worker, which it builds",
}


def parse() -> tuple[list[str], Settings, Path | None]:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:<10} {text}" for name, text in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", default=["core"], metavar="SUITE", help="see below, or all (default: core)")
    add("--rounds", type=int, metavar="N", help="rounds for each figure (default: 5 to 60)")
    add("--seconds", type=float, metavar="S", help="one contender's turn (default: 0.05 in core, else 0.15)")
    add(
        "--only",
        default="",
        metavar="WORDS",
        help="parts of a workload's name, such as pong; in core and wide also 'camera replay', "
        "'cartpole default', 'every other' or '64 plain'; in pool grow, slow, rolling, leak, busy or even; "
        "commas separate choices, as in text,reset",
    )
    add("--contenders", default="", metavar="A,B", help="column names, such as direct,release-direct")
    add("--vs-release", action="store_true", help="run only what has a twin in the release, and that twin")
    add("--json", type=Path, metavar="FILE", help="also write every sample to this file")
    given = parser.parse_args()
    if unknown := [name for name in given.suites if name not in (*SUITES, "all")]:
        parser.error(f"no suite is named {unknown[0]!r}; choose from {', '.join(SUITES)} or all")
    if any(value is not None and value <= 0 for value in (given.rounds, given.seconds)):
        parser.error("--rounds and --seconds must be positive")
    contenders = re.findall(r"[^,\s]+", given.contenders)
    settings = Settings(given.rounds, given.seconds, given.only, contenders, given.vs_release)
    # These suites have rows that are not named for a workload alone.
    if (
        set(given.suites) - {"core", "isolation", "wide", "pool", "rollouts"}
        and not Report(settings).workloads()
    ):
        parser.error(f"no workload matches {given.only!r}; there are {', '.join(w.name for w in WORKLOADS)}")
    return list(SUITES) if "all" in given.suites else given.suites, settings, given.json


def describe_loop() -> str:
    """Say whether runners use the compiled loop over their envs, if this zmqvec tells."""
    try:
        return f"; env loop: {importlib.import_module('zmqvec.envs.loop').KIND}"
    except (ImportError, AttributeError):
        return ""


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    libraries = ", ".join(f"{name} {version(name)}" for name in ("zmqvec", "gymnasium", "numpy", "pyzmq"))
    return (
        f"{len(CORES)} cores of {model[1] if model else platform.machine()}, load {os.getloadavg()[0]:.1f} "
        f"at the start; Python {platform.python_version()}, {libraries}; "
        f"release {release.COMMIT}{describe_loop()}"
    )


def main() -> int:
    suites, settings, json_path = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stopped contenders must be woken to end.
    for name in [name for name in os.environ if name.startswith("ZMQVEC_")]:
        del os.environ[name]  # The figures are for default options.
    results: dict[str, Any] = {"machine": describe_machine(), "settings": settings._asdict(), "suites": {}}
    print(results["machine"], flush=True)
    failed = []
    for name in suites:
        report, start = Report(settings), time.monotonic()
        try:
            importlib.import_module(f"benchmarks.suites.{name}").run(report)
        except Exception as error:
            traceback.print_exc()
            report.notes.append(f"**The suite did not finish** ({type(error).__name__}).")
            failed.append(name)
        print(f"\n## {name} ({time.monotonic() - start:.0f} s)\n\n{report.markdown()}\n", flush=True)
        results["suites"][name] = {k: v for k, v in dataclasses.asdict(report).items() if k != "settings"}
        if json_path:
            json_path.write_text(json.dumps(results, indent=1) + "\n")
    if failed:
        print(f"Failed to run: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
