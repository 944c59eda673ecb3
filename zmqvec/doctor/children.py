"""Running one trial in a fresh interpreter, with a deadline. As a program, this file is that interpreter."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

_TAIL_BYTES = 600


class TrialFailed(Exception):
    """The env raised, crashed or hung. The text goes on from "the env"."""


def in_child(trial: Callable[..., Any], *arguments: Any, hash_seed: int, timeout: float) -> Any:
    """Return `trial(*arguments)`, or raise TrialFailed. What the env prints is shown only if it crashes."""
    with tempfile.TemporaryDirectory(prefix="zmqvec-doctor-") as folder:
        job, answer, output = (Path(folder, name) for name in ("job", "answer", "output"))
        job.write_bytes(pickle.dumps(sys.path) + pickle.dumps((trial, arguments)))
        with output.open("wb") as printed:
            child = subprocess.Popen(
                [sys.executable, "-m", __name__, job, answer],
                stdin=subprocess.DEVNULL,
                stdout=printed,
                stderr=printed,
                env={**os.environ, "PYTHONHASHSEED": str(hash_seed)},
                start_new_session=True,
            )
        try:
            status = child.wait(timeout)
        except subprocess.TimeoutExpired:
            raise TrialFailed(f"took over {timeout:g} s. If it is only slow, raise --timeout") from None
        finally:
            _kill(child)
        if not answer.exists():
            how = f"status {status}" if status >= 0 else signal.strsignal(-status)
            raise TrialFailed(f"ended its process ({how}){_last_words(output)}")
        raised, result = pickle.loads(answer.read_bytes())
    if raised:
        raise TrialFailed(result)
    return result


def _kill(child: subprocess.Popen) -> None:
    """End the child, and any simulator that it started."""
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
    child.kill()
    child.wait()


def _last_words(output: Path) -> str:
    with output.open("rb") as printed:
        printed.seek(max(output.stat().st_size - _TAIL_BYTES, 0))
        text = printed.read().decode(errors="replace").strip()
    return f", after printing: {text}" if text else ""


def _main(job: Path, answer: Path) -> None:
    with job.open("rb") as file:
        sys.path[:] = pickle.load(file)
        trial, arguments = pickle.load(file)
    try:
        outcome = pickle.dumps((False, trial(*arguments)))
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        text = f"raised {type(error).__name__}: {error} (at {place.filename}:{place.lineno})"
        outcome = pickle.dumps((True, text))
    answer.write_bytes(outcome)
    os._exit(0)  # An env's threads or its cleaning up must not hold up the answer.


if __name__ == "__main__":
    _main(*map(Path, sys.argv[1:]))
