"""A pool of workers and clients as arithmetic, for testing the rebalancing policy. A round is one second."""

import itertools
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from zmqvec.pool.policy import BatchLoad, Memory, Offer, plan

ENV_SECONDS = 0.002
ANY_ORIGIN = frozenset(range(5000))
_instances = itertools.count()


@dataclass
class Machine:
    cores: int = 2
    slowness: float = 1.0
    max_envs: int = 4096
    max_runners: int = 256
    max_batch_envs: int = 1024
    max_batches: int | None = None
    origins: frozenset = ANY_ORIGIN
    draining: bool = False
    silent: bool = False
    refuses: bool = False  # Every move to it fails.
    burst: tuple[int, float] = (0, 1.0)  # The round until which it is slower, and by how much.
    instance: str = field(default_factory=lambda: str(next(_instances)))


class Client:
    """It starts with a batch of `size` envs for each core of `workers`."""

    def __init__(self, pool, workers, size, costs, traits):
        places = [worker for worker in workers for _ in range(pool.machines[worker].cores)]
        traits = {"movable": True, "divisible": True} | traits
        self.batches = [
            BatchLoad(range(origin * size, (origin + 1) * size), worker, None, origin, **traits)
            for origin, worker in enumerate(places)
        ]
        self.num_envs = size * len(places)
        self.costs = defaultdict(lambda: 1.0, costs)  # Of an env, by origin.
        self.memory = Memory()
        self.rebalances = True
        self.plans = []  # Each is the round, and its moves.
        self.step_time = 0.0  # Without noise, in steps of a plain env.
        self.under_way, self.done_at = [], 0
        self.steps = 0.0

    def shares(self):
        shares = Counter()
        for batch in self.batches:
            shares[batch.worker] += len(batch.envs)
        return dict(shares)


class SimulatedPool:
    """With `queues`, a batch holds a core for its whole step. Otherwise batches share the cores evenly.

    A step that takes several rounds is measured only in the round in which it ends.
    """

    def __init__(self, workers, seed=0, noise=True, queues=False, **machine):
        self.machines = {f"w{number}": Machine(**machine) for number in range(workers)}
        self.clients = []
        self.random = random.Random(seed)
        self.noise, self.queues = noise, queues
        self.env_seconds = ENV_SECONDS
        self.now = 0

    def connect(self, size=8, workers=None, costs=(), **traits):
        self.clients.append(Client(self, workers or list(self.machines), size, costs, traits))
        return self.clients[-1]

    def add(self, *names, **machine):
        self.machines |= {name: Machine(**machine) for name in names}

    def kill(self, name):
        """Remove a worker, and put its batches where there are the fewest, as a recovery does."""
        del self.machines[name]
        for client in self.clients:
            client.under_way = []
            counts = Counter(batch.worker for batch in client.batches)
            for index, batch in enumerate(client.batches):
                if batch.worker == name:
                    worker = min(self.machines, key=lambda w: counts[w] / self.machines[w].cores)
                    counts[worker] += 1
                    client.batches[index] = batch._replace(worker=worker)

    def drain(self, name):
        """Let a worker hand its envs over, and remove it. Return the rounds that this took."""
        self.machines[name].draining = True
        start = self.now
        while any(name in client.shares() for client in self.clients):
            assert self.now - start < 20, f"{name} is not emptied"
            self.run(1)
        del self.machines[name]
        return self.now - start

    def run(self, rounds):
        for _ in range(rounds):
            self.now += 1
            seconds, busy = self._step()
            for client in self.clients:
                before = client.steps
                client.steps += 1 / (client.step_time * self.env_seconds)
                if client.under_way and self.now >= client.done_at:
                    self._carry_out(client)
                elif client.rebalances and not client.under_way:
                    loads = [b._replace(step_seconds=seconds[client, b.envs]) for b in client.batches]
                    if int(client.steps) == int(before):
                        loads = client.batches
                    offers = self.offers(client, busy)
                    moves, client.memory = plan(loads, offers, client.memory, self.now)
                    if moves:
                        check(client.batches, offers, moves)
                        client.plans.append((self.now, moves))
                        client.under_way, client.done_at = moves, self.now + self.random.randint(1, 2)

    def offers(self, client, busy):
        envs, runners = Counter(), Counter()
        for batch in itertools.chain.from_iterable(each.batches for each in self.clients):
            envs[batch.worker] += len(batch.envs)
            runners[batch.worker] += 1
        return [
            Offer(
                name,
                m.instance,
                m.cores,
                min(m.cores, sum(cores for other, cores in busy[name].items() if other is not client)),
                m.max_envs - envs[name],
                m.max_runners - runners[name],
                m.max_batch_envs,
                m.max_batches,
                m.origins,
                m.draining,
            )
            for name, m in self.machines.items()
            if not m.silent
        ]

    def _step(self):
        """Return each batch's measured seconds, and the cores that each client keeps busy on each worker."""
        hosted, seconds, busy = defaultdict(list), {}, defaultdict(Counter)
        for client in self.clients:
            client.step_time = 0.0
            for batch in client.batches:
                work = len(batch.envs) * client.costs[batch.origin] * self.machines[batch.worker].slowness
                hosted[batch.worker].append((work, client, batch))
        for name, jobs in hosted.items():
            machine = self.machines[name]
            jobs.sort(key=lambda job: job[0])
            ends = self._ends([work for work, _, _ in jobs], machine.cores)
            factor = self._disturbance(machine) * self.env_seconds
            for (work, client, batch), end in zip(jobs, ends, strict=True):
                client.step_time = max(client.step_time, end)
                if self.queues:  # Its place in the queue differs from step to step.
                    end = (work + max(ends)) / 2 if len(jobs) > machine.cores else work
                jitter = self.random.lognormvariate(0, 0.1) if self.noise else 1.0
                seconds[client, batch.envs] = end * factor * jitter
        for name, jobs in hosted.items():
            for work, client, _ in jobs:
                busy[name][client] += work / client.step_time
        return seconds, busy

    @staticmethod
    def _ends(works, cores):
        """Return when each of these ascending amounts of work is done, if they share the cores evenly."""
        ends, time, done = [], 0.0, 0.0
        for index, work in enumerate(works):
            time += (work - done) * max(1, (len(works) - index) / cores)
            done = work
            ends.append(time)
        return ends

    def _disturbance(self, machine):
        """Jitter, stalls with a heavy tail, and neighbours that take up to 2/3 of a machine for seconds."""
        if not self.noise:
            return 1.0
        draw = self.random
        if self.now >= machine.burst[0] + 10 and draw.random() < 0.01:
            machine.burst = self.now + draw.randint(1, 6), draw.uniform(1.5, 3)
        burst = machine.burst[1] if self.now < machine.burst[0] else 1.0
        stall = draw.paretovariate(1.2) if draw.random() < 0.03 else 1.0
        return draw.lognormvariate(0, 0.15) * burst * stall

    def _carry_out(self, client):
        batches = {batch.envs: batch for batch in client.batches}
        for move in client.under_way:
            targets = [self.machines.get(worker) for _, worker in move.new]
            if all(machine and not machine.refuses and not machine.draining for machine in targets):
                old = [batches.pop(envs) for envs in move.old]
                batches |= {envs: old[0]._replace(envs=envs, worker=worker) for envs, worker in move.new}
        client.batches = sorted(batches.values(), key=lambda batch: batch.envs.start)
        client.under_way = []


def check(batches, offers, moves):
    """Assert all that a plan promises."""
    current, offers = {batch.envs: batch for batch in batches}, {offer.worker: offer for offer in offers}
    ours = Counter(batch.worker for batch in batches)
    opened = defaultdict(list)
    for move in moves:
        old = [current.pop(envs) for envs in move.old]
        assert [e for batch in old for e in batch.envs] == [e for envs, _ in move.new for e in envs]
        assert all(a.stop == b.start for a, b in itertools.pairwise(move.old))
        assert all(b.movable and b.worker in offers and b.origin == old[0].origin for b in old)
        assert all(batch.divisible for batch in old) or len(old) == len(move.new) == 1
        assert move.reason
        ours.subtract(batch.worker for batch in old)
        for envs, worker in move.new:
            offer = offers[worker]
            assert 0 < len(envs) <= offer.max_batch_envs
            assert old[0].origin in offer.origins
            assert not offer.draining
            opened[worker].append(len(envs))
    for worker, sizes in opened.items():
        offer = offers[worker]
        assert sum(sizes) <= offer.free_envs
        assert len(sizes) <= offer.free_batches
        assert offer.max_batches is None or ours[worker] + len(sizes) <= offer.max_batches
