"""Fuzz whatever reads a peer's bytes: the decoder, worker, runner, client and checker of models. Then kill
real processes while they write. Exits with 1 on a finding.
"""

import argparse
import logging
import math
import random
import re
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tests.fuzz import kills
from tests.fuzz.targets import TARGETS
from tests.support.workers import ROOT

_LIBFUZZER = ["-timeout=30", "-rss_limit_mb=1024", "-print_final_stats=1"]
_KILLS = 1000


def fuzz(name, runs, seed, findings):
    """Return the number of inputs that were run."""
    with tempfile.TemporaryDirectory() as corpus:
        command = [sys.executable, "-m", "tests.fuzz.campaign", name, findings, corpus, *_LIBFUZZER]
        command += [f"-runs={runs}", f"-seed={seed}", f"-artifact_prefix={findings}/{name}-"]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    if done.returncode:  # A crash, a hang, or too much memory.
        (findings / f"{name}-exit-{done.returncode}.txt").write_text(done.stderr[-8000:])
    count = re.search(r"number_of_executed_units: (\d+)", done.stderr)
    return int(count[1]) if count else 0


def kill(count, seed, findings):
    """Return the number of processes that were killed."""
    logging.getLogger("zmqvec").setLevel(logging.ERROR)  # Each recovery would have its line.
    try:
        return kills.long_round(count, seed)
    except Exception:
        (findings / "kills.txt").write_text(traceback.format_exc()[-8000:])
        return 0


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000, help="inputs in all (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=random.randrange(1, 1 << 31), help="from 1 up")
    parser.add_argument("--target", action="append", choices=TARGETS, help="only this one; may be repeated")
    parser.add_argument(
        "--kills", type=int, help=f"processes to kill (default: {_KILLS}, or 0 with --target)"
    )
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "fuzz", help="where findings go")
    options = parser.parse_args()
    if min(options.runs, options.kills or 0) < 0 or not 1 <= options.seed < 1 << 32:
        parser.error("--runs and --kills must not be negative, and --seed must be from 1 to 2^32-1")
    options.out.mkdir(parents=True, exist_ok=True)
    findings = Path(tempfile.mkdtemp(prefix=f"seed-{options.seed}-", dir=options.out.resolve()))
    shares = {name: TARGETS[name][2] for name in options.target or TARGETS if options.runs}
    total = 0
    for name, share in shares.items():
        started = time.monotonic()
        count = fuzz(name, math.ceil(options.runs * share / sum(shares.values())), options.seed, findings)
        print(f"{name:12} {count:>9,} inputs in {time.monotonic() - started:.0f} s", flush=True)
        total += count
    if wanted := (0 if options.target else _KILLS) if options.kills is None else options.kills:
        started = time.monotonic()
        count = kill(wanted, options.seed, findings)
        print(f"{'kills':12} {count:>9,} deaths in {time.monotonic() - started:.0f} s", flush=True)
    reports = sorted(findings.glob("*.txt"))
    for report in reports:
        print(f"\n{report}\n{report.read_text()}")
    print(f"{total:,} inputs with seed {options.seed}: {len(reports)} findings")
    if not reports:
        findings.rmdir()
    return bool(reports)


if __name__ == "__main__":
    sys.exit(main())
