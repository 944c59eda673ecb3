"""The rebalancing policy, on simulated pools. `SimulatedPool` checks every plan against the workers' limits.

After changing the policy, run these with more seeds: BALANCE_SEEDS=20.
"""

import itertools
import os
import random
import sys
from collections import Counter, defaultdict

import pytest

from tests.support.calls import CallCounter
from tests.support.simulated_pool import ANY_ORIGIN, SimulatedPool, check
from zmqvec.pool.policy import BatchLoad, Memory, Offer, plan, slow_workers

seeds = pytest.mark.parametrize("seed", range(int(os.environ.get("BALANCE_SEEDS", 1))))
sharing = pytest.mark.parametrize("queues", [False, True], ids=["shared cores", "queues"])


def offer(worker, **changes):
    return Offer(worker, "first", 2, 0.0, 100, 10, 64, None, ANY_ORIGIN, False)._replace(**changes)


def loads(*seconds):
    """Return two batches of 8 envs for each worker, which take these seconds."""
    return [
        BatchLoad(range(8 * n, 8 * n + 8), f"w{n // 2}", seconds[n // 2], n, True, True)
        for n in range(2 * len(seconds))
    ]


@seeds
@sharing
@pytest.mark.parametrize("leave", ["drain", "kill"])
def test_new_workers_get_their_share_and_parts_are_joined_when_they_go(seed, queues, leave):
    pool = SimulatedPool(2, seed, queues=queues)
    client = pool.connect()
    first = [batch.envs for batch in client.batches]
    pool.run(5)
    pool.add("c", "d")
    pool.run(5)
    assert client.shares() == {"w0": 8, "w1": 8, "c": 8, "d": 8}
    assert (client.step_time, len(client.batches), len(client.plans)) == (4, 8, 1)
    for name in "cd":
        getattr(pool, leave)(name)
    pool.run(10)
    assert client.shares() == {"w0": 16, "w1": 16}
    assert [batch.envs for batch in client.batches] == first


@seeds
@sharing
@pytest.mark.parametrize(("cores", "size"), [(1, 8), (2, 8), (4, 32), (2, 1)])
def test_a_far_slower_worker_is_left_and_seldom_tried_again(seed, queues, cores, size):
    pool = SimulatedPool(3, seed, queues=queues, cores=cores)
    client = pool.connect(size)
    pool.machines["w1"].slowness = 20
    pool.run(10)
    alone = max(1.5 * size, 2)
    assert client.step_time <= alone * 1.1
    assert "w1 is" in client.plans[0][1][0].reason
    steps = 0
    for _ in range(500):
        pool.run(1)
        steps += alone / client.step_time
    assert steps > 0.93 * 500
    assert len(client.plans) <= 8


@seeds
@sharing
@pytest.mark.parametrize("env_seconds", [0.002, 0.02, 0.04])
def test_a_worker_that_is_slow_from_the_start_is_left_within_15_seconds(seed, queues, env_seconds):
    pool = SimulatedPool(2, seed, queues=queues)
    pool.env_seconds, pool.machines["w1"].slowness = env_seconds, 10
    client = pool.connect(6)
    pool.run(1)
    first = client.step_time
    pool.run(11)
    for _ in range(30):
        pool.run(1)
        assert first / client.step_time >= 4


@seeds
@pytest.mark.parametrize("slow", [["w0"], ["w0", "w1"]], ids=["one of 3", "two of 3"])
def test_the_pause_before_a_slow_worker_is_tried_again_is_long_and_grows(seed, slow):
    pool = SimulatedPool(3, seed)
    client = pool.connect(4)
    for name in slow:
        pool.machines[name].slowness = 30
    tries, empty = [], False
    for _ in range(500):
        pool.run(1)
        if empty and "w0" in client.shares():
            tries.append(pool.now)
        empty = "w0" not in client.shares()
    assert len(tries) in (2, 3)  # A stall in its last step lengthens the pause.
    for number, (before, after) in enumerate(itertools.pairwise([0, *tries])):
        assert after - before >= 60 * 2**number


@seeds
@pytest.mark.parametrize("divisible", [True, False])
def test_a_slow_worker_that_recovers_gets_its_share_again(seed, divisible):
    pool = SimulatedPool(3, seed)
    client = pool.connect(divisible=divisible)
    pool.machines["w1"].slowness = 20
    pool.run(20)
    assert "w1" not in client.shares()
    pool.machines["w1"].slowness = 1
    pool.run(200)
    assert client.shares() == {"w0": 16, "w1": 16, "w2": 16}


def test_what_was_measured_is_forgotten_when_a_worker_restarts():
    pool = SimulatedPool(3)
    client = pool.connect()
    pool.machines["w1"].slowness = 20
    pool.run(20)
    pool.add("w1")
    pool.run(5)
    assert client.shares() == {"w0": 16, "w1": 16, "w2": 16}


@seeds
def test_most_workers_may_be_the_slow_ones(seed):
    pool = SimulatedPool(3, seed)
    client = pool.connect()
    pool.machines["w0"].slowness = pool.machines["w1"].slowness = 20
    pool.run(15)
    assert client.step_time <= 26
    pool.add("new")
    pool.run(10)
    assert client.step_time <= 13


@seeds
def test_shares_follow_speed_and_cores(seed):
    pool = SimulatedPool(2, seed)
    client = pool.connect(32)
    pool.machines["w1"].slowness = 3
    pool.add("large", cores=8)
    pool.run(120)
    assert client.step_time <= 1.3 * 128 / (2 + 2 / 3 + 8)


@seeds
@pytest.mark.parametrize("leave", ["drain", "kill"])
@pytest.mark.parametrize(("cores", "clients"), [(1, 1), (2, 1), (2, 3)])
def test_each_worker_has_its_share_after_a_rolling_restart(seed, leave, cores, clients):
    pool = SimulatedPool(3, seed, cores=cores)
    for _ in range(clients):
        pool.connect()
    for name in list(pool.machines):
        getattr(pool, leave)(name)
        pool.run(2)
        pool.add(name, cores=cores)
        pool.run(3)
    pool.run(10)
    for client in pool.clients:
        assert client.shares() == dict.fromkeys(pool.machines, 8 * cores)
        assert len(client.batches) == 3 * cores


@seeds
@sharing
@pytest.mark.parametrize(("workers", "cores", "clients"), [(2, 1, 1), (3, 2, 1), (4, 4, 3)])
def test_nothing_moves_on_an_even_pool(seed, queues, workers, cores, clients):
    pool = SimulatedPool(workers, seed, queues=queues, cores=cores)
    for _ in range(clients):
        pool.connect(costs={origin: pool.random.uniform(0.85, 1.15) for origin in range(16)})
    for cost in (1, 1.5, 10, 0.3, 3, 1):  # As the agent learns, the envs' cost changes.
        pool.env_seconds = 0.002 * cost
        pool.run(50)
    assert [client.plans for client in pool.clients] == [[]] * clients


def test_costly_envs_beside_plain_ones_are_spread_and_their_worker_is_not_blamed():
    pool = SimulatedPool(3)
    client = pool.connect(costs={0: 10, 3: 0.1})
    pool.run(300)
    assert client.step_time <= 0.5 * 80
    assert len(client.plans) <= 2
    assert not any("slower" in move.reason for _, moves in client.plans for move in moves)


def test_differences_of_microseconds_move_nothing():
    pool = SimulatedPool(3)
    client = pool.connect()
    pool.env_seconds, pool.machines["w0"].slowness = 2e-6, 5
    pool.run(100)
    assert client.plans == []


@seeds
@pytest.mark.parametrize("workers", [2, 3])
def test_costly_envs_are_spread(seed, workers):
    pool = SimulatedPool(workers, seed)
    client = pool.connect(costs={0: 20, 1: 20})
    pool.run(100)
    assert client.step_time <= 0.7 * 160


@seeds
@sharing
@pytest.mark.parametrize("workers", [2, 3])
def test_costly_envs_are_not_chased_round_the_pool(seed, queues, workers):
    pool = SimulatedPool(workers, seed, queues=queues)
    client = pool.connect(costs={0: 20, 1: 20})
    pool.run(400)
    settled = len(client.plans)
    pool.run(300)
    assert len(client.plans) <= min(settled + 1, 8)
    assert client.step_time < 160


@seeds
def test_a_neighbour_that_comes_and_goes_is_not_followed_back_and_forth(seed):
    pool = SimulatedPool(3, seed)
    client = pool.connect(16)
    for slowness in (4, 1) * 30:
        pool.machines["w0"].slowness = slowness
        pool.run(20)
    assert len(client.plans) <= 12


@seeds
@sharing
def test_clients_that_act_at_once_settle(seed, queues):
    pool = SimulatedPool(4, seed, queues=queues)
    clients = [pool.connect(12) for _ in range(4)]
    pool.run(3)
    pool.add("new", "newer")
    pool.run(10)
    assert all(set(client.shares().values()) == {16} for client in clients)
    pool.machines["w0"].slowness = 20
    pool.run(50)
    assert all(client.shares().get("w0", 0) <= 2 for client in clients)
    pool.run(250)
    assert max(len(client.plans) for client in clients) <= 12


def test_a_worker_that_another_client_keeps_busy_is_left_to_it():
    pool = SimulatedPool(3)
    client, other = pool.connect(workers=["w0", "w1"]), pool.connect(workers=["w2"])
    other.rebalances = False
    pool.run(100)
    assert client.plans == []
    pool.clients.remove(other)
    pool.run(15)
    assert client.shares()["w2"] >= 8


def test_a_busy_worker_is_used_if_there_is_no_other():
    pool = SimulatedPool(2)
    client, other = pool.connect(workers=["w0"]), pool.connect(workers=["w1"])
    other.rebalances = False
    pool.drain("w0")
    assert client.shares() == {"w1": 16}


def test_a_move_that_keeps_failing_is_tried_less_and_less():
    pool = SimulatedPool(2)
    client = pool.connect()
    pool.add("broken", refuses=True)
    pool.run(600)
    assert 3 <= len(client.plans) <= 10


@seeds
def test_batches_do_not_multiply_as_workers_come_and_go(seed):
    pool = SimulatedPool(4, seed)
    client = pool.connect(30)
    for number in range(40):
        if len(pool.machines) > pool.random.randint(2, 8):
            pool.random.choice([pool.kill, pool.drain])(pool.random.choice(list(pool.machines)))
        else:
            pool.add(f"new{number}", cores=pool.random.randint(1, 4))
        pool.run(10)
        cores = sum(machine.cores for machine in pool.machines.values())
        assert len(client.batches) <= 1.75 * (8 + cores)
        assert client.step_time <= 1.5 * 240 / cores


def test_batches_on_a_worker_that_does_not_answer_stay():
    pool = SimulatedPool(2)
    client = pool.connect()
    pool.machines["w0"].silent = True
    pool.add("new")
    pool.run(10)
    assert client.shares() == {"w0": 16, "w1": 8, "new": 8}


def test_a_draining_worker_hands_over_what_fits_at_once():
    offers = [offer("w0", draining=True), offer("w1", free_envs=11)]
    (move,), _ = plan(loads(None, None), offers, Memory(), 0)
    assert (move.new, move.reason) == (((range(8), "w1"),), "w0 is draining")


def test_eager_needs_one_round_and_changes_no_argument():
    batches, offers, memory = loads(0.01, 0.2, 0.01), [offer(f"w{n}") for n in range(3)], Memory()
    assert plan(batches, offers, memory, 0)[0] == []
    moves, _ = result = plan(batches, offers, memory, 0, eager=True)
    assert {envs for move in moves for envs in move.old} >= {range(16, 24), range(24, 32)}
    assert plan(batches, offers, memory, 0, eager=True) == result
    assert memory == Memory()
    assert not any((memory.workers, memory.factors, memory.doubts, memory.seconds))


def test_every_plan_keeps_to_the_limits_whatever_they_are():
    draw, planned = random.Random(0), 0
    for _ in range(250):
        batches, start, origin = [], 0, 0
        for _ in range(draw.randint(0, 10)):
            size, seconds = draw.randint(1, 12), draw.choice([None, 0.0, 0.01, 0.02, 1.0])
            origin += draw.random() < 0.5
            traits = draw.random() < 0.9, draw.random() < 0.8
            batches.append(
                BatchLoad(range(start, start + size), f"w{draw.randrange(5)}", seconds, origin, *traits)
            )
            start += size
        offers = [
            offer(
                f"w{number}",
                cores=draw.randint(1, 4),
                busy_cores=draw.choice([0, 0, 1, 9]),
                free_envs=draw.choice([0, 5, 20, 100]),
                free_batches=draw.choice([0, 1, 3, 100]),
                max_batch_envs=draw.choice([3, 12, 100]),
                max_batches=draw.choice([None, None, 1, 3]),
                origins=draw.choice([ANY_ORIGIN, ANY_ORIGIN, frozenset(), frozenset({0, 2, 4})]),
                draining=draw.random() < 0.15,
            )
            for number in range(7)
            if draw.random() < 0.85
        ]
        memory = Memory()
        for now in (0, 1, 10_000, 10_001):
            moves, memory = plan(batches, offers, memory, now, eager=True)
            check(batches, offers, moves)
            planned += bool(moves)
            batches = [batch for batch in batches if not now or batch.step_seconds != 1.0]
    assert planned > 200


def test_a_thousand_workers():
    pool = SimulatedPool(700, cores=1)
    clients = [pool.connect(10), pool.connect(1, list(pool.machines)[:100])]
    pool.run(3)
    assert clients[0].plans == []
    pool.add(*(f"new{number}" for number in range(300)), cores=1)
    pool.run(4)
    assert set(clients[0].shares().values()) <= {6, 7}
    slow = [f"w{number}" for number in range(0, 700, 70)]
    for name in slow:
        pool.machines[name].slowness = 20
    pool.run(9)
    assert all(not client.shares().keys() & slow and len(client.plans) <= 2 for client in clients)


def test_a_search_that_found_nothing_is_not_repeated():
    batches = [BatchLoad(range(n, n + 1), f"w{n % 100}", 0.01, n, True, True) for n in range(150)]
    offers, memory, calls = [offer(f"w{n}", cores=1) for n in range(100)], Memory(), []
    for now in range(2):
        sys.setprofile(counter := CallCounter())
        try:
            moves, memory = plan(batches, offers, memory, now)
        finally:
            sys.setprofile(None)
        assert moves == []
        calls.append(counter.take().total())
    assert calls[1] < 0.7 * calls[0]


@pytest.mark.parametrize("added", [0, 0.5])
def test_the_cost_of_a_round_grows_about_as_the_pool_does(added):
    def calls(workers):
        pool = SimulatedPool(workers)
        client = pool.connect()
        pool.add(*(f"new{number}" for number in range(int(added * workers))))
        batches = [batch._replace(step_seconds=0.01) for batch in client.batches]
        offers = pool.offers(client, defaultdict(Counter))
        sys.setprofile(counter := CallCounter())
        try:
            plan(batches, offers, Memory(), 0, eager=True)
        finally:
            sys.setprofile(None)
        return counter.take().total()

    assert calls(160) < 12 * calls(20)


@pytest.mark.parametrize(
    ("seconds", "slow"),
    [
        ((0.01, 0.2, 0.01), {"w1": 20}),
        ((0.2, 0.01), {"w0": 20}),
        ((0.01, 0.02, 0.03), {}),
        ((1e-5, 2e-4), {}),
        ((None, 0.2), {}),
        ((), {}),
    ],
)
def test_far_slower_workers_are_named(seconds, slow):
    assert slow_workers(loads(*seconds), [offer(f"w{n}") for n in range(3)]) == pytest.approx(slow)
