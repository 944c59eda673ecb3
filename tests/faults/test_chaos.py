"""A short round of `make chaos`."""

from tests import chaos
from tests.support.tools import need_module

need_module("minigrid")
need_module("mujoco")


def test_every_kind_of_fault_leaves_the_rollout_equal_to_the_reference():
    totals, failed = chaos.run(faults=20, seed=0, arenas=3)
    assert not failed
    assert all(totals["replay"][kind] for kind in chaos.PROCESS_FAULTS | chaos.TCP_FAULTS)
    assert totals["replay"]["replayed"]
    assert totals["restart"]["flagged"]
