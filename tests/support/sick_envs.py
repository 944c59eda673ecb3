"""An env that is broken on some workers only. Its worker's $SICKNESS names a file that says how."""

import os
import signal
import time
from pathlib import Path

from tests.support.faulty_envs import Walk
from tests.support.workers import Worker

PATIENT = "tests.support.sick_envs:Patient"


class Patient(Walk):
    def __init__(self, **kwargs):
        file = Path(os.environ["SICKNESS"])
        self._sickness = file.read_text
        with file.with_suffix(".built").open("a") as built:
            built.write(".")
        if self._sickness() == "import":
            raise ImportError("libsim.so: cannot open shared object file")
        super().__init__(**kwargs | ({"size": 3} if self._sickness() == "spaces" else {}))

    def step(self, action):
        if (sickness := self._sickness()) == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if sickness == "raise":
            raise ValueError("the GPU has fallen off the bus")
        if sickness == "hang":
            time.sleep(600)
        return super().step(action)


class Ward(Worker):
    """A worker of Patients, which are healthy until `make` says otherwise."""

    def __init__(self, file, *flags, **options):
        self._file = file
        self.make("")
        super().__init__(PATIENT, "--allow-kwarg", "all", *flags, env={"SICKNESS": str(file)}, **options)

    def make(self, sickness):
        """`sickness` is "import", "spaces", "crash", "raise", "hang" or ""."""
        self._file.write_text(sickness)
        self._file.with_suffix(".built").write_text("")

    @property
    def built(self):
        """How many envs it has begun to build since `make`."""
        return len(self._file.with_suffix(".built").read_text())
