"""The worker's request handler: it answers what it can itself, and passes the rest to a batch's runner."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from zmqvec.envs.opening import MAX_BATCH_ENVS, Opening
from zmqvec.errors import ProtocolError, printable
from zmqvec.protocol import features
from zmqvec.protocol.decode import Decoder, check_frames
from zmqvec.protocol.encode import Encoder
from zmqvec.protocol.limits import SMALL
from zmqvec.protocol.messages import (
    BATCH_OPS,
    VERSION,
    Refusal,
    count_field,
    envelope,
    field,
    is_id,
    list_field,
    pack,
    peek,
)
from zmqvec.protocol.reply import RUN_VERSION
from zmqvec.protocol.seals import fingerprint
from zmqvec.runner.processes import resident_bytes
from zmqvec.worker.batches import Batches
from zmqvec.worker.capacity import Claim
from zmqvec.worker.cores import count_cores
from zmqvec.worker.hosted_batch import Contact, HostedBatch, Purpose
from zmqvec.worker.listener import Incoming, Listener, Unsent
from zmqvec.worker.logs import Throttle
from zmqvec.worker.peers import UNKNOWN_BATCH
from zmqvec.worker.settings import Served, Settings
from zmqvec.worker.status import Status

_ALWAYS_ALLOWED = {"render_mode", "max_episode_steps"}
_RUN_FIELDS = {"v", "op", "id", "token", "after", "seen", "batches", "widths", "patience", "request"}
_LOGGED_REFUSALS = ("full", "not_allowed", "unknown_env", "unsupported", "bad_version", "unauthorized")
_STRANGER = {
    "code": "unauthorized",
    "message": "this worker serves only the user who started it, and this connection is not known to be that "
    "user's. To admit others, start it with --keys DIR (see `zmqvec keygen`), or with --insecure",
}

logger = logging.getLogger("zmqvec.worker")

Fields = dict[str, Any]


class Handlers:
    def __init__(self, settings: Settings, listener: Listener, batches: Batches) -> None:
        self._settings, self._listener, self._batches = settings, listener, batches
        self._limits = settings.limits
        self._decoder = Decoder(self._limits, opaque=True)
        self._catalog = {served.name: served for served in settings.envs}
        self.cores = settings.cores or count_cores()
        software = "zmqvec" if settings.private else _software()
        self._identity = {"worker": os.urandom(8).hex(), "software": software, "cores": self.cores}
        self.status = Status(settings, batches, self._identity)
        self._features = features.of_worker(
            private=settings.private,
            snapshots=settings.allow_snapshots,
            policies=settings.allow_policies,
            pictures=settings.allow_watch,
        )
        self._throttle = Throttle()
        self._unsent_pictures = Unsent()
        self._ops: dict[str, Callable[[Incoming, Fields, Fields], Fields | None]] = {
            "hello": self._hello,
            "open": self._open,
            "close": self._close,
            "renew": self._renew,
            "reserve": self._reserve,
            "status": self._status,
            "pictures": self._pictures,
        }

    def handle(self, incoming: Incoming) -> None:
        if incoming.sender != "admitted":
            if incoming.sender == "stranger":
                self._refuse_stranger(incoming)
            return
        head: Fields = {"v": VERSION}
        request: Fields = {}
        try:
            try:
                request = peek(incoming.frames[0])
                head = envelope(request)
                check_frames(incoming.frames, self._limits)
            except ProtocolError as error:
                raise Refusal("bad_message", str(error)) from error
            reply = self._dispatch(incoming, request, head)
        except Refusal as refusal:
            reply = {"error": refusal.error}
            self._log_refusal(incoming, request, refusal.error)
        except ProtocolError as error:
            reply = {"error": {"code": "bad_request", "message": str(error)}}
        if reply is not None:
            self._listener.send(incoming.route, pack(head | reply))

    def _refuse_stranger(self, incoming: Incoming) -> None:
        request: Fields = {}
        with contextlib.suppress(ProtocolError):
            request = peek(incoming.frames[0])
        self._listener.refuse(incoming.route, pack(envelope(request) | {"error": _STRANGER}))
        self._log_refusal(incoming, {}, _STRANGER)

    def _log_refusal(self, incoming: Incoming, request: Fields, error: Fields) -> None:
        if error["code"] in _LOGGED_REFUSALS and "alone" not in error:  # That has had its one line.
            # In `pictures`, the field names the client that is watched.
            label = None if request.get("op") == "pictures" else request.get("client")
            name = self._listener.allowed.names.get(incoming.key or b"") or label
            client = printable(name, 80) if type(name) is str else "a client"
            if self._throttle.allows((client, error["code"])):
                logger.warning(
                    "refused %s: %s", client, printable(error["message"]), extra={"client": client}
                )

    def _dispatch(self, incoming: Incoming, request: Fields, head: Fields) -> Fields | None:
        version = request.get("v")
        if type(version) is int and version != VERSION:
            raise Refusal(
                "bad_version", f"this worker speaks version {VERSION}, got {version}", versions=[VERSION]
            )
        if type(version) is not int or "op" not in head or "id" not in head:
            raise Refusal("bad_message", "the header needs `v` (int), `op` (str) and `id` (int, 0 to 2^63-1)")
        if incoming.key is not None and incoming.key not in self._listener.allowed.names:
            raise Refusal("unauthorized", "this client's key was revoked")
        op = head["op"]
        if op == "run":
            # `peek` reads all fields of a small header, but does not hold unknown ones to the limits.
            whole = len(incoming.frames[0]) <= SMALL and request.keys() <= _RUN_FIELDS
            self._batches.peers.run(
                incoming, head["id"], request if whole else self._decoder.decode(incoming.frames)
            )
            return None
        if "batch" not in head and (op in BATCH_OPS or op in ("open", "close")):
            raise Refusal("bad_message", f"`{op}` needs `batch`: 16 bytes of msgpack binary")
        if op in BATCH_OPS or (op == "open" and self._batches.find(head["batch"])):
            return self._to_batch(incoming, head)
        if op not in self._ops:
            raise Refusal("unknown_op", f"there is no request {printable(op, 40)!r}")
        if op in ("hello", "reserve") and incoming.key in self._listener.allowed.in_doubt:
            raise Refusal("full", "the worker cannot read this client's key just now; its log says why")
        return self._ops[op](incoming, self._decoder.decode(incoming.frames), head)

    def _to_batch(self, incoming: Incoming, head: Fields) -> Fields | None:
        batch = self._batches.find(head["batch"])
        if batch is None or batch.owner != incoming.key:
            return {"error": UNKNOWN_BATCH}
        repeat = head["id"] == batch.request["id"]
        if batch.ending and not (repeat and (batch.busy or batch.reply) and not batch.closer):
            return {"error": batch.ending}
        if batch.direct and not repeat:
            # Its client comes this way only when the direct link has closed. The runner's end will say why.
            batch.route, batch.request, batch.busy, batch.reply = incoming.route, head, True, None
            return None
        repeat = batch.repeats(head)
        batch.route = batch.contact.route = incoming.route
        batch.contact.time = time.monotonic()
        if not repeat:
            batch.request, batch.busy, batch.reply = head, True, None
            batch.token = None
            self._batches.forward(batch, incoming.frames)
        elif not batch.busy:
            self._batches.answer(batch)
        return None

    def _client(self, incoming: Incoming, request: Fields) -> str:
        if incoming.key is not None:
            return printable(self._listener.allowed.names[incoming.key], 80)
        return _label(request)

    def _most_envs(self, served: Served) -> int:
        return served.envs_per_process or MAX_BATCH_ENVS

    def _catalog_entry(self, served: Served) -> Fields:
        (max_envs, max_batches), most = self._batches.capacity.per_client, self._most_envs(served)
        num_envs = served.num_envs or min(self.cores, max_envs, max_batches * most)
        entry: Fields = {"name": served.name, "num_envs": num_envs, "max_batch_envs": most}
        if served.revision:
            entry["revision"] = served.revision
        if alone := self._batches.unshareable.reports.get(served.name):
            entry |= {
                "num_envs": max(1, min(num_envs, max_batches, alone["max_batches"])),
                "max_batch_envs": 1,
                "alone": {
                    "cause": alone["cause"],
                    "max_batches": alone["max_batches"],
                    "max_shared_envs": most,
                },
            }
        return entry

    def _hello(self, incoming: Incoming, request: Fields, _: Fields) -> Fields:
        batches, now = self._batches, time.monotonic()
        max_envs, max_batches = batches.capacity.per_client
        free_envs, free_batches = batches.capacity.free(
            self._client(incoming, request), batches.held(now), now
        )
        asker = incoming.key, _label(request)
        others = [batch for batch in batches.live.values() if (batch.owner, batch.label) != asker]
        return {
            **self._identity,
            "features": self._features,
            "run": RUN_VERSION,
            "envs": [*map(self._catalog_entry, self._catalog.values())],
            "limits": asdict(self._limits) | {"max_envs": max_envs, "max_batches": max_batches},
            "free": {"envs": free_envs, "batches": free_batches},
            "lease": None if self._settings.private else float(self._settings.lease),
            "draining": batches.draining,
            "snapshot_keys": [fingerprint(key) for key in batches.snapshot_keys],
            "runners": sum(not batch.ending for batch in batches.live.values()),
            "busy_cores": self.status.busy_cores(others, now),
        }

    def _refuse_if_draining(self) -> None:
        if self._batches.draining:
            raise Refusal("draining", "the worker is shutting down")

    def _served(self, name: str | None) -> Served:
        if name in self._catalog:
            return self._catalog[name]
        if name is None and len(self._catalog) == 1:
            return self._settings.envs[0]
        names = ", ".join(self._catalog)
        if name is None:
            raise ProtocolError(f"`env` must name one of this worker's envs: {names}")
        raise Refusal("unknown_env", f"this worker does not serve {printable(name, 80)!r}; it serves {names}")

    def _open(self, incoming: Incoming, request: Fields, head: Fields) -> None:
        self._refuse_if_draining()
        served = self._served(field(request, "env", str, None))
        opening = Opening.read(request, self._most_envs(served))
        if not (self._settings.private or "all" in served.allow_kwargs):
            distinct = {id(each): each for each in opening.kwargs}  # One map may stand for every env.
            for name in sorted(set().union(*distinct.values()) - _ALWAYS_ALLOWED):
                if name not in served.allow_kwargs:
                    shown = printable(name, 80)
                    raise Refusal(
                        "not_allowed", f"the argument `{shown}` needs `--allow-kwarg {shown}` on the worker"
                    )
        if not opening.share:
            self._batches.unshareable.check(served.name, len(opening.kwargs))
        replaces, now = field(request, "restart", bool, False), time.monotonic()
        purpose: Purpose = (
            "move" if field(request, "move", bool, False) else "recovery" if replaces else "open"
        )
        batch = HostedBatch(
            id=head["batch"],
            owner=incoming.key,
            client=self._client(incoming, request),
            label=_label(request),
            served=served,
            size=len(opening.kwargs),
            first_env=opening.rules.first_env,
            purpose=purpose,
            route=incoming.route,
            request=head,
            opening=incoming.frames,
            signature=self._signature(incoming, served, opening),
            notify=field(request, "notify", bool, False),
            handover=field(request, "handover", bool, False),
            wants_direct=field(request, "direct", bool, False),
            opened_at=now,
            contact=Contact(incoming.route, now),
            group=opening.group,
            max_message_bytes=min(opening.max_message_bytes, self._limits.max_message_bytes),
        )
        self._batches.capacity.admit(
            field(request, "ticket", bytes, None), batch.claim, self._batches.held(now), now
        )
        self._batches.restarts += replaces
        self._batches.add(batch, now)

    def _signature(self, incoming: Incoming, served: Served, opening: Opening) -> object:
        """Return what a later batch must have in common with this one to get its envs; None if none may."""
        if not served.keep_warm or len(incoming.frames) > 1:
            return None
        if self._settings.open_to_all and not served.keep_warm_for_all:
            return None
        # Envs keep whatever `reset` does not clear. Without keys, every client is the worker's own user.
        owner = None if served.keep_warm_for_all else incoming.key
        return owner, served.name, opening.kwargs, opening.threads, opening.native, opening.share

    def _close(self, incoming: Incoming, request: Fields, head: Fields) -> Fields | None:
        batch = self._batches.live.get(head["batch"])
        if batch is None or batch.owner != incoming.key:
            return {}
        if field(request, "retire", bool, False):
            batch.signature = None
        batch.progress = field(request, "progress", bool, False)
        batch.grace = field(request, "grace", float, None) if self._settings.private else None
        self._batches.close(batch, incoming.route, head, force=field(request, "force", bool, False))
        return None

    def _renew(self, incoming: Incoming, request: Fields, _: Fields) -> Fields:
        named, now = list_field(request, "batches", None, [bytes]), time.monotonic()
        unknown, pids = [], {}
        for batch_id in named:
            batch = self._batches.live.get(batch_id)
            if batch and batch.owner == incoming.key and not batch.ending:
                batch.contact.time = now
                pids[batch_id] = batch.process.pid if batch.process else None
            else:
                unknown.append(batch_id)
        if not field(request, "memory", bool, False):
            return {"unknown": unknown}
        memory = {batch_id: resident_bytes(pid) for batch_id, pid in pids.items()}
        return {"unknown": unknown, "memory": [*map(memory.get, named)]}

    def _reserve(self, incoming: Incoming, request: Fields, _: Fields) -> Fields:
        self._refuse_if_draining()
        ticket: Any = request.get("ticket")
        if not is_id(ticket):
            raise ProtocolError("`ticket` must be 16 bytes of msgpack binary")
        envs = count_field(request, "envs", 0, 1 << 62)
        count = count_field(request, "batches", 1, 1 << 62) if envs else 0
        want, now = Claim(self._client(incoming, request), envs, count), time.monotonic()
        wait = field(request, "wait", bool, False)
        self._batches.capacity.reserve(ticket, want, self._batches.held(now), now, wait=wait)
        self._batches.make_room(want.client, now)
        return {}

    def _is_watcher(self, key: bytes | None) -> bool:
        """Tell whether a key may see all clients' pictures and errors. Without keys, any client may."""
        watchers = self._settings.watchers
        return key is None or "all" in watchers or self._listener.allowed.names[key] in watchers

    def _status(self, incoming: Incoming, *_: Fields) -> Fields:
        is_watcher = self._is_watcher(incoming.key)
        return {"status": self.status.report(may_see=lambda owner: is_watcher or owner == incoming.key)}

    def _pictures(self, incoming: Incoming, request: Fields, head: Fields) -> None:
        if not self._settings.allow_watch:
            raise Refusal("not_allowed", "pictures need `--allow-watch` on the worker")
        client, is_watcher = field(request, "client", str), self._is_watcher(incoming.key)
        count = count_field(request, "count", 1, 1 << 62, 16)
        size = count_field(request, "size", 1, 1 << 62, 256)
        if not is_watcher and client != (asker := self._client(incoming, request)):
            raise Refusal("not_allowed", f"another client's pictures need `--watcher {asker}` on the worker")
        batches = [
            batch
            for batch in self._batches.live.values()
            if batch.client == client and batch.opened and not batch.ending
            if is_watcher or batch.owner == incoming.key
        ]
        pictures = self._batches.pictures.show(batches, count, size, time.monotonic())
        reply = Encoder(self._limits).encode(head | {"pictures": pictures})
        if frames := self._unsent_pictures.admit(incoming.route, reply):
            self._listener.send(incoming.route, frames)


def _label(request: Fields) -> str:
    return printable(field(request, "client", str, "unnamed"), 80)


@functools.cache
def _software() -> str:
    import importlib.metadata  # It is large, and nobody reads the version of a private worker.

    try:
        return f"zmqvec {importlib.metadata.version('zmqvec')}"
    except importlib.metadata.PackageNotFoundError:
        return "zmqvec"
