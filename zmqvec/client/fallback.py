"""A rollout in the client, for envs whose workers will not run the policy: a plain loop over `step`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from zmqvec.client.pending import Pending, Turn
from zmqvec.client.worker_info import locate
from zmqvec.envs.agent_masks import ACTIVE
from zmqvec.envs.autoreset import LOST, RUNNING
from zmqvec.errors import ProtocolError, env_error
from zmqvec.policy.actor import Actor, PolicyError
from zmqvec.policy.signature import Fit
from zmqvec.protocol.infos import parts_to_list
from zmqvec.protocol.leaves import Column, take
from zmqvec.protocol.messages import field, list_field
from zmqvec.protocol.request import EnvSet, Request, Selection
from zmqvec.protocol.result import Result, join
from zmqvec.protocol.steps import Steps

if TYPE_CHECKING:
    from zmqvec.client.client import Client
    from zmqvec.policy.model import Model


def roll_here(client: Client, model: Model, request: Request, turn: Turn | None) -> tuple[Result, EnvSet]:
    """Return what runners would for a rollout's request, and the envs whose workers cannot be told of it."""
    from zmqvec.policy.loaded import Loaded

    assert request.policy
    spec, progress, env_ids, fit = client.spec, client.envs.progress, request.env_ids, request.policy.fit
    ids, results = env_ids.ids.tolist(), list[Result]()
    first_obs, active = _recall(client, env_ids, fit)

    def step(_: int, actions: list[Column]) -> Any:
        parts = _ask(client, Request("step", env_ids, [*map(spec.pack_column, actions)]), turn).results
        whole = len(parts) == 1 and parts[0].env_ids is env_ids
        result = (
            parts[0] if whole else join(env_ids, parts, spec.observations.empty(len(ids)), spec.reward_shape)
        )
        results.append(result)
        masks = lost = None
        if active is not None or any("worker_failure" in columns for columns, _ in result.infos):
            infos = parts_to_list(result.infos, len(ids))
            masks = None if active is None else [info[ACTIVE] for info in infos]
            lost = result.truncations & ["worker_failure" in info for info in infos]
        return result.obs, result.terminations, result.truncations, masks, lost

    actor = Actor(Loaded(model, model.data), fit, ids, spec.mode.resets_at_once, spec.mode.freezes)
    try:
        records = actor.run(progress.before_rollout(ids), first_obs, active, request.steps, step)
    except PolicyError as error:
        client.envs.new |= env_ids.bits  # As if they had raised in a runner.
        failed = [ids[at] for at in error.positions]
        raise locate(
            env_error(str(error), [ValueError]), client.dispatcher.batch_of(failed[0]).address, failed
        ) from None
    progress.after_rollout(ids, records)
    told = _ask(client, client.envs.sampling_request(env_ids))
    steps = Steps.stacked(results)
    steps.records, steps.first_obs = records, first_obs
    return Result.of_steps(env_ids, steps), told.declined


def _ask(client: Client, request: Request, turn: Turn | None = None) -> Pending:
    client.dispatcher.send(pending := Pending(request, request.env_ids.bits, "rollout", turn=turn), request)
    client.wait(pending)
    return pending


def _recall(client: Client, env_ids: Selection, fit: Fit) -> tuple[list[Column], Any]:
    """Bring the envs' `Progress` up to date. Return their observations, and which agents act if that counts.

    Runners keep all this. For any other worker's envs, `EnvStates` has followed each step.
    """
    told, space, latest = (
        _ask(client, Request("sampling", env_ids, needs="run")),
        fit.observations,
        client.envs.latest,
    )
    obs, active = space.empty(env_ids.count), np.ones((env_ids.count, fit.rows), bool)
    if told.declined and latest:
        obs = [
            take(column, env_ids.ids)
            for column in latest.last_observations(range(client.selections.num_envs))
        ]
        if fit.by_agent:
            active = latest.agents[ACTIVE][env_ids.ids]
    for result in told.results:
        rows = np.arange(env_ids.count)[env_ids.locate(result.env_ids)].tolist()
        for row, env, own in zip(rows, result.env_ids.ids.tolist(), result.values, strict=True):
            try:
                client.envs.progress.take_up(env, own, LOST if field(own, "idle", bool) else RUNNING)
                for leaf, column, value in zip(
                    space.leaves, obs, list_field(own, "obs", len(obs)), strict=True
                ):
                    leaf.write(column, row, value)
                if fit.by_agent:
                    active[row] = own["active"]
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                raise ProtocolError(f"a reply to `sampling` does not fit env {env}: {error}") from error
    return obs, active if fit.by_agent else None
