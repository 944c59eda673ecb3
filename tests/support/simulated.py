"""A client of one batch whose links are a test's own, so that it needs no socket, process or clock."""

from zmqvec.client.arguments import Arguments
from zmqvec.client.env_states import EnvStates
from zmqvec.client.requests import Call
from zmqvec.client.scheduler import Scheduler
from zmqvec.client.spec import Spec
from zmqvec.client.worker_info import WorkerInfo
from zmqvec.protocol.features import OF_BATCH
from zmqvec.table.spans import Partition
from zmqvec.transport.addresses import Address


class Vector:
    """`links` stands for the router."""

    def __init__(self, options, links, size, env_kwargs):
        def connect(batches, on_steps):
            self.on_steps = on_steps
            return links

        features, partition = frozenset(OF_BATCH), Partition([size])
        self.spec = spec = Spec(options, features, options.limits, private=False)
        worker = WorkerInfo(
            Address(path="sim"), "", features, 1, [], options.limits, (9, 9), (9, 9), None, False
        )
        self.opening = spec.open_request({"num_envs": size, "kwargs": env_kwargs}, worker, 0)
        envs = EnvStates(spec, partition, [options.timeouts()])
        self.scheduler = Scheduler(spec, envs, Arguments(spec, partition, [None] * size), connect, None)
        self.scheduler.add_batch("env", worker, options.timeouts(), lambda *_: self.opening)
        (self.batch,) = self.scheduler.batches

    def submit(self, op, envs=None, *, actions=None, seeds=None, options=None, mask=None, **fields):
        """Submit a call, whose arguments are named as in the protocol."""
        scheduler, arguments = self.scheduler, self.scheduler.arguments
        call = Call(op, op, arguments.span(envs))
        if op == "step":
            scheduler.submit_step(call, op, actions)
        elif op == "step_many":
            scheduler.submit(call, op, arguments.step_many(call, actions))
        elif op == "reset":
            (request,) = arguments.reset(call, seeds, options)
            if mask:  # The vector env takes a mask only beside options that all envs share.
                request.mask = mask
                fields = {"op": op, "envs": envs, "seeds": seeds, "options": options, "mask": mask}
                request.draft = self.spec.draft(fields)
                if request.message:
                    request.message.columns["mask"] = mask
            scheduler.submit(call, op, [request], overtakes=True)
        elif op == "load":
            scheduler.submit(call, op, arguments.load(call, fields["snapshots"], None, check=False))
        else:
            columns = {name: fields.pop(name) for name in ("values", "each") if name in fields}
            scheduler.submit(call, op, arguments.question(call, fields, columns))
        return call
