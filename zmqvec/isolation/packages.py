"""What isolation assumes of other people's packages."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import sys
from pathlib import Path

_EXTENSIONS = tuple(importlib.machinery.EXTENSION_SUFFIXES)

# Their own variables are no env's state, and what they compute lives in the objects that they hand out.
# So their code is not walked, and their compiled parts raise no doubt.
_LIBRARIES = frozenset(sys.stdlib_module_names).union(
    # Numbers and learning.
    [
        "numpy",
        "scipy",
        "pandas",
        "polars",
        "pyarrow",
        "xarray",
        "sympy",
        "mpmath",
        "networkx",
        "sklearn",
        "skimage",
        "statsmodels",
        "numba",
    ],
    [
        "llvmlite",
        "numexpr",
        "bottleneck",
        "shapely",
        "trimesh",
        "transforms3d",
        "quaternion",
        "einops",
        "opt_einsum",
        "ml_dtypes",
    ],
    [
        "torch",
        "torchvision",
        "tensordict",
        "torchrl",
        "jax",
        "jaxlib",
        "flax",
        "chex",
        "optax",
        "tensorflow",
        "keras",
        "onnx",
        "onnxruntime",
    ],
    [
        "transformers",
        "tokenizers",
        "tiktoken",
        "safetensors",
        "datasets",
        "stable_baselines3",
        "array_api_compat",
        "tree",
    ],
    ["optree", "cvxpy", "casadi", "talib"],
    # Files, pictures, text, networks and logs.
    [
        "PIL",
        "cv2",
        "imageio",
        "imageio_ffmpeg",
        "moviepy",
        "av",
        "matplotlib",
        "mpl_toolkits",
        "seaborn",
        "plotly",
        "h5py",
        "zarr",
        "tables",
    ],
    [
        "yaml",
        "ruamel",
        "toml",
        "tomli",
        "orjson",
        "ujson",
        "msgpack",
        "lxml",
        "regex",
        "markupsafe",
        "jinja2",
        "google",
        "grpc",
        "zmq",
        "redis",
    ],
    [
        "requests",
        "urllib3",
        "httpx",
        "aiohttp",
        "websockets",
        "charset_normalizer",
        "cryptography",
        "lz4",
        "zstandard",
        "cramjam",
    ],
    [
        "xxhash",
        "psutil",
        "filelock",
        "tqdm",
        "rich",
        "colorama",
        "termcolor",
        "loguru",
        "structlog",
        "wandb",
        "tensorboard",
        "mlflow",
    ],
    ["tensorboardX", "IPython", "dateutil", "pytz", "joblib", "cloudpickle", "dill", "ray"],
    # Plumbing.
    [
        "absl",
        "attr",
        "attrs",
        "pydantic",
        "pydantic_core",
        "omegaconf",
        "hydra",
        "typing_extensions",
        "packaging",
        "six",
        "wrapt",
    ],
    [
        "click",
        "typer",
        "tyro",
        "beartype",
        "typeguard",
        "pytest",
        "_pytest",
        "hypothesis",
        "pkg_resources",
        "setuptools",
        "zmqvec",
    ],
    ["importlib_resources", "importlib_metadata", "sortedcontainers"],
    # Simulators and renderers whose state is in their objects.
    [
        "mujoco",
        "dm_control",
        "dm_env",
        "ale_py",
        "Box2D",
        "pymunk",
        "envpool",
        "pyspiel",
        "brax",
        "pygame",
        "pyglet",
        "glfw",
        "OpenGL",
    ],
)
# Of Gymnasium, only the envs and the wrappers are walked. The old Gym is laid out alike.
_GYMS = ("gymnasium", "gym")
_GYM_TOOLS = ("envs.registration", "logger", "error", "spaces", "utils", "vector")


def package_of(module: str) -> str:
    return module.partition(".")[0]


@functools.lru_cache(4096)
def is_library(module: str) -> bool:
    """Tell whether a module's code and variables are left alone."""
    package, _, rest = module.partition(".")
    if package in _GYMS:
        return rest.startswith(_GYM_TOOLS)
    # A user's own `code.py` or `tree.py` is no library for having the name of one.
    return package in _LIBRARIES and (package == "zmqvec" or not _is_loose_file(package))


def _is_loose_file(package: str) -> bool:
    file = Path(str(getattr(sys.modules.get(package), "__file__", "")))
    installed = {"site-packages", "dist-packages"}.intersection(file.parts)
    return file.name == f"{package}.py" and not installed and file.parent != Path(contextlib.__file__).parent


def is_trusted(module: str) -> bool:
    """Tell whether a module's own code is known to change no variable, though another's code may."""
    return package_of(module) == "gymnasium" or is_library(module)


def is_engine(module: str) -> bool:
    """Tell whether a loaded module is compiled, or part of one that is, and is no library that we know."""
    if is_library(module):
        return False
    while module:
        if file := getattr(sys.modules.get(module), "__dict__", {}).get("__file__"):
            return str(file).endswith(_EXTENSIONS)
        module = module.rpartition(".")[0]
    return False


def would_be_engine(module: str) -> bool:
    """Tell the same of a module that is not loaded, without importing it."""
    package = package_of(module)
    if is_library(module) or not package.isidentifier() or package in sys.modules:
        return False
    spec = importlib.util.find_spec(package)
    files = [Path(spec.origin or "")] if spec else []
    for folder in (spec and spec.origin and spec.submodule_search_locations) or ():
        files += [*Path(folder).glob("*"), *Path(folder).glob("*/*")]
    return any(file.name.endswith(_EXTENSIONS) for file in files)
