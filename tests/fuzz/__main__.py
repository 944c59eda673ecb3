"""Fuzz whatever reads a peer's bytes: the decoder, worker, runner and client. Exits with 1 on a finding."""

import argparse
import math
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.fuzz.targets import TARGETS
from tests.support.workers import ROOT

_LIBFUZZER = ["-timeout=30", "-rss_limit_mb=1024", "-print_final_stats=1"]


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


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000, help="inputs in all (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=random.randrange(1, 1 << 31), help="from 1 up")
    parser.add_argument("--target", action="append", choices=TARGETS, help="only this one; may be repeated")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "fuzz", help="where findings go")
    options = parser.parse_args()
    if options.runs < 1 or not 1 <= options.seed < 1 << 32:
        parser.error("--runs must be at least 1, and --seed from 1 to 2^32-1")
    options.out.mkdir(parents=True, exist_ok=True)
    findings = Path(tempfile.mkdtemp(prefix=f"seed-{options.seed}-", dir=options.out.resolve()))
    shares = {name: TARGETS[name][2] for name in options.target or TARGETS}
    total = 0
    for name, share in shares.items():
        started = time.monotonic()
        count = fuzz(name, math.ceil(options.runs * share / sum(shares.values())), options.seed, findings)
        print(f"{name:12} {count:>9,} inputs in {time.monotonic() - started:.0f} s", flush=True)
        total += count
    reports = sorted(findings.glob("*.txt"))
    for report in reports:
        print(f"\n{report}\n{report.read_text()}")
    print(f"{total:,} inputs with seed {options.seed}: {len(reports)} findings")
    if not reports:
        findings.rmdir()
    return bool(reports)


if __name__ == "__main__":
    sys.exit(main())
