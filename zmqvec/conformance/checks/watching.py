"""What a worker shows to those who watch it: the events and episodes of 7.12, and pictures (7.20)."""

from __future__ import annotations

import os
import time
from typing import Any

import numpy as np

from zmqvec.conformance.probe import ROLLOUT_STEPS, Probe, check, expect_rows
from zmqvec.conformance.verdicts import Skip, expect, is_int, is_list

_SIZE = 48
_PAUSE_SECONDS = 0.06  # Between two requests for pictures, for the worker to take new ones.


def _status(probe: Probe, *needed: str) -> dict[str, Any]:
    status = probe.ask("status").ok()["status"]
    expect(isinstance(status, dict), "`status` as a map", status, "7.12")
    if lacking := [name for name in needed if name not in status]:
        raise Skip(f"its status has no `{lacking[0]}`")
    return status


def _label() -> str:
    return f"zmqvec check {os.urandom(4).hex()}"


def _name_in_status(probe: Probe, label: str) -> str:
    """Return the name of the client that has just opened a batch as `label`. With keys it is the key's."""
    if not probe.target.keys:
        return label
    batches = _status(probe, "batches")["batches"]
    expect(is_list(batches, dict) and batches, "an open batch in `batches`", batches, "7.12")
    return min(batches, key=lambda batch: batch["age_seconds"])["client"]


def _pictures(probe: Probe, client: str, count: int) -> list[dict[str, Any]]:
    """Ask for pictures, and check their form."""
    pictures = probe.ask("pictures", client=client, count=count, size=_SIZE).ok()["pictures"]
    expect(is_list(pictures, dict) and len(pictures) <= count, f"up to {count} maps in `pictures`", pictures)
    for each in pictures:
        named = is_int(each.get("slot")) and is_int(each.get("index")) and type(each.get("env")) is str
        aged = type(each.get("age_seconds")) in (int, float) and each["age_seconds"] >= 0
        expect(named and aged, "`slot`, `index`, `env` and `age_seconds`", each)
        image, reason = each.get("image"), each.get("reason")
        is_rgb = isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,)
        fits = is_rgb and reason is None and max(np.shape(image)[:2]) <= _SIZE
        wanted = f"either `reason`, or `image` as uint8[height, width, 3] with no side over {_SIZE}"
        expect(fits or (image is None and type(reason) is str), wanted, each)
    return pictures


@check("7.12", "status")
def status_numbers_its_events_in_order(probe: Probe) -> None:
    before = _status(probe, "events")["events"]
    probe.open().close()
    events = _status(probe, "events")["events"]
    expect(is_list(events, dict) and 0 < len(events) <= 100, "1 to 100 maps in `events`", events)
    for each in events:
        texts = all(type(each.get(name)) is str for name in ("kind", "client", "env", "text"))
        numbers = is_int(each.get("number"), 1) and type(each.get("age_seconds")) in (int, float)
        expect(texts and numbers, "`number`, `age_seconds`, `kind`, `client`, `env` and `text`", each)
    order = [each["number"] for each in events]
    expect(order == [*range(order[0], order[-1] + 1)], "each `number` to be one more than the last", order)
    kinds = [each["kind"] for each in events if each["number"] > (before[-1]["number"] if before else 0)]
    expect({"open", "close"} <= {*kinds}, "an `open` and a `close` among the new events", kinds)


@check("7.12", "status")
def status_counts_episodes(probe: Probe) -> None:
    before = _status(probe, "episodes", "return_sum")["episodes"]
    probe.start(limit=1).finish_episodes()
    after = _status(probe, "episodes")["episodes"]
    expect(is_int(before) and is_int(after, before + probe.n), f"{probe.n} `episodes` more", [before, after])


@check("7.20", "pictures")
def pictures_are_of_the_first_envs_of_the_client(probe: Probe) -> None:
    label = _label()
    probe.start(client=label, first_env=5)
    if probe.target.keys:  # This key may have other batches, with lower numbers.
        pictures = _pictures(probe, _name_in_status(probe, label), 2)
        expect(pictures, "a picture or a reason for an open batch", pictures)
        return
    indexes = [each["index"] for each in _pictures(probe, label, 2)]
    expect(indexes == [5, 6][: probe.n], "the first two envs, with `index` from `first_env` 5", indexes)
    expect(not (others := _pictures(probe, _label(), 2)), "none for a client with no batch", others)


@check("7.20", "pictures")
def pictures_change_no_result(probe: Probe) -> None:
    reference, label = probe.reference(), _label()
    batch = probe.open(client=label)
    client = _name_in_status(probe, label)
    _pictures(probe, client, probe.n)
    expect_rows(batch.reset(), reference[0], "what it gives unwatched")
    for _ in range(ROLLOUT_STEPS):
        time.sleep(_PAUSE_SECONDS)
        _pictures(probe, client, probe.n)
        batch.follow(reference, "what it gives unwatched", steps=1)


@check("7.20", "pictures")
def pictures_refuses_bad_fields(probe: Probe) -> None:
    for name, value in [("client", None), ("client", 7), ("count", 0), ("count", "x"), ("size", -1)]:
        reply = probe.ask("pictures", **{"client": "x", name: value})
        reply.refused("bad_request", to=f"`{name}` {value!r}")
