"""What the walk has learnt of some code, beyond which variables it reaches."""

from __future__ import annotations

import ctypes
import os
import random
import sys
import threading
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from zmqvec.isolation import generators
from zmqvec.isolation.bytecode import Path, uses_of
from zmqvec.isolation.objects import MISSING, Kind, is_atom, kind_of
from zmqvec.isolation.packages import is_engine, is_library, is_trusted, may_draw, package_of

Place = tuple[int | None, str]  # The `id` of a module's dict or None for any class, and a variable's name.

_GENERATORS = (generators.PYTHON, generators.NUMPY, random, np.random, np.random.seed, np.random.sample)
_TORCH_DRAWS = ("rand", "normal", "multinomial", "bernoulli", "poisson", "dropout", "distributions", "seed")
_THREAD_STARTERS = ("ThreadPoolExecutor", "ThreadPool")
# Each of these uses something that a process has one of, and that cannot be exchanged.
_UNEXCHANGEABLE = {"numpy.set_bit_generator", "posix.putenv", "tensorflow.set_seed"}
_UNEXCHANGEABLE |= {"cv2.setRNGSeed", "cv2.randu", "cv2.randn", "cv2.randShuffle"}


class Findings:
    """Each text is the first that was found, and is the end of a sentence that starts with "it".

    Attributes:
        doubt: Why envs with this code cannot share a process.
        hidden: Where it keeps state that cannot be seen.
        draws: That it uses a global generator.
        torch_draws: One of those generators is PyTorch's.
        may_draw: It might, through a library or by a name that it computes.
        writes: That it changes a shared variable.
        uses: The packages that it refers to, and their functions as `package.name`.
        names: All the names of globals and attributes in it, but for code that renders.
        written: The variables that it assigns or changes, as `place_of` gives them.
        latches: Of those, the ones that the same function reads.
        in_envs: The envs themselves, and not only their factories, run code that is not trusted.
        has_hooks: One of its classes has `__snapshot__`.
        imports_by_name: It imports modules whose names it computes.
    """

    def __init__(self) -> None:
        self.doubt: str | None = None
        self.hidden: str | None = None
        self.draws: str | None = None
        self.writes: str | None = None
        self.uses: set[str] = set()
        self.names: set[str] = set()
        self.written: set[Place] = set()
        self.latches: set[Place] = set()
        self.may_draw = self.torch_draws = self.in_envs = self.has_hooks = self.imports_by_name = False
        self._mutated: dict[str, str] = {}  # Attributes of `self` that some code changes inside, and where.
        self._assigned: set[str] = set()

    def add_doubt(self, cause: str) -> None:
        self.doubt = self.doubt or cause

    def hide(self, cause: str) -> None:
        self.doubt, self.hidden = self.doubt or cause, self.hidden or cause

    def add_write(self, what: str, where: str) -> None:
        self.writes = self.writes or f"changes {what} in {where}"

    # What the process has one of.

    def note_module(self, module: str, where: str) -> None:
        self.uses.add(package_of(module))
        self.may_draw = self.may_draw or may_draw(module)
        if is_engine(module) or package_of(module) in ("cffi", "_cffi_backend"):
            self.hide(f"uses the compiled package {package_of(module)} in {where}")

    def note_value(self, value: Any, where: str, module: str | None = None) -> None:
        """Take something that code refers to. `module` is where it was found, if that is a library."""
        own, is_callable = module_of(value), callable(value)
        self.note_module(own, where)
        self.may_draw = self.may_draw or value is np or value is sys.modules
        name = f"{package_of(module or own)}.{getattr(value, '__name__', '')}" if is_callable else ""
        if is_callable and is_library(own):
            self.uses |= {name, f"{package_of(own)}.{name.partition('.')[2]}"}
        if any(
            each is value or (is_callable and each is getattr(value, "__self__", None))
            for each in _GENERATORS
        ):
            self.draws = self.draws or f"draws from `random` or `numpy.random` in {where}"
        elif package_of(module or own) == "torch" and any(word in f"{own}.{name}" for word in _TORCH_DRAWS):
            self.draws = self.draws or f"draws from PyTorch's global generator in {where}"
            self.torch_draws = True
        elif _is_ctypes_library(value) or name == "numpy.load_library":
            self.hide(f"loads a library through ctypes in {where}")
        elif name in _UNEXCHANGEABLE or value is os.putenv:
            self.hide(f"calls {name} in {where}")
        elif package_of(type(value).__module__) == "numba" and "random" in _names_in(value):
            self.hide(f"draws from Numba's own global generator in {where}")

    def beyond_turns(self, has_own: bool, threads_before: set[threading.Thread]) -> str | None:
        """Return what a constructor has set up that goes on between its env's turns.

        Args:
            has_own: Some variable is already each env's own.
            threads_before: Those that ran before any env was built.
        """
        if (pygame := sys.modules.get("pygame")) and pygame.display.get_surface() is not None:
            return "opens pygame's display, of which a process has one"
        if has_own or self.writes or self.draws:
            if "atexit.register" in self.uses and self.writes:
                return "changes variables, and registers a function to run at exit"
            if starter := next((name for name in _THREAD_STARTERS if name in self.names), None):
                return f"uses global generators or variables, and starts the threads of a {starter}"
            for thread in {*threading.enumerate()} - threads_before:
                code = getattr(thread, "_target", None) or type(thread)
                if not is_trusted(str(getattr(code, "__module__", "builtins"))):
                    return f"uses global generators or variables, and starts the thread {thread.name}"
        return None

    # Writes.

    def note_code(self, code: CodeType, scope: dict[str, Any], where: str) -> None:
        """Take a function's own code, whose globals are `scope`."""
        uses = uses_of(code)
        generators.source_files.add(code.co_filename)
        for path in uses.writes:
            self._note_write(scope, path, where)
            if place := _place_written(scope, path):
                self.written.add(place)
                self.latches |= {place} if place[1] in uses.loads else set()
        self.names.update(() if "render" in where.lower() else code.co_names)
        if ("globals",) in uses.reads:
            self.add_doubt(f"calls globals() in {where}")
        self.may_draw = self.may_draw or not {"eval", "exec", "__import__"}.isdisjoint(uses.loads)
        keywords = (name for each in code.co_consts if type(each) is tuple for name in each)
        if "rvs" in code.co_names and "random_state" not in keywords:
            self.draws = self.draws or f"draws from SciPy's distributions in {where}"

    def _note_write(self, scope: dict[str, Any], path: Path, where: str) -> None:
        if path[0] in ("type", ".cls") or "__class__" in path:
            self.add_write("a class variable", where)
        elif path[0] == ".self" and len(path) == 2:
            self._assigned.add(path[1])
        elif path[0] == ".self":
            self._mutated.setdefault(path[1], where)
        elif path[0][0] != ".":
            owner, rest = through_modules(scope, path)
            value = owner.get(rest[0], MISSING)
            is_ours = not (is_library(str(owner.get("__name__"))) or isinstance(value, ModuleType))
            can_change = len(rest) == 1 or is_data(value) or isinstance(value, type | FunctionType)
            if value is os.environ or (is_ours and can_change):
                self.add_write(f"`{'.'.join(path).removesuffix('.[]')}`", where)

    def note_shared_function(self, function: FunctionType, where: str) -> None:
        """Take a function that all envs reach, and so share its closure and its defaults."""
        code, defaults = function.__code__, function.__defaults__ or ()
        names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
        mutable = [name for name, value in zip(names, defaults, strict=False) if is_data(value)]
        for path in uses_of(code).writes:
            if path[0][1:] in (*code.co_freevars, *mutable):
                self.add_write(f"`{path[0][1:]}`", where)

    def note_shared_class(self, cls: type) -> None:
        """Take a class once its code is known. `self.log.append` changes it, if `self.log` is never set."""
        for key in self._mutated.keys() & vars(cls).keys() - self._assigned:
            if is_data(vars(cls)[key]):
                self.add_write(f"`{cls.__qualname__}.{key}`", self._mutated[key])


def through_modules(scope: dict[str, Any], path: Path) -> tuple[dict[str, Any], Path]:
    """Follow a path through modules, and return the last one's dict and what is left of the path."""
    while len(path) > 1 and isinstance(module := scope.get(path[0]), ModuleType):
        scope, path = vars(module), path[1:]
    return scope, path


def place_of(owner: Any, name: str) -> Place:
    return id(owner) if isinstance(owner, dict) else None, name


def _place_written(scope: dict[str, Any], path: Path) -> Place | None:
    """Return the variable that a write changes, unless it only sets an attribute of some object."""
    owner, rest = through_modules(scope, path)
    names = [name for name in rest if name != "[]"]
    if len(names) == 1 and names[0][0] != ".":
        return place_of(owner, names[0])
    is_class = rest[0] in ("type", ".cls") or isinstance(owner.get(rest[0]), type | FunctionType)
    if is_class or "__class__" in rest or (rest[0] == ".self" and rest[-1] == "[]"):
        return None, names[-1]
    return None


def is_process_state(value: Any) -> bool:
    return value is os.environ or _is_ctypes_library(value) or any(value is each for each in _GENERATORS)


def _names_in(compiled: Any) -> tuple[str, ...]:
    return compiled.py_func.__code__.co_names if hasattr(compiled, "py_func") else ()


def _is_ctypes_library(value: Any) -> bool:
    is_loader = isinstance(value, type) and issubclass(value, ctypes.CDLL)
    return is_loader or isinstance(value, (ctypes.CDLL, ctypes.LibraryLoader, vars(ctypes)["_CFuncPtr"]))


def is_data(value: Any) -> bool:
    """Tell whether a value is an object that could be changed, and is no code."""
    is_fixed = is_atom(value) or type(value) is FunctionType
    return not is_fixed and kind_of(value) not in (Kind.CODE, Kind.SHARED)


def module_of(value: Any) -> str:
    """Return the name of the module that defines some code, or else the class of an object."""
    if isinstance(value, ModuleType):
        return value.__name__
    if type(value) is FunctionType:
        return str(value.__globals__.get("__name__"))
    is_code = isinstance(value, type) or (kind_of(value) is Kind.CODE and callable(value))
    return str((is_code and getattr(value, "__module__", None)) or type(value).__module__)
