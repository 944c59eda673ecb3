"""The loop's tests, on a build with AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import shutil
import subprocess
import sys

import pytest

from build_loop import LIBRARY, ROOT, compile_loop
from tests.support.tools import missing, need_program

pytestmark = pytest.mark.timeout(900)

FLAGS = ["-O1", "-g", "-UNDEBUG", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# Place.memory claims one row more than the array has, so the loop's own check cannot see the overflow.
OVERFLOW = """
import ctypes, numpy as np
from zmqvec.envs._compiled_loop import store_obs
from zmqvec.envs.places import Place
column = np.zeros((4, 1000))
memory = memoryview((ctypes.c_char * 40_000).from_address(column.ctypes.data))
store_obs((Place.of(column, ())._replace(memory=memory),), 4, np.ones(1000))
"""


@pytest.fixture(scope="module")
def sanitized_python(tmp_path_factory):
    """Return a function that runs Python in a copy of the checkout, whose loop has the sanitizers."""
    compiler = need_program("gcc")
    runtime = subprocess.check_output([compiler, "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        missing("GCC's libasan")
    copy = tmp_path_factory.mktemp("sanitized")
    for folder in ("zmqvec", "tests"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", copy)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", compiler)
        assert compile_loop(copy / LIBRARY, *FLAGS)
    variables = os.environ | {
        "LD_PRELOAD": runtime,
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at exit. The tests look for leaks themselves.
        "PYTHONMALLOC": "malloc",  # Python's own pools would hide the use of a freed object.
        "LOOP_SEEDS": "2000",
        "CI": "true",  # No test may skip.
    }
    return lambda *arguments: subprocess.run(
        [sys.executable, *arguments], cwd=copy, env=variables, capture_output=True, text=True
    )


def test_the_sanitizers_find_nothing_in_the_loops_tests(sanitized_python):
    # If pytest captured the output, a sanitizer's report would die with it.
    result = sanitized_python("-m", "pytest", "--capture=no", "--timeout=600", "tests/unit/test_loop.py")
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-8000:]


def test_the_sanitizers_find_a_write_past_a_column(sanitized_python):
    result = sanitized_python("-c", OVERFLOW)
    assert "heap-buffer-overflow" in result.stderr and "write_row" in result.stderr
