"""What all of a vector env's batches have in common: spaces, features, and the codec for their messages."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from zmqvec.client.options import Options
from zmqvec.errors import RefusedError, printable
from zmqvec.protocol import spaces
from zmqvec.protocol.decode import Decoder
from zmqvec.protocol.encode import Encoder
from zmqvec.protocol.limits import LimitError, Limits, too_large
from zmqvec.protocol.messages import ID_BYTES, Draft, field, list_field
from zmqvec.table.leaves import FlatSpace


class Spec:
    """The spaces are those of the first batch to open; every later one, and every replacement, must agree.

    Args:
        features: Those that every worker has.
        limits: The lowest of the workers'.
        private: The one worker is `make_vec`'s own, so pickles may pass.
    """

    observations: FlatSpace
    actions: FlatSpace

    def __init__(self, options: Options, features: frozenset[str], limits: Limits, *, private: bool) -> None:
        self.options, self.features = options, features
        self.decoder = Decoder(options.limits, pickle=private)
        smaller = min(limits.max_message_bytes, options.limits.max_message_bytes)
        self._encoder = Encoder(
            replace(limits, max_message_bytes=smaller),
            frames="frames" in features,
            copy_frames=True,
            pickle=private,
        )
        self.metadata: dict[str, Any] = {}
        self.render_mode: str | None = None
        self.warnings: set[str] = set()  # From workers, and not yet shown.
        self._first: str | None = None  # Where the spaces came from.
        self._spaces: dict[int, list[Space]] = {}  # Each env's observation space, by its batch's first env.
        self._action_spaces: dict[int, Space] = {}

    def draft(self, fields: dict[str, Any]) -> Draft:
        """Encode a request. Raises TypeError or ValueError for what cannot be sent."""
        try:
            return Draft.of(self._encoder.encode(fields))
        except LimitError as error:
            raise ValueError(f"the request cannot be sent: {error}") from None

    def read(self, draft: Draft) -> dict[str, Any]:
        header, *raw = draft.seal(bytes(ID_BYTES), 0)
        return self.decoder.decode([header, *(frame.copy() for frame in raw)])

    def sends_bytes_of(self, actions: Any) -> bool:
        """Tell whether these actions are one array that needs no picking apart and no cast."""
        return type(actions) is np.ndarray and self.actions.flat and "raw_actions" in self.features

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
        layouts = FlatSpace(observed[0]), FlatSpace(acted)
        for layout in layouts:  # Batching a space takes memory in this proportion too.
            size = len(env_ids) * sum(leaf.row_bytes for leaf in layout.leaves)
            if size > (limit := self._encoder.limits.max_message_bytes):
                raise RefusedError(
                    f"this batch's observations or actions do not fit: {too_large(size, limit)}"
                )
        without = set(list_field(reply, "without", None, [str], []))
        for feature, option in self.options.features().items():
            if feature in without:
                raise RefusedError(f"this native vector env cannot serve {option}")
        self.features -= without
        if self._first is None:
            self._first = f"env {env_ids[0]} on {worker}"
            self.observations, self.actions = layouts
        self._compare("action", acted, self.actions.space, acted == self.actions.space)
        for space in observed:
            self._compare("observation", space, self.observations.space, self._fits(space))
        if env_ids[0] == 0:
            self.metadata = field(reply, "metadata", dict, {})
            self.render_mode = field(reply, "render_mode", str, None)
        self._spaces[env_ids[0]] = observed * (len(env_ids) // len(observed))
        self._action_spaces[env_ids[0]] = acted

    def _fits(self, space: Space) -> bool:
        if self.options.observation_mode == "same":
            return bool(space == self.observations.space)
        return FlatSpace(space).leaves == self.observations.leaves

    def _compare(self, kind: str, space: Space, first: Space, fits: bool) -> None:
        if not fits:
            hint = ""
            if kind == "observation" and FlatSpace(space).leaves == self.observations.leaves:
                hint = (  # In Gymnasium's words, which programs match.
                    "; so the sub-environments observation spaces are not equivalent. "
                    "If this is intentional, use `observation_mode='different'` instead."
                )
            raise RefusedError(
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
