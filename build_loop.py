"""Compiles the loop over a batch's envs, which is optional: without it, zmqvec uses its Python twin.

Every install runs this file as a build hook. `python build_loop.py` builds the loop in the checkout, for that
Python, and shows why if it cannot. Both obey the variables CC, CFLAGS and LDFLAGS.
"""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent
SOURCE = Path("zmqvec/envs/_compiled_loop.c")
LIBRARY = SOURCE.with_suffix(sysconfig.get_config_var("EXT_SUFFIX"))


def compile_loop(library: Path, *flags: str) -> bool:
    """Compile the loop to `library`, and tell whether that worked. If it did not, no older build is left."""
    library.unlink(missing_ok=True)
    command = [
        *shlex.split(os.environ.get("CC") or "cc"),
        *("-O2", "-DNDEBUG", "-shared", "-fPIC"),
        *(f"-I{sysconfig.get_path(name)}" for name in ("include", "platinclude")),
        *shlex.split(os.environ.get("CFLAGS", "")),
        *(str(ROOT / SOURCE), "-o", str(library)),
        *shlex.split(os.environ.get("LDFLAGS", "")),
        *flags,
    ]
    try:
        subprocess.run(command, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"The loop was not compiled, so zmqvec will use its Python twin: {error}", file=sys.stderr)
        return False
    return True


def get_build_hook() -> type:
    """Return the hook that Hatchling asks for. Hatchling is installed only while a package is built."""
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class LoopHook(BuildHookInterface):
        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            self.folder = tempfile.TemporaryDirectory()
            library = Path(self.folder.name, LIBRARY.name)
            if version == "editable":
                compile_loop(ROOT / LIBRARY)
            elif compile_loop(library):
                build_data["force_include"][str(library)] = str(LIBRARY)
                build_data.update(pure_python=False, infer_tag=True)

        def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
            self.folder.cleanup()

    return LoopHook


if __name__ == "__main__":
    sys.exit(0 if compile_loop(ROOT / LIBRARY) else 1)
