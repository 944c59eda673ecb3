"""Workers as Ray actors. Ray places and restarts them; steps travel over ZeroMQ and never through Ray."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import shutil
import tempfile
import threading
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import ray

import zmqvec
from zmqvec.envs.factories import Target
from zmqvec.errors import RefusedError, WorkerLostError, WorkerTimeoutError, printable
from zmqvec.policy.policy import has_extra
from zmqvec.transport.addresses import Address
from zmqvec.transport.keys import generate
from zmqvec.worker.config import worker_options
from zmqvec.worker.snapshot_keys import find_keys, own_key_file, read_key

__all__ = ["RayPool", "launch"]

_ANSWER_SECONDS = 2.0  # An actor that takes longer to answer is taken to be restarting.
_SERVER_SECRET, _CLIENT_PUBLIC = "server.key_secret", "authorized/client.key"

logger = logging.getLogger("zmqvec")


def launch(
    env: Target,
    num_workers: int,
    *,
    num_cpus: float = 1,
    num_gpus: float = 0,
    port: int = 0,
    start_timeout: float = 300,
    actor_options: Mapping[str, Any] | None = None,
    **serve_options: Any,
) -> RayPool:
    """Start workers on the Ray cluster, with fresh keys, and return once they all listen.

    Args:
        env: A name or a callable, as `zmqvec.serve` takes. What it imports must be on every node.
        num_workers: How many actors to start. Ray spreads them over its nodes.
        num_cpus: The CPUs that each worker reserves. Rounded up, it is the number of cores that it uses.
        num_gpus: The GPUs that each worker reserves. Its envs see them in CUDA_VISIBLE_DEVICES.
        port: The first worker's port, for a firewall; the others count up from it. 0 takes free ones.
        start_timeout: Seconds to wait for Ray to find room and start them all.
        actor_options: More of Ray's actor options, such as `resources`, `memory` or `runtime_env`.
        **serve_options: For `zmqvec.serve`, such as `num_envs` or `preflight`. `allow_snapshots` is on by
            default. The files of `snapshot_keys` are read here and sent to the workers. The default is this
            user's own key, so one pool takes the snapshots of another. `allow_policies` is on by default
            on the nodes that have the extra `policy`.

    Raises:
        RefusedError: A snapshot key cannot be read.
        WorkerLostError: A worker could not start.
        WorkerTimeoutError: Not all were listening in time. After either, none is left running.
    """
    if not isinstance(num_workers, int) or num_workers < 1:
        raise ValueError(f"num_workers must be an integer of at least 1, got {num_workers!r}")
    if not (port == 0 or 0 < port <= 65536 - num_workers):
        raise ValueError(f"port must be 0, or the first of {num_workers} ports from 1 to 65535, got {port!r}")
    if taken := serve_options.keys() & {"bind", "keys", "insecure", "on_ready"}:
        raise TypeError(
            f"launch chooses each worker's address and keys, and takes no {', '.join(sorted(taken))}"
        )
    actor = ray.remote(_Worker).options(
        **{
            "max_restarts": -1,
            "max_task_retries": -1,
            "scheduling_strategy": "SPREAD",
            **(actor_options or {}),
        },
        num_cpus=num_cpus,
        num_gpus=num_gpus,
    )
    names = "allow_snapshots", "snapshot_keys", "allow_policies"
    given = worker_options({name: serve_options.get(name) for name in names})
    allowed = given.get("allow_snapshots", True)
    snapshot_keys = _read_snapshot_keys(given.get("snapshot_keys", ())) if allowed else []
    serve_options = {"cores": max(1, math.ceil(num_cpus)), **serve_options, "allow_snapshots": allowed}
    serve_options["allow_policies"] = given.get("allow_policies")
    pool = RayPool()
    try:
        generate(pool.keys)
        files = {name: (pool.keys / name).read_bytes() for name in (_SERVER_SECRET, _CLIENT_PUBLIC)}
        (pool.keys / _SERVER_SECRET).unlink()  # The folder is for clients, and may be handed to others.
        for index in range(num_workers):
            pool._actors.append(actor.remote(env, port and port + index, files, snapshot_keys, serve_options))
        _await_start(pool._actors, start_timeout, f"{num_cpus} CPUs and {num_gpus} GPUs")
    except BaseException:
        pool.close()
        raise
    return pool


def _read_snapshot_keys(files: Sequence[str]) -> list[bytes]:
    """Return the contents of the key files, or else of this user's own. The nodes may share no disk."""
    if not files:
        try:
            find_keys((), None)  # Makes the user's own key, if there is none yet.
        except RefusedError as error:
            logger.warning(
                "this pool's snapshots will be sealed with a key that ends with it, since this user's own "
                "cannot be used: %s. For a lasting key, pass snapshot_keys=FILE",
                error.__cause__ or error,
            )
            return []  # Each worker then derives the same one from the pool's secret key.
    paths = [Path(file) for file in files] or [own_key_file()]
    for path in paths:
        read_key(path)  # An error names the user's file here, and would name a copy on a node.
    return [path.read_bytes() for path in paths]


def _await_start(actors: list[Any], timeout: float, request: str) -> None:
    answers = [actor.address.remote() for actor in actors]
    try:
        ray.get(answers, timeout=timeout)
    except ray.exceptions.GetTimeoutError:
        ready, _ = ray.wait(answers, num_returns=len(answers), timeout=0)
        raise WorkerTimeoutError(
            f"{len(ready)} of {len(actors)} workers started within {timeout} s. Each asks for {request}, and "
            f"the cluster has {ray.cluster_resources()}. Ask for less, add nodes or raise start_timeout"
        ) from None
    except ray.exceptions.RayError as error:
        raise WorkerLostError(f"a worker could not start: {printable(str(error), lines=True)}") from error


class RayPool:
    """The workers that `launch` started. They end with `close`, or with the program that launched them.

    `zmqvec.connect` takes the pool in place of addresses, and then follows workers that Ray moves.

    Attributes:
        keys: The key folder that a client of this pool needs, which `close` deletes.
    """

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="zmqvec-ray-")
        self.keys = Path(self._folder.name)
        self._actors: list[Any] = []
        # Ray queues the calls to an actor that is down, so each has one question outstanding at most.
        self._questions: dict[int, Any] = {}
        self._lock = threading.Lock()

    def addresses(self) -> list[str]:
        """Return where the workers listen now, leaving out those that are down. Any thread may call this."""
        with self._lock:
            if not self._actors:
                return []
            for index, actor in enumerate(self._actors):
                # An answer that came after the last call gave up on it may be out of date by now.
                if index not in self._questions or ray.wait([self._questions[index]], timeout=0)[0]:
                    self._questions[index] = actor.address.remote()
            questions = list(self._questions.values())
            ready, _ = ray.wait(questions, num_returns=len(questions), timeout=_ANSWER_SECONDS)
            found = []
            for answer in ready:
                with contextlib.suppress(ray.exceptions.RayError):  # Ray gave up on this worker.
                    found.append(ray.get(answer))
            return found

    def connect(self, **options: Any) -> zmqvec.ZmqVectorEnv:
        """Return `zmqvec.connect(self, **options)`."""
        if not self._actors:
            raise ValueError("this pool is closed. Launch another")
        return zmqvec.connect(self, **options)

    def close(self) -> None:
        """End the workers, and give their resources back to Ray. It is safe to repeat."""
        with self._lock:
            actors, self._actors = self._actors, []
            self._questions.clear()
        try:
            if actors and ray.is_initialized():
                ray.wait(
                    [actor.clean_up.remote() for actor in actors],
                    num_returns=len(actors),
                    timeout=_ANSWER_SECONDS,
                )
                for actor in actors:
                    ray.kill(actor)
        finally:
            self._folder.cleanup()

    def __enter__(self) -> RayPool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Worker:
    """The actor. Ray runs the constructor again at each restart, so the address changes and the keys stay."""

    def __init__(
        self,
        env: Target,
        port: int,
        key_files: dict[str, bytes],
        snapshot_keys: list[bytes],
        options: dict[str, Any],
    ) -> None:
        self._keys = Path(tempfile.mkdtemp(prefix="zmqvec-ray-worker-"))
        self._address: Future[str] = Future()
        snapshot_files = {f"snapshot-{index}.key": key for index, key in enumerate(snapshot_keys)}
        options = options | {"snapshot_keys": [self._keys / name for name in snapshot_files] or None}
        if options["allow_policies"] is None:
            options["allow_policies"] = has_extra()
        try:
            (self._keys / "authorized").mkdir()
            for name, content in (key_files | snapshot_files).items():
                (self._keys / name).write_bytes(content)
            bind = str(Address(ray.util.get_node_ip_address(), port))
            threading.Thread(
                target=self._serve, args=(env, bind, options), name="zmqvec", daemon=True
            ).start()
            self._address.result()  # `launch` holds the deadline.
        except BaseException:
            self.clean_up()
            raise
        for name in (_SERVER_SECRET, *snapshot_files):
            (self._keys / name).unlink()  # It has been read, and a killed actor could not delete it.

    def _serve(self, env: Target, bind: str, options: dict[str, Any]) -> None:
        try:
            zmqvec.serve(env, bind=bind, keys=self._keys, on_ready=self._address.set_result, **options)
        except BaseException as error:
            if not self._address.done():
                self._address.set_exception(error)
                return
            traceback.print_exc()
        self.clean_up()
        os._exit(1)  # An actor that serves nothing must die, for Ray to restart it.

    def address(self) -> str:
        return str(self._address.result())

    def clean_up(self) -> None:
        shutil.rmtree(self._keys, ignore_errors=True)
