"""The minimal worker in a thread, and ways to break it."""

import contextlib
import os
import threading

import msgpack
import numpy as np
import zmq

from server import minimal_worker as minimal


@contextlib.contextmanager
def serving(worker, prepare=lambda socket: None):
    """Serve `worker` from a thread, and give its address."""
    stop = threading.Event()
    with zmq.Context() as context, context.socket(zmq.ROUTER) as socket:
        socket.linger = 0
        prepare(socket)
        socket.bind("tcp://127.0.0.1:*")
        address = socket.last_endpoint.decode()

        def serve():
            while not stop.is_set():
                if socket.poll(10):
                    with contextlib.suppress(Silence):
                        minimal.serve_one(socket, worker)

        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield address
        finally:
            stop.set()
            thread.join(10)


@contextlib.contextmanager
def tampering(address, before=None, after=None):
    """Give the address of a proxy for a worker, in which `before` changes requests and `after` replies.

    Both get the header, whose extensions are left as they are. `after` also gets the list of raw frames.
    """
    stop = threading.Event()

    def passed_on(frames, change):
        header, raw = msgpack.unpackb(frames[0], strict_map_key=False), frames[1:]
        change(header, raw)
        return [msgpack.packb(header), *raw]

    def serve():
        poller, dealers = zmq.Poller(), {}
        poller.register(front, zmq.POLLIN)
        while not stop.is_set():
            for socket, _ in poller.poll(10):
                if socket is not front:
                    frames = passed_on(socket.recv_multipart(), after or (lambda *_: None))
                    route = next(route for route, dealer in dealers.items() if dealer is socket)
                    front.send_multipart([route, *frames])
                    continue
                route, *frames = front.recv_multipart()
                if route not in dealers:
                    dealer = dealers[route] = context.socket(zmq.DEALER)
                    dealer.connect(address)
                    poller.register(dealer, zmq.POLLIN)
                dealers[route].send_multipart(passed_on(frames, lambda header, _: before and before(header)))
        for dealer in dealers.values():
            dealer.close(0)

    with zmq.Context() as context, context.socket(zmq.ROUTER) as front:
        front.linger = 0
        front.bind("tcp://127.0.0.1:*")
        own, thread = front.last_endpoint.decode(), threading.Thread(target=serve)
        thread.start()
        try:
            yield own
        finally:
            stop.set()
            thread.join(10)


class Silence(Exception):
    """Raised by a tampering function to send no reply."""


class Tampered(minimal.Worker):
    """A worker with no features, whose requests pass through `before` and whose replies through `after`."""

    def __init__(self, before=None, after=None, features=(), env="CartPole-v1"):
        super().__init__(minimal.Factory(env), max_envs=8, share=True)
        self.before, self.after, self.features = before, after, list(features)

    def hello(self, request):
        return {**super().hello(request), "features": self.features}

    def renew(self, request):
        raise minimal.Refusal("unknown_op", "no leases")

    def run(self, request):
        if self.before:
            self.before(self, request)
        return super().run(request)

    def answer(self, *request):
        reply = super().answer(*request)
        if self.after:
            fields = minimal.decode(msgpack.unpackb(reply, strict_map_key=False))
            return minimal.pack(self.after(fields) or fields)
        return reply


def asked(op, **changes):
    """Change fields of each `op` request, by functions of the old value."""

    def before(worker, request):
        if request["op"] == op:
            request.update({name: change(request.get(name)) for name, change in changes.items()})

    return {"before": before}


def replied(op, **changes):
    """Change fields of each good reply to `op`, by functions of the old value."""

    def after(reply):
        if reply.get("op") == op and "error" not in reply:
            reply.update({name: change(reply.get(name)) for name, change in changes.items()})

    return {"after": after}


def recoded(old, new):
    def after(reply):
        if reply.get("error", {}).get("code") == old:
            reply["error"]["code"] = new

    return {"after": after}


def on_batch(op, action):
    """Call `action(batch, request)` before each `op` request to an open batch."""

    def before(worker, request):
        if request["op"] == op and request["batch"] in worker.batches:
            action(worker.batches[request["batch"]], request)

    return {"before": before}


def _takes_any_id(batch, request):
    batch.last_id = request["id"] - 1


def _keeps_id_after_an_error(batch, request):
    if batch.envs[0].state == "new":
        raise minimal.Refusal("needs_reset", "reset first")


def _resets_new_envs(batch, request):
    for env in batch.envs:
        if env.state == "new":
            env.reset()


def _never_resets(batch, request):
    for env in batch.envs:
        if env.state == "done":
            env.state = "running"


def _autoresets_with_a_seed(batch, request):
    for env in batch.envs:
        if env.state == "done":
            env.env.reset(seed=0)


def _counts_steps_across_episodes(batch, request):
    for env in batch.envs:
        if env.state == "done":
            env.max_steps = None
            env.env._max_episode_steps = 500


def _resets_before_checking(batch, request):
    batch.envs[0].reset((request.get("seeds") or [None])[0])


def _steps_when_rendering(batch, request):
    batch.envs[0].step(0)
    for env in batch.envs:
        env.env.render = lambda: np.zeros((2, 2, 3), np.uint8)  # CartPole's own needs pygame.


def _forgets_to_close(worker, request):
    if request["op"] == "close":
        request["batch"] = bytes(16)


def _close_needs_a_batch(worker, request):
    minimal.require(request["op"] != "close" or request["batch"] in worker.batches, "gone", "unknown_batch")


def _refuses_unknown_keys(worker, request):
    minimal.require("from_the_future" not in request, "unknown key")


def _casts_actions(actions):
    return np.asarray(minimal.decode(actions), np.int64).reshape(-1)


def _terminates_at_the_limit(reply):
    if "truncations" in reply:
        reply["terminations"] = reply["terminations"] | reply["truncations"]


def _answers_garbage(reply):
    return {"v": 1} if reply.get("error", {}).get("code") == "bad_message" else None


# The check that must catch each fault, the section that it must cite, and the fault.
FAULTS = [
    ("hello_describes_the_worker", "5.1", replied("hello", cores=lambda _: 0)),
    ("hello_keeps_its_worker_id", "5.1", replied("hello", worker=lambda _: os.urandom(8).hex())),
    ("hello_max_frames_agrees_with_features", "1.4", {"features": ["frames"]}),
    ("unlisted_autoreset_gets_unsupported", "7", asked("open", autoreset=lambda _: None)),
    ("any_id_is_repeated_exactly", "1.2", replied("hello", id=lambda old: int(float(old)))),
    ("unknown_keys_are_ignored", "1.2", {"before": _refuses_unknown_keys}),
    ("other_version_gets_bad_version", "1.3", recoded("bad_version", "bad_message")),
    ("unknown_request_gets_unknown_op", "6", recoded("unknown_op", "bad_request")),
    ("garbage_is_refused", "6", {"after": _answers_garbage}),
    ("max_depth_is_exact", "1.4", asked("hello", x=lambda _: None)),
    ("too_many_values_are_refused", "1.4", replied("hello", limits=lambda old: {**old, "max_values": 100})),
    (
        "too_many_bytes_are_refused",
        "1.4",
        replied("hello", limits=lambda old: {**old, "max_message_bytes": 9999}),
    ),
    ("open_describes_the_spaces", "3.1", replied("open", observation_space=lambda old: {**old, "low": -1.0})),
    ("open_matches_names_exactly", "5.2", asked("open", env=lambda old: old and old.strip())),
    ("open_refuses_num_envs_out_of_range", "5.2", asked("open", num_envs=lambda old: old % 2**32)),
    ("unknown_batch_is_refused", "4.1", recoded("unknown_batch", "bad_id")),
    ("skipped_id_gets_bad_id", "4.2", on_batch("reset", _takes_any_id)),
    ("repeated_id_never_steps_twice", "4.2", on_batch("step", _takes_any_id) | {"features": ["resend"]}),
    ("errors_use_up_the_id", "4.2", on_batch("step", _keeps_id_after_an_error)),
    ("close_ends_the_batch", "5.6", {"before": _forgets_to_close}),
    ("close_frees_room_on_a_full_worker", "5.6", {"before": _forgets_to_close}),
    ("close_is_safe_to_repeat", "5.6", {"before": _close_needs_a_batch}),
    ("reset_gives_observations_in_the_space", "3.2", replied("reset", obs=lambda old: old.astype(float))),
    (
        "reset_gives_observations_in_the_space",
        "3.3",
        replied("reset", infos=lambda _: {"a": {"rows": [1, 0]}}),
    ),
    ("step_gives_observations_rewards_and_flags", "5.4", replied("step", rewards=np.float32)),
    (
        "step_gives_observations_rewards_and_flags",
        "2.1",
        replied("step", obs=lambda _: msgpack.ExtType(1, b"f\4\0")),
    ),
    ("step_gives_observations_rewards_and_flags", "1.2", replied("step", batch=lambda _: None)),
    ("same_seeds_give_the_same_rollout", "5.3", asked("reset", seeds=lambda _: None)),
    (
        "results_do_not_depend_on_the_row",
        "5.3",
        asked("reset", seeds=lambda old: [s + i for i, s in enumerate(old)]),
    ),
    (
        "results_do_not_depend_on_the_batch_size",
        "5.3",
        asked("reset", seeds=lambda old: [s * len(old) for s in old]),
    ),
    ("nil_seed_does_not_seed_again", "5.3", asked("reset", seeds=lambda old: old or [0, 0, 0])),
    ("seeds_may_have_64_bits", "5.3", asked("reset", seeds=lambda old: [s - (s >> 63 << 64) for s in old])),
    ("step_before_reset_gets_needs_reset", "4.3", on_batch("step", _resets_new_envs)),
    ("max_episode_steps_truncates_and_does_not_terminate", "5.2", {"after": _terminates_at_the_limit}),
    ("max_episode_steps_counts_in_each_episode", "5.2", on_batch("step", _counts_steps_across_episodes)),
    (
        "kwargs_list_gives_each_env_its_own",
        "5.2",
        asked("open", kwargs=lambda k: k[0] if type(k) is list else k),
    ),
    ("autoreset_gives_reward_0_and_no_flags", "4.3", on_batch("step", _never_resets)),
    ("autoreset_is_a_reset_with_no_seed", "4.3", on_batch("step", _autoresets_with_a_seed)),
    ("step_refuses_the_wrong_dtype_or_shape", "5.4", asked("step", actions=_casts_actions)),
    ("bad_request_changes_nothing", "5", on_batch("reset", _resets_before_checking)),
    ("render_with_no_mode_gives_a_value_for_each_env", "5.5", replied("render", frames=lambda _: [])),
    ("render_gives_pictures_and_changes_nothing", "5.5", on_batch("render", _steps_when_rendering)),
]


def _sent(op, /, **changes):
    """As `asked`, for `tampering`."""
    return {"before": lambda request: asked(op, **changes)["before"](None, request)}


def _answered(op, /, **changes):
    """As `replied`, for `tampering`."""
    return {"after": lambda reply, _: replied(op, **changes)["after"](reply)}


def _resets_for_a_snapshot():
    """Answer `snapshot` with a reset's reply, dressed up as a snapshot."""

    def before(request):
        if request["op"] == "snapshot":
            request["op"] = "reset"
            disguised.add((request["batch"], request["id"]))

    def after(reply, frames):
        if (reply.get("batch"), reply["id"]) in disguised:
            reply.update(op="snapshot", snapshots=[{}] * 3)

    disguised = set()
    return {"before": before, "after": after}


def _mends_seals():
    """Put back the seal that a state had, as if the worker never looked at it."""
    seals = {}

    def before(request):
        for row in request.get("snapshots", ()):
            row["seal"] = seals.get(row["state"], row["seal"])

    def after(reply, frames):
        seals.update({row["state"]: row["seal"] for row in reply.get("snapshots", ())})

    return {"before": before, "after": after}


_SEALED, _GOES_ON = "snapshot_is_sealed_with_the_first_key_in_hello", "load_goes_on_in_a_new_batch"
# A check, and a fault that it must catch, for `tampering` with the Python worker as it serves CartPole.
FEATURE_FAULTS = {
    "no load in hello": ("handover_hello_gives_the_load", _answered("hello", runners=lambda _: 0)),
    "memory out of order": (
        "handover_renewal_gives_memory",
        _answered("renew", memory=lambda old: old[::-1]),
    ),
    "another key": (_SEALED, _answered("hello", snapshot_keys=lambda old: ["0" * 16, *old])),
    "parts left out": (
        _SEALED,
        _answered("snapshot", snapshots=lambda old: [row | {"parts": ["0" * 64]} for row in old]),
    ),
    "a snapshot resets": ("snapshot_changes_nothing", _resets_for_a_snapshot()),
    "rows swapped": (_GOES_ON, _sent("load", snapshots=lambda old: old[::-1])),
    "generators lost": (_GOES_ON, _sent("load", seeds=lambda _: [1, 2, 3])),
    "never done": (_GOES_ON, _answered("load", states=lambda old: ["running"] * len(old))),
    "the wrong env": ("load_changes_only_its_envs", _sent("load", envs=lambda _: [2])),
    "seeds ignored": (
        "load_with_seeds_gives_a_future_that_the_seeds_decide",
        _sent("load", seeds=lambda _: None),
    ),
    "check loads": ("load_with_check_changes_nothing", _sent("load", check=lambda _: None)),
    "any seal": ("load_refuses_what_it_did_not_seal_and_changes_nothing", _mends_seals()),
    "any seeds": ("load_refuses_bad_fields", _sent("load", seeds=lambda _: None)),
}
