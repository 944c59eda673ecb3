"""Skipping for a missing tool, which is allowed on a user's machine and never in CI."""

import importlib.util
import os
import shutil

import pytest


def missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"{what} is missing, and CI may not skip")
    pytest.skip(f"{what} is missing", allow_module_level=True)


def need_program(name):
    return shutil.which(name) or missing(name)


def need_module(name):
    if importlib.util.find_spec(name) is None:
        missing(name)
