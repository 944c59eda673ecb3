"""What all of a vector env's batches have in common: spaces, features, and the codec for their messages."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gymnasium import Space
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from zmqvec.client.options import Options
from zmqvec.client.worker_info import DiffersError, Simulator, WorkerInfo
from zmqvec.envs.agent_masks import unlike
from zmqvec.envs.autoreset import MODES
from zmqvec.envs.opening import MAX_BATCH_ENVS
from zmqvec.errors import ProtocolError, RefusedError, printable
from zmqvec.protocol import objects, spaces
from zmqvec.protocol.arrays import CODES, checked_shape
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.encode import Encoder
from zmqvec.protocol.features import DISPENSABLE, HAS_DIRECT
from zmqvec.protocol.leaves import Column, FlatSpace
from zmqvec.protocol.limits import LimitError, Limits, too_large
from zmqvec.protocol.messages import Draft, field, list_field
from zmqvec.protocol.request import unpack_each
from zmqvec.protocol.result import Result, ResultReader

_AROUND_REQUEST = 1024  # Bytes of a message for its envelope and a request's header, beside its env ids.


class Spec:
    """The spaces are env 0's, once its batch is open. Every other batch, and every replacement, must agree.

    Args:
        features: Those that every worker has.
        limits: The lowest of the workers'.
        private: The one worker is `make_vec`'s own, so pickles may pass.
    """

    observations: FlatSpace
    actions: FlatSpace
    reader: ResultReader

    def __init__(self, options: Options, features: frozenset[str], limits: Limits, *, private: bool) -> None:
        self.options, self.features, self.mode = options, features, MODES[options.autoreset_mode]
        self.private = private
        self.env_kwargs: list[dict[str, Any]] = []  # What each env is opened with.
        self.max_batch_envs: int = MAX_BATCH_ENVS  # No move makes a larger batch.
        self.seeds_each = True  # No batch is a native env whose results depend on its size.
        self.decoder = Decoder(options.limits, pickle=private)
        smaller = min(limits.max_message_bytes, options.limits.max_message_bytes)
        self._encoder = Encoder(
            replace(limits, max_message_bytes=smaller),
            frames="frames" in features,
            copy_frames=True,
            pickle=private,
            by_name=options.inherit,
        )
        self._packer = Encoder(self._encoder.limits, pickle=private, by_name=options.inherit)
        self.most_message_bytes, self.most_request_bytes = (
            smaller,
            max(smaller - _AROUND_REQUEST, smaller // 2),
        )
        self.most_values, self.num_batches = limits.max_values, 1  # The number at the start.
        self._digests: dict[int, bytes] = {}  # Of the values in `env_kwargs`, by id. Most are shared.
        self.reward_shape: tuple[int, ...] = ()
        self._declared_rewards: tuple[int, ...] = ()
        self.rewards_settled = False
        self.metadata: dict[str, Any] = {}
        self.first_metadata: dict[str, Any] = {}  # Of the batch that opened first, which tells its agents.
        self.reward_space: Space | None = None
        self.render_mode: str | None = None
        self.warnings: set[str] = set()  # From workers, and not yet shown.
        self.env_spec: EnvSpec | None = None
        self._first: str | None = None  # Where the spaces came from.
        self._spaces: dict[int, list[Space]] = {}  # Each env's observation space, by its batch's first env.
        self._action_spaces: dict[int, Space] = {}

    def draft(self, fields: dict[str, Any]) -> Draft:
        """Encode a request. Raises TypeError or ValueError for what cannot be sent."""
        try:
            return Draft.of(self._encoder.encode(fields))
        except LimitError as error:
            raise ValueError(f"the request cannot be sent: {error}") from None

    def pack(self, values: list[Any], steps: int = 1) -> list[bytes]:
        """Encode each of some values for a Request. Raises as `draft` does."""
        try:
            return self._packer.pack_each(values, self.num_batches * steps)
        except LimitError as error:
            raise ValueError(f"the request cannot be sent: {error}") from None

    def pack_column(self, column: Column) -> Column:
        """Return a leaf's column as a Request has it, which shares nothing with the one given."""
        return column.copy() if type(column) is not list and column.dtype in CODES else self.pack([*column])

    def unpack(self, items: Sequence[bytes]) -> list[Any]:
        return unpack_each(self.decoder, items)

    def simulator(self, env: str, env_ids: range) -> Simulator:
        """Return what a batch of these envs runs. Raises as `draft` does."""
        each = () if self.private else self.env_kwargs[env_ids.start : env_ids.stop]
        digests = (sorted(self._digest(name) + self._digest(own[name]) for name in own) for own in each)
        return Simulator(env, frozenset(map(b"".join, digests)))

    def _digest(self, value: Any) -> bytes:
        if id(value) not in self._digests:
            frames = self._encoder.encode({"value": value})
            self._digests[id(value)] = hashlib.sha256(b"".join(frames)).digest()
        return self._digests[id(value)]

    def note_warnings(self, reply: dict[str, Any]) -> None:
        if "warnings" in reply:
            self.warnings.update(printable(text, 500) for text in field(reply, "warnings", list, [])[:100])

    def note_rewards(self, result: Result) -> None:
        """Learn the shape of a reward from some steps. The first that is not zero settles it for good.

        Zeros of the declared shape say nothing: a batch gives those until it has seen a real reward.
        """
        if not self.rewards_settled:
            data = (result.steps or result).rewards.tobytes()
            self.rewards_settled = data != bytes(len(data))  # Several times faster than `any`.
            if self.rewards_settled or result.rewards.shape[1:] != self._declared_rewards:
                self.reward_shape = result.rewards.shape[1:]

    def open_request(self, fields: dict[str, Any], worker: WorkerInfo) -> Draft:
        """Return an `open` with these fields, which also asks for what we use of this worker's features."""
        options = self.options
        direct = bool(options.direct) and HAS_DIRECT and "direct" in worker.features
        by_feature: dict[str, dict[str, Any]] = {
            "frames": {"frames": True, "max_message_bytes": options.limits.max_message_bytes},
            "lz4": {"compression": options.compression},
            "info_steps": {"info_steps": options.info_steps},
            "threads": {"threads": int(options.threads)},
            "native": {"native": bool(options.native)},
            "vector_rewards": {"vector_rewards": True},
            "handover": {"handover": bool(options.rebalance)},
            "notify": {"notify": True},
            "run": {"journal": options.replays, "direct": direct},
        }
        for feature in worker.features.intersection(by_feature):
            fields = fields | by_feature[feature]
        return self.draft({"op": "open", "autoreset": options.autoreset_mode, **fields})

    @property
    def required(self) -> frozenset[str]:
        """The features that a worker needs in order to take over a batch."""
        return self.features - (DISPENSABLE - self.options.features().keys())

    def require(self, feature: str, what: str) -> None:
        if feature not in self.features:
            raise RefusedError(
                f"{what} needs the feature `{feature}`, which a worker of this env does not have"
            )

    def agree(self, reply: dict[str, Any], worker: str, env_ids: range) -> None:
        """Take in the reply to an `open`. Raises RefusedError or ProtocolError."""
        limits = self.options.limits
        described = list_field(
            reply, "observation_spaces", len(env_ids), (), [reply.get("observation_space")]
        )
        observed = spaces.build_all(described, limits)
        acted = spaces.build(reply.get("action_space"), limits)
        flat_spaces = FlatSpace(observed[0]), FlatSpace(acted)
        limit = self._encoder.limits.max_message_bytes
        for flat in flat_spaces:  # Batching a space takes memory in this proportion too.
            size = len(env_ids) * sum(leaf.row_bytes for leaf in flat.leaves)
            if size > limit:
                raise RefusedError(
                    f"this batch's observations or actions do not fit: {too_large(size, limit)}"
                )
        without = set(list_field(reply, "without", None, [str], []))
        for feature, option in self.options.features().items():
            if feature in without:
                raise RefusedError(f"this native vector env cannot serve {option}")
        self.features -= without
        self.seeds_each &= field(reply, "seeds_each", bool, True)
        if self._first is None:
            self._first = f"env {env_ids[0]} on {worker}"
            self.observations, self.actions = flat_spaces
            self.reader = ResultReader(self.observations, self.decoder, digests=self.options.replays)
            self.first_metadata = field(reply, "metadata", dict, {})
            self.reward_shape = self._declared_rewards = checked_shape(field(reply, "reward_shape", list, []))
            if 8 * len(env_ids) * math.prod(self.reward_shape) > limit:
                raise ProtocolError(f"rewards of shape {self.reward_shape} do not fit into a message")
        self._compare("action", acted, self.actions.space, acted == self.actions.space)
        for space in observed:
            self._compare("observation", space, self.observations.space, self._fits(space))
        if problem := unlike(self._first, self.first_metadata, "this", field(reply, "metadata", dict, {})):
            raise RefusedError(problem)
        if env_ids[0] == 0:
            if 0 not in self._spaces:  # A Dict's keys have env 0's order, whichever batch opens first.
                self.observations, self.actions = flat_spaces
            self.metadata = field(reply, "metadata", dict, {})
            self.render_mode = field(reply, "render_mode", str, None)
            if reply.get("reward_space") is not None:
                self.reward_space = spaces.build(reply["reward_space"], limits)
            built = objects.build(reply.get("spec"))
            self.env_spec = built if isinstance(built, EnvSpec) else None
        self._spaces[env_ids[0]] = observed * (len(env_ids) // len(observed))
        self._action_spaces[env_ids[0]] = acted

    def _fits(self, space: Space) -> bool:
        same = self.options.observation_mode != "same" or space == self.observations.space
        return bool(same) and FlatSpace(space).has_leaves_of(self.observations)

    def _compare(self, kind: str, space: Space, first: Space, fits: bool) -> None:
        if not fits:
            hint = ""
            if kind == "observation" and FlatSpace(space).has_leaves_of(self.observations):
                hint = (  # In Gymnasium's words, which programs match.
                    "; so the sub-environments observation spaces are not equivalent. "
                    "If this is intentional, use `observation_mode='different'` instead."
                )
            raise DiffersError(
                f"the {kind} spaces differ: here it is {printable(str(space))}, "
                f"but {self._first} has {printable(str(first))}{hint}"
            )

    def vector_spaces(self) -> tuple[Space, Space, Space, Space]:
        """Return the single and the batched observation space, then the same for actions."""
        each = [space for first in sorted(self._spaces) for space in self._spaces[first]]
        mode, action = self.options.observation_mode, self._action_spaces[0]
        if isinstance(mode, tuple):
            batched, single = mode
            if not is_space_dtype_shape_equiv(single, each[0]):
                raise RefusedError(
                    f"observation_mode's single space {single} lacks the shape and dtype of {each[0]}"
                )
        else:
            single = each[0]
            batched = batch_space(single, len(each)) if mode == "same" else batch_differing_spaces(each)
        return single, batched, action, batch_space(action, len(each))
