"""The workers that the tests share, and fixtures that reach the same envs by each path."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import zmqvec
from tests.support import links
from tests.support.reference import CLIFF_WALKING
from tests.support.workers import TRUSTING, Worker

OWN_ENVS = ["Counter", "Sampler", "Puppet", "Frugal", "Camera", "Screens", "wrapped_cartpole"]
GYMNASIUM_ENVS = [
    "CartPole-v1",
    "Pendulum-v1",
    "Acrobot-v1",
    "FrozenLake-v1",
    "Blackjack-v1",
    CLIFF_WALKING,
]


# A shell has its background jobs ignore Ctrl-C, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(scope="session")
def shared_workers():
    """The addresses of two workers that allow everything. Tests must leave them running."""
    names = [f"tests.support.envs:{name}" for name in OWN_ENVS] + GYMNASIUM_ENVS
    flags = [*TRUSTING, "--allow-policies", "--cores", 2]
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor() as starter:
            starting = [starter.submit(lambda: stack.enter_context(Worker(*names, *flags))) for _ in range(2)]
        yield [each.result().address for each in starting]


@pytest.fixture
def errors_wait_for_all(monkeypatch):
    """A call that fails leaves no healthy batch pending, even one that a busy machine holds up."""
    monkeypatch.setattr("zmqvec.client.client._STRAGGLER_SECONDS", 30)


@pytest.fixture
def open_envs(shared_workers, errors_wait_for_all):
    """Return a function that opens envs, which are closed after the test.

    Its `path` is "direct", "tcp" or "inline". `layout` is each worker's numbers of envs and of batches; the
    default gives the batches [0, 1], [2] and [3, 4].
    """
    with contextlib.ExitStack() as stack:

        def open_envs(name, path="direct", layout=((3, 2), (2, 1)), **options):
            name = f"tests.support.envs:{name}" if name in OWN_ENVS else name
            if path == "inline":
                envs = zmqvec.make_vec(name, sum(count for count, _ in layout), processes=0, **options)
            else:
                remotes = [
                    zmqvec.Remote(address, num_envs=count, processes=batches)
                    for address, (count, batches) in zip(shared_workers, layout, strict=False)
                ]
                envs = zmqvec.connect(remotes, env=name, direct=path == "direct", **options)
            stack.enter_context(envs)
            assert {row["path"] for row in envs.stats()} == {path}
            return envs

        yield open_envs


@pytest.fixture(params=["direct", "tcp", "inline"])
def path(request):
    return request.param


@pytest.fixture(scope="session")
def unlike_workers():
    """The workers of tests/support/links.py, by name. Tests must leave them running."""
    with links.running_workers() as workers:
        yield workers


@pytest.fixture
def open_by(unlike_workers, errors_wait_for_all):
    """Return a function that opens envs by a link of tests/support/links.py, and closes them later."""
    with contextlib.ExitStack() as stack:

        def open_by(link, env, num_envs=5, batches=3, **options):
            return stack.enter_context(links.connect(unlike_workers, link, env, num_envs, batches, **options))

        yield open_by
