"""Finding the variables that some code can reach, and what it uses of the process beyond them."""

from __future__ import annotations

import enum
import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Collection, Container
from contextvars import ContextVar
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import gymnasium as gym

from zmqvec.isolation.bytecode import Path, codes_in, uses_of
from zmqvec.isolation.caches import Cache
from zmqvec.isolation.findings import Findings, is_data, is_process_state, module_of, through_modules
from zmqvec.isolation.objects import MISSING, Graph, Kind, graph_of, is_atom, kind_of, own_dict
from zmqvec.isolation.packages import is_engine, is_library, is_trusted, package_of, would_be_engine
from zmqvec.isolation.variables import Scope, Variable, contents_of
from zmqvec.protocol.pickles import C_CACHE, is_by_name

Named = list[tuple[Scope, str]]  # Variables, each by its scope and key.

ALL = "*"  # Among the keys of a module, it says that code may look up any variable there.

_BY_NAME = frozenset({"getattr", "hasattr"})
_MOST_FUNCTIONS = 20_000
_WRAPPED = ("__func__", "__wrapped__", "fget", "fset", "fdel", "func", "dispatcher")


class Walk:
    """`meet` and `meet_frame` give it somewhere to start, and `run` does the work.

    Args:
        follow: Is told of each variable, and returns the graph of its value.
        compare: Gets the variables that are about to be followed, may still change them, and returns more.

    Attributes:
        found: All else that it has learnt of the code.
        imports: Where the code imports each module inside a function, by the module and the names used of it.
        seen: Has the `id` of each class and function that was walked.
    """

    def __init__(
        self,
        follow: Callable[[Scope, Variable], Graph] = lambda _, variable: graph_of(variable.start),
        compare: Callable[[Named], Named] = lambda _: [],
    ) -> None:
        self.scopes: list[Scope] = []
        self.found = Findings()
        self.imports: dict[tuple[str, frozenset[str]], str] = {}
        self._follow, self._compare = follow, compare
        self._scopes: dict[int, Scope] = {}  # By the `id` of the owner.
        self._labels: set[tuple[str, int | None]] = set()
        self.seen: dict[object, Any] = {}  # Holding each thing keeps its `id` from being reused.
        self._todo: list[Callable[[], None]] = []
        self._named: Named = []
        self._made_by_factories: set[tuple[str, str]] = set()
        self._functions = self._uses_run = 0

    @property
    def has_work(self) -> bool:
        """Tell whether there is something to walk, or a use that the caller of `run` has yet to act on."""
        return bool(self._todo or self._named or len(self.found.uses) > self._uses_run)

    def run(self) -> None:
        while self._todo or self._named:
            while self._todo:
                self._attempt(self._todo.pop())
            named, self._named = self._named, []
            for scope, key in named + self._compare(named):
                self._attempt(self.follow, scope, scope.variable(key))
            for scope in self.scopes if "__subclasses__" in self.found.names else ():
                if isinstance(scope.owner, type) and not (scope.trusted or issubclass(scope.owner, gym.Env)):
                    self._add(type.__subclasses__(scope.owner), "`__subclasses__`", None)
        self._uses_run = len(self.found.uses)
        for scope in self.scopes:
            if isinstance(scope.owner, type) and scope.env is None:
                self.found.note_shared_class(scope.owner)

    def _attempt(self, work: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        """Even a look can raise, as with a proxy whose object is gone. That is doubt, and no failure."""
        try:
            work(*arguments, **keywords)
        except MemoryError:
            raise
        except Exception as error:
            self.found.hide(f"holds something that cannot be examined ({type(error).__name__}: {error})")

    def follow(self, scope: Scope, variable: Variable) -> None:
        graph = self._follow(scope, variable)
        if scope.trusted and any(not is_trusted(module_of(each)) for each in graph.code):
            self.found.in_envs = True  # Someone has patched Gymnasium.
        self._add(graph.code, f"`{variable.name}`", scope.env)

    # Where to start.

    def meet(
        self,
        value: Any,
        where: str,
        *,
        env: int | None = None,
        known: Container[object] = (),
        is_factory: bool = False,
        passing: bool = False,
    ) -> None:
        """Start from the classes and functions of an object that belongs to one env, such as the env itself.

        Args:
            passing: It came in a request. Its functions have globals of their own, which need no scope.
        """
        self._attempt(self._meet, value, where, env, known, is_factory=is_factory, passing=passing)

    def _meet(
        self,
        value: Any,
        where: str,
        env: int | None,
        known: Container[object],
        *,
        is_factory: bool,
        passing: bool,
    ) -> None:
        roots, met = [value], set()
        for root in roots:
            graph = graph_of(root, closures=True, known=known)
            self._add(graph.code, where, env)
            functions = [each for each in graph.objects if type(each) is FunctionType]
            if not is_factory and not all(is_trusted(module_of(each)) for each in (*graph.code, *functions)):
                self.found.in_envs = True
            for function in functions:
                code, scope = function.__code__, function.__globals__
                if not passing or _address_of(scope) or id(scope) in self._scopes:
                    self._meet_code(code, scope)
                elif id(scope) not in met:
                    met.add(id(scope))
                    roots.append(
                        [
                            item
                            for key, item in scope.items()
                            if key[:2] != "__" and not isinstance(item, ModuleType)
                        ]
                    )
                    for module in (each for each in scope.values() if isinstance(each, ModuleType)):
                        self._import(module.__name__, _names_in(code), where)

    def meet_frame(self, frame: FrameType, env: int) -> bool:
        """Start from a call that is about to run while an env is being built. Tell whether that gave work."""
        code, scope = frame.f_code, frame.f_globals
        if is_library(module := str(scope.get("__name__"))):
            return False
        if not code.co_flags & 1:  # Only a class's body is not CO_OPTIMIZED.
            self._made_by_factories.add((module, code.co_name))
        elif code.co_argcount and code.co_name in ("__init__", "__new__"):
            first = frame.f_locals[code.co_varnames[0]]
            self._add([first if isinstance(first, type) else type(first)], "a constructor", env)
        elif getattr(scope.get(code.co_name), "__code__", None) is code:
            self._add([scope[code.co_name]], "a factory", None)
        self._meet_code(code, scope)
        return self.has_work

    def meet_imports(self) -> None:
        """Go on into the modules that the code imports inside its functions, as far as they are loaded."""
        for (name, names), where in [*self.imports.items()]:
            if isinstance(module := sys.modules.get(name), ModuleType):
                self._module(module, names, where, set())

    # Code.

    def _is_new(self, key: object, value: Any) -> bool:
        return key not in self.seen and self.seen.setdefault(key, value) is value

    def _add(self, values: list[Any], where: str, env: int | None) -> None:
        for value in values:
            # A logger or a path may be a new object in each request, and must not be remembered.
            matters = kind_of(value) is not Kind.SHARED or callable(value) or is_process_state(value)
            if matters and self._is_new(id(value), value):
                self._todo.append(functools.partial(self._visit, value, where, env))

    def _visit(self, value: Any, where: str, env: int | None) -> None:
        self._note(value, where)
        if isinstance(value, ModuleType):
            if not is_trusted(value.__name__):  # It is passed around, so any of its names may be used.
                self._module(value, None, where, set())
        elif isinstance(value, type):
            self._class(value, env)
        elif type(value) is FunctionType:
            self._function(value, env)
        elif isinstance(value, ContextVar):
            self._name(self._scope(value, f"contextvars:{value.name}.", None), "")
        else:
            if isinstance(value, Cache):
                self._name(self._scope(vars(value), _label_of(value.__wrapped__), None), "entries")
            elif isinstance(value, C_CACHE) and not is_trusted(module_of(value)):
                self.found.add_write("a cache", where)
            names = [
                name for name in _WRAPPED if hasattr(type(value), name) or name in (own_dict(value) or ())
            ]
            self._add(graph_of([getattr(value, name) for name in names]).code, where, env)

    def _class(self, cls: type, env: int | None) -> None:
        module = str(cls.__module__)
        self.found.has_hooks = self.found.has_hooks or "__snapshot__" in vars(cls)
        if is_library(module) or is_engine(module):
            return
        self._add([*cls.__bases__, type(cls)], f"`{cls.__qualname__}`", env)
        is_own = "<locals>" in cls.__qualname__ and (module, cls.__name__) in self._made_by_factories
        scope = self._scope(cls, _label_of(cls), env if is_own else None)
        # With `__module__`, `compare` also hears of a class that has nothing else.
        self._name(scope, "__module__", *(key for key in vars(cls) if is_followed(cls, key)))
        for name, member in cls.__members__.items() if issubclass(cls, enum.Enum) else ():
            if keys := [key for key in vars(member) if key[0] != "_"]:
                self._name(self._scope(vars(member), f"{scope.label}{name}.", None), *keys)

    def _function(self, function: FunctionType, env: int | None) -> None:
        label, cells = _label_of(function), function.__closure__ or ()
        if is_trusted(str(function.__globals__.get("__name__"))):  # It may be a decorator's wrapper.
            self._add(graph_of([vars(function), *cells]).code, f"`{label[:-1]}`", env)
        else:
            env = env if "<locals>" in function.__qualname__ else None
            keys = [key for key, value in contents_of(function).items() if value is not None]
            self._name(self._scope(function, label, env), *keys)
            for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
                if name not in ("__class__", "__classdict__"):  # Python's own ways back to a class.
                    self._name(self._scope(cell, f"{label}<{name}>", env, (function, name)), "")
            if env is None:
                self.found.note_shared_function(function, f"`{label[:-1]}`")
        self._meet_code(function.__code__, function.__globals__)

    def _meet_code(self, code: CodeType, scope: dict[str, Any]) -> None:
        if not is_library(str(scope.get("__name__"))) and (id(code), id(scope)) not in self.seen:
            for each in codes_in(code):
                if self._is_new((id(each), id(scope)), (each, scope)):
                    self._todo.append(functools.partial(self._code, each, scope))

    def _code(self, code: CodeType, scope: dict[str, Any]) -> None:
        module, uses = str(scope.get("__name__")), uses_of(code)
        where = f"`{module}:{getattr(code, 'co_qualname', code.co_name)}`"
        self._functions += 1
        if self._functions > _MOST_FUNCTIONS:
            self.found.add_doubt(f"reaches more than {_MOST_FUNCTIONS:,} functions, such as {where}")
            return
        for path in dict.fromkeys(uses.reads):
            self._read(scope, path, where)
        if is_trusted(module):
            return
        by_name = "modules" in uses.loads and ("__name__",) in uses.reads  # As in `sys.modules[__name__]`.
        if by_name or any(
            (name,) in uses.reads and name not in scope for name in ("globals", "eval", "exec")
        ):
            self._name(self._module_scope(scope), ALL, *data_keys(scope))
        self.found.note_code(code, scope, where)
        names = _names_in(code)
        for level, name in uses.imports:
            try:
                name = importlib.util.resolve_name("." * level + name, scope.get("__package__"))
            except ImportError:
                continue
            self._import(name, names, where)
            self._import(package_of(name), names, where)
        texts = [each for each in code.co_consts if type(each) is str]
        if names & {"import_module", "__import__"} or {"sys", "modules"} <= names:
            self.found.imports_by_name = True
            for name in (text for text in texts if all(map(str.isidentifier, text.split(".")))):
                self._import(name, names, where)
        for spec in filter(None, map(gym.registry.get, texts)):
            name, _, entry = str(spec.entry_point).partition(":")
            self._import(name, frozenset({entry}), where)

    # Names.

    def _import(self, name: str, names: frozenset[str], where: str) -> None:
        if (name, names) in self.imports:
            return
        self.imports[name, names] = where
        if isinstance(module := sys.modules.get(name), ModuleType):
            self._module(module, names, where, set())
        elif "render" not in where.lower() and would_be_engine(name):  # Few runs ever render.
            self.found.add_doubt(f"imports the compiled package {package_of(name)} in {where}")

    def _module(self, module: ModuleType, names: Collection[str] | None, where: str, seen: set[int]) -> None:
        """Take these of a module's variables, or all."""
        seen.add(id(module))
        self.found.note_module(module.__name__, where)
        # A submodule that has only just been imported is not yet an attribute of its package.
        inner = {key: sys.modules.get(f"{module.__name__}.{key}") for key in names or ()}
        for key, value in ({key: each for key, each in inner.items() if each} | vars(module)).items():
            if not (key[:2] != "__" if names is None else key in names):
                continue
            if not isinstance(value, ModuleType):
                self._take(vars(module), key, where)
            elif id(value) not in seen and (names is not None or value.__name__.startswith(module.__name__)):
                self._module(value, names, where, seen)
        # The caller of `make_vec` may have added a variable, which code can ask for without an error.
        if not is_trusted(module.__name__) and (names is None or _BY_NAME.intersection(names)):
            absent = [key for key, each in inner.items() if not (each or key in vars(module))]
            for key in [ALL] if names is None else sorted(absent):
                self._take(vars(module), key, where)

    def _read(self, scope: dict[str, Any], path: Path, where: str) -> None:
        owner, rest = through_modules(scope, path)
        self.found.note_module(str(owner.get("__name__")), where)
        is_whole = rest[0] == "__dict__" and len(rest) < len(path)  # As in `config.__dict__`.
        value = sys.modules.get(str(owner.get("__name__"))) if is_whole else owner.get(rest[0], MISSING)
        if isinstance(value, ModuleType):
            self._add([value], where, None)
        elif value is not MISSING or rest[0] not in vars(sys.modules["builtins"]):
            self._take(owner, rest[0], where)

    def _take(self, owner: dict[str, Any], key: str, where: str) -> None:
        module = str(owner.get("__name__"))
        if not (is_library(module) or is_engine(module)):
            self._name(self._module_scope(owner), key)
        elif key in owner:
            self._note(owner[key], where, module)

    def _note(self, value: Any, where: str, module: str | None = None) -> None:
        self.found.note_value(value, where, module)
        if value is os.environ:
            self._scope(os.environ, "os.environ:", None).trusted = False

    def _name(self, scope: Scope, *keys: str) -> None:
        self._named += [(scope, key) for key in keys if self._is_new((id(scope), key), scope)]

    def _module_scope(self, variables: dict[str, Any]) -> Scope:
        return self._scope(variables, f"{variables.get('__name__')}:", None)

    def _scope(self, owner: Any, label: str, env: int | None, cell_of: Any = None) -> Scope:
        if id(owner) not in self._scopes:
            while (label, env) in self._labels:
                label += "'"
            self._labels.add((label, env))
            address = _address_of(cell_of[0] if cell_of else owner)
            scope = Scope(label, owner, address and (*address, cell_of[1] if cell_of else ""))
            scope.env, scope.trusted = env, is_trusted(label.partition(":")[0])
            self._scopes[id(owner)] = scope
            self.scopes.append(scope)
        return self._scopes[id(owner)]


def is_followed(cls: type, key: str) -> bool:
    """Tell whether an attribute of a class is its author's, and not one that Python keeps for itself."""
    is_code = isinstance(vars(cls)[key], FunctionType | property | classmethod | staticmethod)
    return is_code or not (key[:2] == "__" or issubclass(cls, enum.Enum))


def data_keys(variables: dict[str, Any]) -> list[str]:
    """Return the names of a module's variables that hold no code."""
    return [key for key, value in variables.items() if key[:2] != "__" and (is_atom(value) or is_data(value))]


def _names_in(code: CodeType) -> frozenset[str]:
    """Return the globals and attributes that code names, also in the texts that it may give to `getattr`."""
    names = {name for each in codes_in(code) for name in each.co_names}
    if names & _BY_NAME:
        texts = (text for each in codes_in(code) for text in each.co_consts if type(text) is str)
        names.update(filter(str.isidentifier, texts))
    return frozenset(names)


def _label_of(owner: Any) -> str:
    return f"{owner.__module__}:{owner.__qualname__}."


def _address_of(owner: Any) -> tuple[str, str] | None:
    if isinstance(owner, dict):
        name = str(owner.get("__name__"))
        return (
            (name, "")
            if name != "__main__" and getattr(sys.modules.get(name), "__dict__", None) is owner
            else None
        )
    is_named = isinstance(owner, type | FunctionType) and is_by_name(owner)
    return (owner.__module__, owner.__qualname__) if is_named else None
