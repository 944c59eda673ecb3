"""Workers that differ in what they can do, so that one vector env can reach its batches by any link."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import zmqvec
from tests.support.faulty_envs import ended
from tests.support.link_envs import SERVED
from tests.support.workers import SNAPSHOT_KEY, Worker, wait_until

LINKS = ["direct", "remote", "v1", "inline", "mixed"]

_WORKERS = {
    "full": {},
    "plain": {"WORKER_LACKS": "direct bells", "ZMQVEC_LOOP": "python"},
    "v1": {"WORKER_LACKS": "direct run"},
}
# For each link, its workers with the path of each.
_ROUTES = {
    "direct": [("full", "direct")],
    "remote": [("full", "tcp")],
    "plain": [("plain", "tcp")],
    "v1": [("v1", "tcp")],
    "mixed": [("full", "direct"), ("plain", "tcp"), ("v1", "tcp")],
}


def altered_worker(**variables):
    """Start a worker for the envs of link_envs.py; altered_worker.py explains the variables."""
    names = [f"{env.__name__}={env.__module__}:{env.__name__}" for env in SERVED]
    flags = ["--allow-kwarg", "all", "--allow-attr", "all", "--cores", 2]
    flags += ["--allow-policies", "--allow-snapshots", "--snapshot-key", SNAPSHOT_KEY]
    return Worker(*names, *flags, env=variables, module="tests.support.altered_worker")


@contextlib.contextmanager
def running_workers():
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor() as starter:
            starting = {
                name: starter.submit(lambda own=variables: stack.enter_context(altered_worker(**own)))
                for name, variables in _WORKERS.items()
            }
        yield {name: each.result() for name, each in starting.items()}


def connect(workers, link, env, num_envs, batches, **options):
    """Return a vector env of `env`, which is one of SERVED. The link "inline" always has one batch."""
    if link == "inline":
        return zmqvec.make_vec(env, num_envs, processes=0, **options)
    routes = _ROUTES[link]
    remotes = [
        zmqvec.Remote(
            workers[name].address,
            num_envs=len(range(number, num_envs, len(routes))),
            processes=len(range(number, batches, len(routes))),
        )
        for number, (name, _) in enumerate(routes)
    ]
    envs = zmqvec.connect(remotes, env=env.__name__, direct=link != "remote", **options)
    assert {(row["worker"], row["path"]) for row in envs.stats()} == {
        (workers[name].address, path) for name, path in routes
    }
    return envs


def recovery_by(link, wanted="replay"):
    """Return `wanted` as `on_failure`, or the nearest that a link has: protocol 1 cannot replay."""
    return "restart" if link in ("v1", "mixed") and wanted in ("replay", "restore") else wanted


def kill_runner(envs, batch):
    """Kill the runner of a batch, and return its env ids."""
    row = envs.stats()[batch]
    os.kill(row["pid"], signal.SIGKILL)
    wait_until(lambda: ended(row["pid"]), "the runner to end")
    return row["env_ids"]
