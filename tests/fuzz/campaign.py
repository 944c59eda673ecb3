"""Fuzzing one target, in a process of its own, since libFuzzer ends the process that it runs in.

Arguments: the target, the folder for findings, the folder for the corpus, and libFuzzer's own options.
"""

import contextlib
import importlib
import logging
import random
import sys
import traceback
import warnings
from pathlib import Path

import atheris
import msgpack

_TEXT = {"unicode_errors": "surrogatepass"}
_NO_MSGPACK = (msgpack.UnpackException, TypeError, ValueError)
_NESTING_CODES = (4, 6, 7, 8, 9)
_LONGEST = 2048  # Bytes of an input, unless a seed needs more.


def change(value, rng, spares):
    """Return a msgpack value with one part of it replaced, dropped or added."""
    if type(value) is msgpack.ExtType and rng.random() < 0.8:
        if value.code in _NESTING_CODES:
            return msgpack.ExtType(value.code, change_packed(value.data, rng, spares))
        return msgpack.ExtType(value.code, atheris.Mutate(value.data, len(value.data) + 8))
    if type(value) is bytes and rng.random() < 0.9:
        if rng.random() < 0.9:
            with contextlib.suppress(*_NO_MSGPACK):
                return change_binary(value, rng, spares)
        # Most binary fields are refused unless they keep their length.
        changed = atheris.Mutate(value, len(value) + 8)
        return (changed + value[len(changed) :])[: len(value)] if rng.random() < 0.8 else changed
    if type(value) not in (list, dict) or not value or rng.random() < 0.1:
        return rng.choice(spares)
    key, roll = rng.choice(list(value) if type(value) is dict else range(len(value))), rng.random()
    if roll < 0.07:
        del value[key]
    elif roll < 0.14 and type(value) is list:
        value.append(value[key])
    elif roll < 0.14:
        value[rng.choice(spares)] = value[key]
    else:
        value[key] = change(value[key], rng, spares)
    return value


def change_packed(data, rng, spares):
    return msgpack.packb(change(msgpack.unpackb(data, strict_map_key=False, **_TEXT), rng, spares), **_TEXT)


def change_binary(data, rng, spares):
    """Change a request of `run`, or lists and maps that lie end to end, as tails do. Raises for all else."""
    size = int.from_bytes(data[:4], "little")
    if 0 < size <= len(data) - 4 and data[4] >> 4 == 8:
        header, body = data[4 : 4 + size], data[4 + size :]
        if rng.random() < 0.5:
            header = change_packed(header, rng, spares)
        else:
            body = change_values(body, rng, spares)
        return len(header).to_bytes(4, "little") + header + body
    if not data or data[0] >> 4 not in (8, 9):
        raise ValueError("it begins with no list or map")
    return change_values(data, rng, spares)


def change_values(data, rng, spares):
    """Change one of some msgpack values that lie end to end."""
    unpacker = msgpack.Unpacker(strict_map_key=False, **_TEXT)
    unpacker.feed(data)
    if not (values := [*unpacker]):
        raise ValueError("there is no value")
    at = rng.randrange(len(values))
    values[at] = change(values[at], rng, spares)
    return b"".join(msgpack.packb(value, **_TEXT) for value in values)


def main(name, findings, corpus, *options):
    with atheris.instrument_imports(include=["zmqvec"]):
        targets = importlib.import_module("tests.fuzz.targets")
    inputs = importlib.import_module("tests.fuzz.inputs")
    warnings.simplefilter("ignore")
    logging.disable()
    target, seeds, _ = targets.TARGETS[name]
    longest = _LONGEST
    for number, seed in enumerate(seeds()):
        Path(corpus, f"seed-{number}").write_bytes(seed)
        longest = max(longest, len(seed) + _LONGEST // 2)
    spares, rng, seen = inputs.spare_values(), random.Random(0), set()

    def mutate(data, max_size, seed):
        """Changing bytes seldom leaves valid msgpack, so half of the changes are to values."""
        rng.seed(seed)
        if name in targets.CHANGERS:
            changed = seed % 4 and targets.CHANGERS[name](data, rng)
            return (changed or atheris.Mutate(data, max_size))[:max_size]
        situation, frames = inputs.split(data)
        at = rng.choice([number for number, frame in enumerate(frames) if len(frame) <= _LONGEST] or [0])
        if seed % 2:
            with contextlib.suppress(*_NO_MSGPACK):
                frames[at] = change_values(frames[at], rng, spares)
                return inputs.join(situation, frames)[:max_size]
        if len(data) > _LONGEST and rng.random() < 0.9:  # Most of it is an image, where no byte matters.
            frames[at] = atheris.Mutate(frames[at], len(frames[at]) + 8)
            return inputs.join(situation, frames)[:max_size]
        return atheris.Mutate(data, min(max_size, max(len(data), _LONGEST)))

    def run(data):
        """Keep the first input that fails in each place, and go on."""
        try:
            target(data)
        except Exception as error:
            stack = traceback.extract_tb(error.__traceback__)
            last = next((each for each in reversed(stack) if "/zmqvec/" in each.filename), stack[-1])
            label = f"{name}-{Path(last.filename).stem}-{last.lineno}-{type(error).__name__}"
            if label not in seen:
                seen.add(label)
                Path(findings, f"{label}.input").write_bytes(data)
                Path(findings, f"{label}.txt").write_text(traceback.format_exc(), errors="backslashreplace")

    atheris.Setup([name, corpus, f"-max_len={longest}", *options], run, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
