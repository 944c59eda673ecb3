"""A short round of `make chaos`."""

import random

import pytest
from gymnasium.vector import AutoresetMode

from tests import chaos
from tests.support.tools import need_module

need_module("ale_py")
need_module("minigrid")
need_module("mujoco")

pytestmark = pytest.mark.timeout(400)


def test_every_kind_of_fault_leaves_the_results_equal_to_the_reference():
    kinds = [*chaos.PROCESS_FAULTS | chaos.TCP_FAULTS]
    random.Random(0).shuffle(kinds)
    (cartpole, minigrid, hopper), (endless, cheetah, pong) = chaos.ENVS, chaos.STACKS
    rounds = [
        (endless, "rebalance", False, AutoresetMode.NEXT_STEP, ["kill_while_joining", "leave_and_join"]),
        (endless, "restore", False, AutoresetMode.SAME_STEP, kinds[:5]),
        (minigrid, "replay", False, AutoresetMode.DISABLED, kinds[5:10]),
        (hopper, "replay", False, AutoresetMode.NEXT_STEP, kinds[10:]),
        (pong, "restore", True, AutoresetMode.NEXT_STEP, ["kill_runner"]),
        (cheetah, "restore", True, AutoresetMode.DISABLED, ["kill_runner"] * 2),
        (cartpole, "restart", True, AutoresetMode.SAME_STEP, ["kill_runner", "kill_worker"]),
        (cartpole, "restart", False, AutoresetMode.NEXT_STEP, ["kill_runner"] * 8),
    ]
    planned = [chaos.Round(*round_, seed, faults) for seed, (*round_, faults) in enumerate(rounds)]
    totals, failed = chaos.run(planned, arenas=3)
    assert not failed
    assert totals["replay"]["replayed"] and totals["restore"]["replayed"] and totals["rebalance"]["moves"]
    assert totals["restart"]["flagged"]
    assert all(counts["rollouts"] for counts in totals.values())
    assert all(totals[setting]["faults in loops"] for setting in ("replay", "restore", "restart"))


def test_the_long_round_has_every_fault_under_every_setting():
    rounds = chaos.plan(faults=1000, seed=0)
    for setting, (_, _, envs) in chaos.SETTINGS.items():
        own = [each for each in rounds if each.setting == setting]
        extra = chaos.POOL_CHANGES if setting == "rebalance" else {"drain_worker"}
        expected = {*chaos.PROCESS_FAULTS, *chaos.TCP_FAULTS} - {"drain_worker"} | {*extra}
        assert {kind for each in own for kind in each.faults} == expected
        assert {each.env for each in own} == {*envs}
