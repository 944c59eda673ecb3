"""Writing and reading the nodes of classes, functions and methods.

Code is saved by its name. What the reader may have no way to find is also carried, as `carried.py` tells.
"""

from __future__ import annotations

import enum
import sys
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any

from zmqvec.envs.snapshots import carried, names, paths
from zmqvec.envs.snapshots.classes import is_homeless
from zmqvec.envs.snapshots.errors import ADVICE, Unfit
from zmqvec.envs.snapshots.paths import ATTRIBUTE, VARIABLE
from zmqvec.envs.snapshots.reader import Reader
from zmqvec.envs.snapshots.writer import Node, Writer
from zmqvec.isolation.objects import MISSING


def write_class(writer: Writer, value: type) -> Node:
    writer.find_twin()
    return ["class", writer.class_name(value)]


def write_enum(writer: Writer, value: enum.Enum) -> Node:
    writer.find_twin()
    named = type(value).__members__.get(value._name_) is value
    return ["enum", writer.class_name(type(value)), value._name_ if named else int(value._value_)]


def read_enum(reader: Reader, _: str, name: str, member: str | int) -> Any:
    cls = reader.class_named(name, type(reader.twin(reader.at)))
    if issubclass(cls, enum.Flag) and type(member) is int:
        return cls(member)
    if member not in getattr(cls, "__members__", ()):
        raise Unfit(f"is {name}.{member}, which does not exist here. Use the code that was saved")
    return cls.__members__[member]


def write_module(writer: Writer, value: ModuleType) -> Node:
    if value.__name__ == "pybullet":  # Its worlds belong to the module.
        raise Unfit(f"is pybullet, whose state cannot be captured. {ADVICE}")
    return ["named", value.__name__]


def write_function(writer: Writer, value: FunctionType) -> Node:
    name = names.name_of(value)
    if not name.startswith("__main__:") and names.loaded(name) is value:
        return ["named", name]
    writer.find_twin()
    module, scope = sys.modules.get(value.__module__), value.__globals__
    in_module = getattr(module, "__dict__", None) is scope
    if (name.startswith("__main__:") or not in_module) and id(value) not in writer.held:
        own = writer.built.code
        foreign = not in_module and id(scope) not in own.scopes  # Its globals came with it.
        if foreign or value.__code__ not in own.functions:
            writer.functions[writer.at] = foreign
    variables = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
    cells = {variable: writer.value(cell, VARIABLE, variable) for variable, cell in variables}
    defaults = [writer.hold(getattr(value, each), each) for each in ("__defaults__", "__kwdefaults__")]
    mark = names.fingerprint(value.__code__)
    return ["function", name, mark, cells, *defaults, writer.attributes(vars(value))]


def read_function(
    reader: Reader,
    _: str,
    name: str,
    mark: str,
    cells: dict[str, Any],
    defaults: Any,
    keywords: Any,
    saved: Any,
) -> Any:
    twin = reader.twin(reader.at)
    at = reader.at
    if reader.carried.get("preferred", {}).get(at):
        code, scope = (own := reader.carried_functions[at]).__code__, own.__globals__
        twin = MISSING
    else:
        copy = lambda: at in reader.carried.get("preferred", ()) and reader.carried_functions[at]  # noqa: E731
        code, scope = reader.finder.find_code(name, mark, tuple(cells), twin, copy)
    qualified = name.partition(":")[2]
    if not (cells or saved or keywords) and (defaults is None or defaults[0] == "tuple"):
        for same in (scope.get(qualified), twin):  # The env may compare it by identity.
            alike = type(same) is FunctionType and same.__code__ is code
            if alike and getattr(same, "__defaults__", None) == reader.value(defaults):
                return same
    function = FunctionType(code, scope, None, None, tuple(reader.values([*cells.values()])))
    function.__qualname__, function.__module__ = qualified, name.partition(":")[0]

    def fill() -> None:
        function.__defaults__, function.__kwdefaults__ = reader.value(defaults), reader.value(keywords)
        vars(function).update(reader.attributes(saved))

    reader.unfilled[reader.at] = fill
    return function


def write_cell(writer: Writer, value: CellType) -> Node:
    content = paths.follow(value, ATTRIBUTE, "cell_contents")
    return ["cell"] if content is MISSING else ["cell", writer.hold(content, "cell_contents")]


def read_cell(reader: Reader, _: str, *content: Any) -> Any:
    cell = CellType()
    if content:
        reader.unfilled[reader.at] = lambda: setattr(cell, "cell_contents", reader.value(content[0]))
    return cell


def write_method(writer: Writer, value: Any) -> Node:
    holder, name = value.__self__, getattr(value, "__name__", "")
    own = _class_attribute(holder, name)
    function = getattr(value, "__func__", None)
    if function is None or function is getattr(own, "__func__", own):
        return ["method", writer.hold(holder, "__self__"), name]
    return ["bound", writer.hold(holder, "__self__"), writer.hold(function, "__func__")]


def _class_attribute(holder: Any, name: str) -> Any:
    classes = (holder if isinstance(holder, type) else type(holder)).__mro__
    return next((vars(cls)[name] for cls in classes if name in vars(cls)), None)


def read_method(reader: Reader, _: str, saved: Any, name: str) -> Any:
    holder = reader.value(saved)
    cls = holder if isinstance(holder, type) else type(holder)
    found = next((vars(each)[name] for each in cls.__mro__ if name in vars(each)), None)
    if not (callable(found) or isinstance(found, classmethod)) or not hasattr(found, "__get__"):
        raise Unfit(f"is a method `{name}`, which {cls.__name__} lacks here. Use the code that was saved")
    return found.__get__(None if holder is cls else holder, cls)


def write_partial(writer: Writer, value: partial) -> Node:
    fields = [writer.hold(getattr(value, name), name) for name in ("func", "args", "keywords")]
    return ["partial", *fields]


def read_partial(reader: Reader, _: str, function: Any, args: Any, keywords: Any) -> Any:
    value: Any = partial(print)

    def fill() -> None:
        value.__setstate__((reader.value(function), reader.value(args), reader.value(keywords), None))

    reader.unfilled[reader.at] = fill
    return value


def write_carried(writer: Writer) -> dict[str, Any]:
    """Pickle the functions together, so that they go on sharing their globals, and then the classes."""

    def of_env(cls: type) -> str | None:
        name = names.name_of(cls)
        return name if is_homeless(cls) and name in writer.built.code.classes else None

    found: dict[str, Any] = {"python": carried.PYTHON, "preferred": writer.functions}
    try:
        if writer.functions:
            writer.at = next(iter(writer.functions))
            functions = {number: carried.bare(writer.objects[number]) for number in writer.functions}
            found["functions"] = carried.dumps(
                functions, lambda cls: writer.class_name(cls) if is_homeless(cls) else None
            )
        if writer.classes:
            writer.at = next(iter(writer.classes.values()))[1]
            found["names"] = [*writer.classes]
            found["classes"] = carried.dumps({name: each[0] for name, each in writer.classes.items()}, of_env)
    except Exception as error:
        # What this process's own script defines is there when that script is run again.
        scope = vars(sys.modules["__main__"])
        if all(writer.objects[each].__globals__ is scope for each in writer.functions) and all(
            names.loaded(name) is cls for name, (cls, _) in writer.classes.items()
        ):
            return {}
        raise Unfit(
            f"needs code that can be neither imported nor pickled ({error}). Define it in a module"
        ) from error
    return found
