"""What one piece of code reads, writes and imports, as far as its bytecode shows."""

from __future__ import annotations

import dis
import functools
from types import CodeType
from typing import NamedTuple

Path = tuple[str, ...]  # A name, and the attributes that follow it.

_MUTATORS = {"append", "appendleft", "extend", "extendleft", "insert", "add", "update", "setdefault", "clear"}
_MUTATORS |= {"pop", "popleft", "popitem", "remove", "discard", "sort", "reverse", "rotate", "fill"}
_GLOBALS, _ATTRIBUTES = ("LOAD_GLOBAL", "LOAD_NAME"), ("LOAD_ATTR", "LOAD_METHOD")
_CALLS = ("CALL", "PRECALL")
_SWAPS = ("SWAP", "ROT_TWO", "ROT_THREE")


class Uses(NamedTuple):
    """A path that starts at a local variable has a dot before its first name."""

    reads: list[Path]  # Of globals, in order and each as long as it gets.
    writes: set[Path]  # What is assigned. A change inside an object ends with "[]".
    loads: set[str]  # The globals and attributes whose values it uses.
    imports: list[tuple[int, str]]  # The level, as in `from .. import x`, and the name.


@functools.lru_cache(16384)
def uses_of(code: CodeType) -> Uses:
    """Follow the instructions in order, with a model of the stack that knows where each item came from."""
    reads: list[Path] = []
    uses = Uses(reads, set(), set(), [])
    stack: list[Path] = [()] * 4
    constants: list[object] = [0, 0]
    previous, in_path = "", False
    for op in dis.get_instructions(code):
        name, value = op.opname, op.argval
        if name == "EXTENDED_ARG":
            continue
        swapped = previous in _SWAPS  # An augmented assignment has reordered the stack by now.
        top: Path | None = None
        if name in _GLOBALS:
            reads.append(top := (value,))
        elif name in (*_ATTRIBUTES, "STORE_ATTR", "DELETE_ATTR"):
            owner = stack[-1 - (swapped and name == "STORE_ATTR")]
            if in_path:
                reads[-1] += (value,)
            if name.startswith("LOAD"):
                top = owner and (*owner, value)
            if owner and (top is None or value in _MUTATORS):
                uses.writes.add((*owner, value if top is None else "[]"))
        elif name in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"):
            if owner := stack[-2 - swapped - (name == "STORE_SLICE")]:
                uses.writes.add((*owner, "[]"))
        elif name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            reads.append((value,))
            uses.writes.add((value,))
        elif name == "STORE_DEREF" and value in code.co_freevars:
            uses.writes.add((f".{value}",))
        elif "LOAD_FAST" in name or name == "LOAD_DEREF":
            top = (f".{value[-1] if isinstance(value, tuple) else value}",)
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            constants = [constants[-1], value]
        elif name == "IMPORT_NAME":
            uses.imports.append((constants[0] if type(constants[0]) is int else 0, value))
        in_path = name in _GLOBALS or (in_path and name in _ATTRIBUTES)
        if name in _GLOBALS or name in _ATTRIBUTES:
            uses.loads.add(value)
        effect = dis.stack_effect(op.opcode, op.arg, jump=False)
        stack += [top or ()] * effect
        del stack[max(len(stack) + min(effect, 0), 4) :]
        if top is not None:
            stack[-1] = top
            if "METHOD" in name or (name == "LOAD_ATTR" and effect):
                stack[-2] = top
        elif name.startswith(_CALLS) and stack[-1] != ("type",):
            stack[-1] = ()  # A call's result is a new object, but `type(self)` is a class.
        previous = name
    return uses


def codes_in(code: CodeType) -> list[CodeType]:
    """Return `code` and that of all functions, classes and comprehensions inside it."""
    found = [code]
    for each in found:
        found += [inner for inner in each.co_consts if isinstance(inner, CodeType)]
    return found
