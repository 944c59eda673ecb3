"""The rule by which `zmqvec run` names what limits a run."""

import pytest

from zmqvec.cli.bottleneck import BatchFigures, Load, find_bottleneck

MS = 0.001
LIGHT, IMAGES = Load(24, 0, 0), Load(100_000, 0, 0)


def judge(*, in_envs, transport, path="tcp", load=LIGHT, round_trip=0.2, share=0.25, chance=0.0):
    """Judge a run with a batch of 4 envs on each worker. Times are in ms, and `in_envs` has one for each.

    Args:
        transport: One for all workers, or one for each.
        share: That of the last batch's slowest env.
        chance: What a step waits beyond the means, because another batch is slow each time.
    """
    transports = transport if isinstance(transport, list) else [transport] * len(in_envs)
    step = max(map(sum, zip(in_envs, transports, strict=True))) + chance
    batches = [
        BatchFigures(
            f"worker {n}",
            path,
            range(4 * n, 4 * n + 4),
            own * MS,
            (step - own - way) * MS,
            way * MS,
            4 * n + 1,
            share if n == len(in_envs) - 1 else 0.25,
        )
        for n, (own, way) in enumerate(zip(in_envs, transports, strict=True))
    ]
    return find_bottleneck(step * MS, batches, load, round_trip * MS)


CASES = {
    "nothing in the way": ({"in_envs": [10, 11], "transport": 0.4}, "envs", "11 ms"),
    "small troubles": ({"in_envs": [8, 10], "transport": 3, "round_trip": 2.5}, "envs", "themselves"),
    "cheap envs": ({"in_envs": [0.1, 0.1], "transport": 0.4}, "small_batches", "0.40 ms beside 0.10 ms"),
    "a busy machine is no narrow link": ({"in_envs": [1, 1], "transport": 9}, "small_batches", "9.00 ms"),
    "images in shared memory cross no link": (
        {"in_envs": [1, 1], "transport": 2, "path": "direct", "load": IMAGES},
        "small_batches",
        "2.00 ms",
    ),
    "small images on a quick link": (
        {"in_envs": [0.1], "transport": 0.6, "load": Load(4000, 0, 0)},
        "small_batches",
        "0.50 ms",
    ),
    "one env": (
        {"in_envs": [4, 4, 23], "transport": 0.4, "share": 20 / 23},
        "straggler",
        "env 9 on worker 2",
    ),
    "one env in the only batch": (
        {"in_envs": [23], "transport": 0.4, "share": 20 / 23},
        "straggler",
        "20 ms",
    ),
    "one worker": ({"in_envs": [4, 12], "transport": 0.4}, "straggler", "envs 4-7 on worker 1 takes 12 ms"),
    "chance": ({"in_envs": [4, 4, 4], "transport": 0.4, "chance": 9}, "straggler", "now another"),
    "delay": ({"in_envs": [2, 2], "transport": 21, "round_trip": 20}, "link_delay", "20 ms"),
    "one distant worker": (
        {"in_envs": [2, 2], "transport": [9, 0.4], "round_trip": 8},
        "link_delay",
        "worker 0",
    ),
    "width": ({"in_envs": [2], "transport": 40, "load": IMAGES, "round_trip": 5}, "link_width", "400.0 kB"),
    "more delay than width": (
        {"in_envs": [2], "transport": 40, "load": IMAGES, "round_trip": 30},
        "link_delay",
        "30 ms",
    ),
    "images beside a few infos": (
        {"in_envs": [2], "transport": 40, "load": Load(100_000, 200, 10)},
        "link_width",
        "400.0 kB",
    ),
    "large infos": ({"in_envs": [2], "transport": 40, "load": Load(24, 1e6, 0)}, "infos", "4.0 MB"),
    "many infos beside images": (
        {"in_envs": [2], "transport": 9, "load": Load(100_000, 8000, 1000)},
        "infos",
        "4,000 values",
    ),
    "many infos in shared memory": (
        {"in_envs": [2], "transport": 4, "path": "direct", "load": Load(24, 800, 100)},
        "infos",
        "400 values",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_verdict(case):
    figures, kind, words = CASES[case]
    found = judge(**figures)
    assert found.kind == kind and words in found.finding, found
    assert 1 / 3 <= found.share <= 1


def test_the_first_advice_for_a_slow_link_is_rollouts():
    assert judge(**CASES["delay"][0]).advice.startswith("rollouts")


@pytest.mark.parametrize(("round_trip", "kind"), [(0.2, "envs"), (8, "link_delay")])
def test_a_worker_that_times_nothing(round_trip, kind):
    batches = [BatchFigures("worker", "tcp", range(4), 10 * MS, 0.0, None)]
    found = find_bottleneck(10.1 * MS, batches, LIGHT, round_trip * MS)
    assert found.kind == kind and ("does not tell apart" in found.finding) == (kind == "envs")
