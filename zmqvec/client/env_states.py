"""The client's picture of its envs, kept up from their results."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from zmqvec.client.options import Timeouts
from zmqvec.client.pending import Turn
from zmqvec.client.spec import Spec
from zmqvec.envs.agent_masks import ACTIVE
from zmqvec.envs.autoreset import DONE, FREEZE, LOST, RUNNING
from zmqvec.envs.progress import Progress, summed
from zmqvec.protocol.infos import arrays_named, parts_to_list, to_columns
from zmqvec.protocol.limits import MIB
from zmqvec.protocol.request import EnvSet, Request, Selection, Selections, members
from zmqvec.protocol.result import Result
from zmqvec.recovery.journal import Journal


class EnvStates:
    """Which envs need a reset, have ended or were lost, and the journal.

    Args:
        timeouts: Those of each batch.

    Attributes:
        follows_steps: `record_step` has work to do even if no env has lost anything.
        latest: The journal, or else one that has only the last observations, if anything needs those.
        progress: With `latest`, the seeds, counts and states of rollouts are kept up in it. Its returns and
            lengths are only after `follow_for_policies`.
    """

    def __init__(self, spec: Spec, selections: Selections, timeouts: Sequence[Timeouts]) -> None:
        self._spec, self._mode, self._selections = spec, spec.mode, selections
        self.new: EnvSet = selections.everyone.bits  # They need a reset.
        self._done = np.zeros(selections.num_envs, bool)  # Kept up only where something depends on it.
        self._tracks_done = not self._mode.resets_at_once and (
            spec.options.recovers or self._mode.refuses_done or any(t.reset != t.request for t in timeouts)
        )
        self.follows_steps = self._tracks_done or spec.options.recovers
        self.unflagged: EnvSet = 0  # They lost something, and their next result will say so.
        self.unseen: EnvSet = 0  # A result says so, but the caller has not had it, and may yet drop it.
        self._flagged_in: dict[int, Turn | None] = {}  # By env, where its latest flag went.
        self.started: EnvSet = 0  # They have ever been reset or loaded, and so have something to lose.
        self.loaded: EnvSet = 0  # They have had a snapshot's state since they were built.
        self.journal: Journal | None = None
        self.latest: Journal | None = None
        self.progress, self._follows_progress = Progress(selections.num_envs, spec.mode), False
        self.given_seeds: dict[int, int] = {}  # By env, the caller's latest.

    def start_journal(self, batch_sizes: Sequence[int]) -> None:
        """Call this when the spaces are known."""
        spec, options = self._spec, self._spec.options
        if options.recovers and not self.journal:
            cap = int(options.max_journal_mb * MIB) if options.replays else None
            described = len(self._done), spec.observations, spec.first_metadata
            self.journal = Journal(*described, cap, episodes=options.on_failure == "replay")
            self.journal.place(batch_sizes)
            self.latest = self.journal

    def follow_for_policies(self) -> None:
        """Keep all that a rollout in the client starts from, since some worker cannot be asked for it."""
        described = len(self._done), self._spec.observations, self._spec.first_metadata
        self.latest = self.latest or Journal(*described, None, episodes=False)
        self.follows_steps = self._follows_progress = True

    def unready(self, env_ids: Selection) -> list[int]:
        """Return those of these envs that need a reset before they can step."""
        ended = env_ids.ids[self._done[env_ids.index]].tolist() if self._mode.refuses_done else []
        return sorted({*members(self.new & env_ids.bits), *ended})

    def will_reset(self, envs: EnvSet) -> bool:
        """Tell whether the next step of these envs is known to reset any."""
        return self._mode.resets_next_step and bool(self._done[self._selections.of_bits(envs).index].any())

    def record_step(self, request: Request, result: Result, turn: Turn | None) -> None:
        env_ids, steps = result.env_ids, result.steps
        if self.latest:
            if request.policy and steps and self._spec.options.replays:
                request = Request("step", env_ids, request.policy.fit.played(steps.records), request.steps)
            if self._follows_progress or self.progress.states or steps:
                self._add_progress(result, self.latest.agents.get(ACTIVE))
            self.latest.record(request, result)
        if self.unflagged or self.unseen:
            self._flag(result, env_ids.bits, turn)
        if self._tracks_done and self._mode is FREEZE:
            ended = (steps or result).terminations | (steps or result).truncations
            self._done[env_ids.index] |= ended.any(0) if steps else ended
        elif self._tracks_done:
            self._done[env_ids.index] = result.terminations | result.truncations

    def _add_progress(self, result: Result, active: np.ndarray | None) -> None:
        """`active` has the agents of all games that acted in the first of these steps."""
        ids, steps, progress = result.env_ids.ids.tolist(), result.steps, self.progress
        is_rollout = steps is not None and steps.records is not None
        if active is not None and progress.states and not is_rollout:
            progress.forget_absent(ids, active[result.env_ids.index])
            for infos in steps.infos[:-1] if steps else ():
                for rows, masks in arrays_named(infos, ACTIVE):
                    progress.forget_absent([ids[row] for row in rows], masks)
        if self._follows_progress or (progress.states and not is_rollout):
            own = steps or result
            columns = own.rewards, own.terminations, own.truncations
            for rewards, terminations, truncations in zip(*columns, strict=True) if steps else [columns]:
                progress.add_step(ids, summed(rewards).data, terminations.data, truncations.data)
        elif is_rollout:  # It is enough to know which envs are between two episodes.
            progress.begin(ids)
            progress.begin(result.env_ids.ids[result.terminations | result.truncations].tolist(), DONE)
        if steps and is_rollout:
            progress.after_rollout(ids, steps.records)

    def sampling_request(self, env_ids: Selection) -> Request:
        """Return the request that has these envs' runners sample on from where `progress` is."""
        column = self._spec.pack([*map(self.progress.sampling, env_ids.ids.tolist())])
        return Request("sampling", env_ids, columns={"sampling": column}, needs="run")

    def record_reset(self, request: Request, result: Result) -> None:
        fresh = result.env_ids
        if "mask" in request.columns or (self.latest and "seeds" in request.columns):
            columns = request.only(fresh).columns
            mask = self._spec.unpack(columns["mask"]) if "mask" in columns else [True] * fresh.count
            seeds = zip(fresh.ids.tolist(), self._spec.unpack(columns.get("seeds", [])), strict=False)
            given = {env: seed for env, seed in itertools.compress(seeds, mask) if seed is not None}
            self.given_seeds |= given
            self.progress.seed([*given], [*given.values()])
            fresh = self._selections.of(fresh.ids[mask])
        if self.latest:
            self.latest.record(request, result)
            if self._follows_progress or self.progress.states:
                self.progress.begin(fresh.ids.tolist())
        self.new &= ~fresh.bits
        self.started |= fresh.bits
        self._done[fresh.index] = False
        self._flag(result, fresh.bits)

    def record_load(self, request: Request, result: Result, states: list[str], sampling: list[Any]) -> None:
        """Note that envs were given snapshots, which left them in these states. Raises ProtocolError."""
        envs = result.env_ids.bits
        if self.latest:
            for env, state, own in zip(result.env_ids.ids.tolist(), states, sampling, strict=True):
                self.progress.take_up(env, own, {"done": DONE, "lost": LOST}.get(state, RUNNING))
            self.latest.record(request, result)
        self.start_over(envs)
        self.loaded |= envs
        self.started |= envs
        self.forget_loss(envs)  # They are all that the snapshots held.
        for env, state in zip(result.env_ids.ids.tolist(), states, strict=True):
            self.new &= ~((state != "new") << env)
            self.unflagged |= (state == "lost") << env
            self._done[env] = state == "done"
            if self.journal:
                self.journal.starts[env] = None  # Its past is now the snapshot's.

    def forget_loss(self, envs: EnvSet) -> None:
        self.unflagged &= ~envs
        self.unseen &= ~envs

    def flag_again(self, dropped: Turn) -> None:
        """Have the next results tell of the losses that are flagged in one that the caller will never get."""
        self.unseen |= sum(1 << env for env, turn in self._flagged_in.items() if turn == dropped)

    def _flag(self, result: Result, envs: EnvSet, turn: Turn | None = None) -> None:
        """Put `worker_failure` into the infos of those of `envs` that lost something.

        A worker flags only the step that ends a lost episode. All other losses are known to the client alone.
        An unseen flag is repeated, but not within one call, whose results reach the caller in order.
        """
        told = 0
        if turn:
            told = sum(1 << env for env, own in self._flagged_in.items() if own and own.call is turn.call)
        if lost := (self.unflagged | self.unseen & ~told) & envs:
            self._flagged_in |= dict.fromkeys(members(lost), turn)
            parts = result.steps.infos[0] if result.steps else result.infos
            infos = parts_to_list(parts, result.env_ids.count)
            ids = enumerate(result.env_ids.ids.tolist())
            if rows := [row for row, env in ids if lost >> env & 1 and "worker_failure" not in infos[row]]:
                parts.append((to_columns([{"worker_failure": True}] * len(rows)), rows))
            self.unflagged &= ~lost
            self.unseen |= lost

    def forget_episodes(self, envs: EnvSet) -> None:
        """Note that these envs' current episodes can no longer be replayed from their starts."""
        if self.journal and self.journal.episodes:
            self.journal.forget(envs)

    def start_over(self, envs: EnvSet) -> None:
        """Note that these envs need a reset."""
        self.new |= envs
        self._done[self._selections.of_bits(envs).index] = False
        self.forget_episodes(envs)

    def state_of(self, env: int) -> str:
        """Return an env's state, as `restore` names it."""
        return "new" if self.new >> env & 1 else "done" if self._done[env] else "running"

    def record_losses(self, missed: EnvSet) -> tuple[EnvSet, int]:
        """Note that these envs did not come back as they were.

        Returns:
            Those that were in an episode, and how many of those episodes had not been lost before.
        """
        running = sum(1 << env for env in members(missed) if not self._done[env])
        newly = (running & ~self.unflagged).bit_count()
        self.forget_episodes(missed)
        self.unflagged |= missed
        for env in members(missed):
            self.progress.begin([env], DONE if self._done[env] else LOST)
        return running, newly
