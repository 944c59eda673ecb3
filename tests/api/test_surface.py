"""What is exported is kept for good, so nothing may come or go by accident."""

from tests.support.surface import surface
from tests.support.workers import ROOT


def test_the_public_names_arguments_and_flags_are_those_on_record():
    recorded, found = set((ROOT / "tests/formats/surface.txt").read_text().splitlines()), set(surface())
    assert not recorded - found, "programs that use these would break"
    assert not found - recorded, "if these are meant for good, record them: see tests/support/surface.py"
