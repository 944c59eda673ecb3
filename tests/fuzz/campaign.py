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


def change(value, rng, spares):
    """Return a msgpack value with one part of it replaced, dropped or added."""
    if type(value) is msgpack.ExtType and rng.random() < 0.8:
        if value.code in _NESTING_CODES:
            return msgpack.ExtType(value.code, change_packed(value.data, rng, spares))
        return msgpack.ExtType(value.code, atheris.Mutate(value.data, len(value.data) + 8))
    if type(value) is bytes and rng.random() < 0.9:
        with contextlib.suppress(*_NO_MSGPACK):  # A layout, or a batch's extras, is a map inside binary.
            if type(msgpack.unpackb(value, strict_map_key=False, **_TEXT)) is dict and rng.random() < 0.9:
                return change_packed(value, rng, spares)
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


def main(name, findings, corpus, *options):
    with atheris.instrument_imports(include=["zmqvec"]):
        targets = importlib.import_module("tests.fuzz.targets")
    warnings.simplefilter("ignore")
    logging.disable()
    target, seeds, _ = targets.TARGETS[name]
    for number, seed in enumerate(seeds()):
        Path(corpus, f"seed-{number}").write_bytes(seed)
    spares, rng, seen = targets.spare_values(), random.Random(0), set()

    def mutate(data, max_size, seed):
        """Changing bytes seldom leaves valid msgpack, so half of the changes are to values."""
        if seed % 2:
            rng.seed(seed)
            situation, frames = targets.split(data)
            try:
                header = change_packed(frames[0], rng, spares)
                return targets.join(situation, [header, *frames[1:]])[:max_size]
            except _NO_MSGPACK:
                pass
        return atheris.Mutate(data, max_size)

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

    atheris.Setup([name, corpus, *options], run, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
