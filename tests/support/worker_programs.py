"""Starting a worker program on a free loopback port."""

import contextlib
import os
import re
import select
import subprocess
import sys
import threading
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MINIMAL_WORKER = ROOT / "server" / "minimal_worker.py"
QUICK_MINIMAL_WORKER = [sys.executable, MINIMAL_WORKER, "--insecure", "--share"]  # Add the env.
ZMQVEC = [sys.executable, "-c", "from zmqvec.cli.app import main; main()"]


@contextlib.contextmanager
def listening(*command):
    """Run a worker that takes `--bind`, and give the address that it prints."""
    process = subprocess.Popen(
        [*command, "--bind", "tcp://127.0.0.1:0"],
        cwd=ROOT,
        env={**os.environ, "SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    drain = threading.Thread(target=process.stdout.read, daemon=True)  # A full pipe would stall the worker.
    try:
        address = _read_address(process.stdout)
        drain.start()
        yield address
    finally:
        process.terminate()
        try:
            process.wait(20)
        finally:
            process.kill()
            if drain.is_alive():
                drain.join(10)
            process.stdout.close()


def _read_address(pipe):
    output, deadline = b"", time.monotonic() + 60
    while not (found := re.search(rb"(tcp://127\.0\.0\.1:[1-9]\d*)\D", output)):
        ready = select.select([pipe], [], [], max(deadline - time.monotonic(), 0))[0]
        chunk = os.read(pipe.fileno(), 4096) if ready else b""
        assert chunk, f"the worker printed no address:\n{output.decode()}"
        output += chunk
    return found[1].decode()
