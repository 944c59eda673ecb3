"""`zmqvec run`: play an env at random, or evaluate a model on it."""

from __future__ import annotations

import contextlib
import json
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import zmqvec
from zmqvec.cli.episodes import Episodes, EvenEpisodes
from zmqvec.cli.failures import plain_errors
from zmqvec.cli.players import ModelPlayer, RandomPlayer, read_policy
from zmqvec.cli.timing import Timing
from zmqvec.cli.video import Film
from zmqvec.envs import loop
from zmqvec.errors import printable
from zmqvec.transport import addresses
from zmqvec.transport.keys import client_keys
from zmqvec.transport.survey import Row, maps, survey

_DEFAULT_ENV, _DEFAULT_NUM_ENVS = "CartPole-v1", 16
_DEFAULT_STEPS, _DEFAULT_EPISODES = 1000, 100
_LONGEST_EPISODE = 100_000  # Steps. A run ends even if its episodes never do.
_INTERRUPTED = 130
_STATUS_SECONDS = 3.0


def run(
    env: Annotated[
        str | None,
        typer.Argument(metavar="ENV", help="By default CartPole-v1, or the env that the workers serve."),
    ] = None,
    workers: Annotated[
        str | None,
        typer.Option(metavar="ADDRS", help="Running workers; by default $ZMQVEC_WORKERS, or a private one."),
    ] = None,
    num_envs: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="By default 16, or what the workers offer.")
    ] = None,
    policy: Annotated[
        Path | None,
        typer.Option(metavar="MODEL.onnx", help="Evaluate this model by rollouts. Needs the extra `policy`."),
    ] = None,
    steps: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Steps of each env. By default 1000 random ones.")
    ] = None,
    episodes: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Episodes in all, shared evenly. By default 100 for --policy."),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="S", min=0, help="Seeds the envs and the policy.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    keys: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder of keys; by default $ZMQVEC_KEYS.")
    ] = None,
    native: Annotated[bool, typer.Option("--native", help="Use the env's own vector form.")] = False,
    on_failure: Annotated[
        str, typer.Option(metavar="WHAT", help="raise, restart, replay or restore.")
    ] = "raise",
    min_workers: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Start once this many workers answer. Needs --num-envs."),
    ] = None,
    rebalance: Annotated[
        bool,
        typer.Option("--rebalance", help="Move envs as workers come and go. Needs --on-failure restore."),
    ] = False,
    same_revision: Annotated[
        bool | None,
        typer.Option(
            "--same-revision/--no-same-revision",
            help="Never mix versions of the simulator, or allow any mix. By default a run starts with one.",
        ),
    ] = None,
    video: Annotated[
        Path | None, typer.Option(metavar="OUT.mp4", help="Film up to 16 envs. Needs the extra `video`.")
    ] = None,
) -> None:
    """Play an env at random or by a model, and report returns and speed.

    A random run ends with what most limits it, and what to try. Ctrl-C reports the steps so far.
    """
    from zmqvec.cli.run_loop import describe, play  # The other commands start faster without rich.

    if not (steps or episodes):
        steps, episodes = (None, _DEFAULT_EPISODES) if policy else (_DEFAULT_STEPS, None)
    workers = (os.environ.get("ZMQVEC_WORKERS", "") if workers is None else workers).strip()
    options: dict[str, Any] = {"on_failure": on_failure, "native": native}
    with plain_errors(), contextlib.ExitStack() as stack:
        for flag, given in (
            ("--keys", keys),
            ("--min-workers", min_workers),
            ("--rebalance", rebalance),
            ("--same-revision", same_revision),
            ("--no-same-revision", same_revision is False),
        ):
            if given and not workers:
                raise ValueError(f"{flag} is for running workers. Name them with --workers, or leave it out")
        if min_workers and not num_envs:
            raise ValueError("--min-workers needs --num-envs, so that the run does not depend on who answers")
        if as_json:
            stack.enter_context(_printing_to_stderr())
        model = read_policy(policy) if policy else None
        film = stack.enter_context(contextlib.closing(Film(video))) if video else None
        if film:
            options["render_mode"] = "rgb_array"
        if workers:
            options |= {"min_workers": min_workers, "rebalance": rebalance, "same_revision": same_revision}
            envs = zmqvec.connect(workers, env=env, num_envs=num_envs, keys=keys, **options)
        else:
            env = env or _DEFAULT_ENV
            envs = zmqvec.make_vec(env, num_envs=num_envs or _DEFAULT_NUM_ENVS, **options)
        with envs:
            own_keys = client_keys(keys) if workers else None
            kind: str | None = loop.KIND
            if workers:
                used = addresses.parse_list(sorted({batch["worker"] for batch in envs.stats()}))
                rows = survey(used, own_keys, _STATUS_SECONDS)
                env, kind = env or _served_env(rows), _loop_of_workers(rows)
            player = ModelPlayer(envs, model, seed) if model else RandomPlayer(envs, seed)
            counted = EvenEpisodes(envs.num_envs, episodes) if model or episodes else Episodes(envs.num_envs)
            steps = steps or _LONGEST_EPISODE * math.ceil((episodes or 1) / envs.num_envs)
            figures, interrupted = play(envs, player, steps, counted, timing := Timing(envs, steps), film)
            summary = {"env": env, "workers": workers or None, "policy": policy and str(policy), **figures}
            summary |= timing.summary(own_keys, private=not workers)
    if kind:
        summary["loop"] = kind
    summary["video"] = str(video) if video else None
    typer.echo(json.dumps(summary) if as_json else describe(summary))
    raise typer.Exit(_INTERRUPTED if interrupted else 0)


def _served_env(rows: list[Row]) -> str | None:
    """Return the name of the env that a client gets if it names none, or None if no worker says."""
    names = [env.get("name") for row in rows for env in maps(row.get("envs"), 1)]
    return ", ".join(sorted({printable(name, 80) for name in names if name})) or None


def _loop_of_workers(rows: list[Row]) -> str | None:
    """Return the loop that workers report: "mixed" if they differ, and None if none says."""
    said = [row.get("loop") for row in rows]
    kinds = [kind for kind in ("compiled", "python") if kind in said]
    return "mixed" if len(kinds) > 1 else next(iter(kinds), None)


@contextlib.contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Keep what envs print out of standard output. They inherit the descriptor, so that is what moves."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)
