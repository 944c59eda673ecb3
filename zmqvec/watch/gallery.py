"""Pictures of a client's envs. Workers are asked only as a result of a browser's asking."""

from __future__ import annotations

import base64
import io
import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from zmqvec.errors import ZmqVecError
from zmqvec.transport.addresses import Address
from zmqvec.transport.exchange import Answer, exchange
from zmqvec.transport.keys import ClientKeys
from zmqvec.transport.survey import error_in, is_unknown_op, maps
from zmqvec.watch.polling import TIMEOUT_SECONDS
from zmqvec.watch.pool import Pool
from zmqvec.watch.reports import amount, text
from zmqvec.watch.rounds import Rounds

_COUNT, _SIZE = 8, 320  # Envs shown, and the pixels along a picture's longest side.
_LOSSLESS_SIZE = 128  # A picture this small is shown enlarged, where JPEG's smears would show.
_PAUSE_SECONDS = 0.15  # Between two requests to a worker, however many browsers look.
_REFUSAL_SECONDS = 10.0  # A worker that refused is left alone for this long.
_KEPT_SECONDS = 10.0  # For the pictures of a client that no one looks at any more.
_REASON_LENGTH = 400


@dataclass
class _Reply:
    """One worker's pictures, or with `refusal` why it gives none."""

    time: float
    pictures: list[dict[str, Any]] = field(default_factory=list)
    refusal: str = ""


@dataclass
class _Wall:
    """The latest pictures of one client."""

    asked_at: float = -math.inf
    replies: dict[Address, _Reply] = field(default_factory=dict)
    rounds: Rounds[_Reply | None] = field(default_factory=Rounds)  # None stands for silence.


class Gallery:
    def __init__(self, pool: Pool, keys: ClientKeys | None) -> None:
        self._pool, self._keys = pool, keys
        self._walls: dict[str, _Wall] = {}

    def look(self, client: str, now: float) -> dict[str, Any]:
        """Return the latest pictures at once, and start to fetch newer ones for the next look."""
        if client not in self._pool.clients:
            return {"pictures": [], "refusals": []}
        wall = self._walls.setdefault(client, _Wall())
        wall.replies |= {address: reply for address, reply in wall.rounds.answers() if reply}

        sizes: Counter[Address] = Counter()
        hung = set()
        for address, batch in self._pool.batches():
            if batch.report.client == client:
                sizes[address] += int(batch.report.num_envs)
                if batch.hung:
                    hung.add((address, batch.report.slot))
        wall.replies = {address: reply for address, reply in wall.replies.items() if address in sizes}
        refused = {address: reply for address, reply in wall.replies.items() if reply.refusal}
        shares = _shares({address: size for address, size in sizes.items() if address not in refused})
        due = [address for address, reply in refused.items() if now - reply.time > _REFUSAL_SECONDS]
        if now - wall.asked_at > _PAUSE_SECONDS:
            wall.asked_at = now
            counts = shares | dict.fromkeys(due[:_COUNT], 1)
            wall.rounds.start(counts, partial(self._fetch, client, counts))

        pictures = [
            picture
            | {
                "worker": self._pool.workers[address].label,
                "age_seconds": picture["age_seconds"] + now - reply.time,
                "hung": (address, picture["slot"]) in hung,
            }
            for address, reply in wall.replies.items()
            for picture in reply.pictures[: shares.get(address, 0)]
        ]
        refusals = Counter(reply.refusal for reply in refused.values())
        return {
            "pictures": sorted(pictures, key=lambda picture: (picture["index"], picture["worker"])),
            "refusals": [{"text": why, "workers": count} for why, count in refusals.most_common(3)],
        }

    def forget_unwatched(self, now: float) -> None:
        self._walls = {
            name: wall for name, wall in self._walls.items() if now - wall.asked_at < _KEPT_SECONDS
        }

    def _fetch(
        self,
        client: str,
        counts: dict[Address, int],
        workers: list[Address],
        heard: Callable[[Address, _Reply | None], None],
    ) -> None:
        unheard = set(workers)

        def take(answers: dict[Address, Answer]) -> bool:
            for address in unheard & answers.keys():
                unheard.remove(address)
                heard(address, _read(answers[address], counts[address]))
            return False

        request = {"op": "pictures", "client": client, "size": _SIZE}
        requests = {address: request | {"count": counts[address]} for address in workers}
        take(exchange(requests, self._keys, TIMEOUT_SECONDS, take))


def _shares(sizes: dict[Address, int]) -> dict[Address, int]:
    """Divide the pictures among the workers, as evenly as their numbers of envs allow."""
    turns = [address for turn in range(_COUNT) for address, size in sizes.items() if turn < size]
    return dict(Counter(turns[:_COUNT]))


def _read(answer: Answer, count: int) -> _Reply | None:
    if isinstance(answer, ZmqVecError):
        return None
    now = time.monotonic()
    if is_unknown_op(answer):
        return _Reply(now, refusal="this kind or version of worker has no pictures")
    if error := error_in(answer):
        return _Reply(now, refusal=text(error.get("message"), _REASON_LENGTH) or "no reason was given")
    pictures = [
        {
            "slot": amount(each.get("slot")),
            "index": amount(each.get("index")) or 0,
            "age_seconds": amount(each.get("age_seconds")) or 0,
            "reason": text(each.get("reason"), _REASON_LENGTH),
            **_encode(each.get("image")),
        }
        for each in maps(answer.get("pictures"), count)
    ]
    return _Reply(now, pictures)


def _encode(image: Any) -> dict[str, Any]:
    """Return the fields for a picture as a data: URL, or for why it cannot be shown."""
    if image is None:
        return {}
    is_rgb = isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,)
    if not is_rgb or not image.size or max(image.shape) > _SIZE:
        return {"reason": "the worker sent something other than a small RGB picture"}
    small = max(image.shape[:2]) <= _LOSSLESS_SIZE
    kind, encoded = "png" if small else "jpeg", io.BytesIO()
    Image.fromarray(image).save(encoded, kind, quality=88, subsampling=0)
    return {
        "url": f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}",
        "small": small,
    }
