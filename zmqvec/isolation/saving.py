"""One env's variables, for its snapshot and back.

A snapshot holds by name each variable that differs from the baseline. A restore first gives the env the
baseline again, and then those values. An object of a variable that has not changed is *held*: the restored
env gets the very object that the variable has there, as long as its value is the same as where it was saved.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from zmqvec.isolation.copying import Memo
from zmqvec.isolation.objects import MISSING, Kind, is_atom, kind_of
from zmqvec.isolation.variables import Contents, Scope, Variable, Variables, contents_of

_DELETED = ("zmqvec", "deleted")  # Stands for MISSING in a snapshot.


def named_variables(scopes: Iterable[Scope], env: int, wanted: Iterable[str] = ()) -> dict[str, Variable]:
    """Return the variables that an env can reach, by name. Those `wanted` need not be set in this process."""
    own = {scope.label: scope for scope in scopes if scope.env in (None, env)}
    for name in wanted:
        label = name if name in own else re.sub(r"[^:.']*$", "", name)
        if label in own:
            own[label].variable(name[len(label) :])
    for scope in own.values():
        for key in [*contents_of(scope.owner)] if scope.env is not None else ():
            if key[:2] != "__":
                scope.variable(key)
    return {each.name: each for scope in own.values() for each in scope.variables.values()}


def saved_variables(
    variables: Variables, named: dict[str, Variable], env: int
) -> tuple[dict[str, Any], dict[int, Any]]:
    """Return the values to save and the keys of held objects. The env's own state must be in place."""
    memo = variables.memos[env]
    changed = {id(each.holder) for each in variables.own if isinstance(each, Contents) and each.is_changed()}
    changed |= {id(scope.owner) for scope in variables.scopes if not scope.label and scope.changed()}
    values: dict[str, Any] = {}
    held: dict[int, Any] = {}
    for name, variable in named.items():
        value = variable.get()
        if variable.is_private:
            if is_atom(value) or not (callable(value) or kind_of(value) in (Kind.CODE, Kind.SHARED)):
                values[name] = value
        elif (
            variable.is_drawn
            or value is not memo.get(id(variable.start), variable.start)
            or not changed.isdisjoint(map(id, variable.objects))
            or _is_changed_copy(variable, memo)
        ):
            values[name] = value
        else:
            for index, each in enumerate(variable.objects):
                held.setdefault(id(memo.get(id(each), each)), (name, index, variable.fingerprint))
    return {name: _DELETED if value is MISSING else value for name, value in values.items()}, held


def _is_changed_copy(variable: Variable, memo: Memo) -> bool:
    return variable.copier is not None and not variable.copier.is_intact(memo)


def as_at_the_start(variables: Variables, env: int) -> Memo:
    """Return an env's copies of the copied variables, or new ones if it has changed any."""
    copied = [each for each in variables.own if isinstance(each, Variable) and each.copier]
    if not any(_is_changed_copy(each, variables.memos[env]) for each in copied):
        return variables.memos[env]
    memo = Memo()
    for each in copied:
        each.copier.copy_into(memo)  # type: ignore[union-attr]
    return memo


def held_object(variable: Variable | None, index: int, mark: int, memo: Memo) -> Any:
    if variable is None or index >= len(variable.objects) or variable.fingerprint != mark:
        return MISSING
    return memo.get(id(variable.objects[index]), variable.objects[index])


def reset_variables(variables: Variables, env: int, memo: Memo) -> None:
    """Give an env the baseline, with these copies. The baseline must be in place."""
    variables.memos[env] = memo
    for scope in variables.scopes:
        for each in scope.variables.values():
            if each.values is not None:
                each.values[env] = memo.get(id(each.start), each.start)
    for contents in variables.contents.values():
        if contents.shadows is not None:
            contents.shadows[env] = contents.shadow()


def place_variables(variables: Variables, scopes: list[Scope], env: int, values: dict[str, Any]) -> None:
    """Move to an env those `values` whose variables are known. The baseline must be in place."""
    named = named_variables(scopes, env, values)
    for name in named.keys() & values.keys():
        value = values.pop(name)
        value = MISSING if type(value) is tuple and is_atom(value) and value == _DELETED else value
        if named[name].is_private:
            named[name].put(value)
        else:
            variables.make_own(named[name])[env] = value
