"""What isolation assumes of other people's packages."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import sys
from importlib.util import find_spec
from pathlib import Path

_EXTENSIONS = tuple(importlib.machinery.EXTENSION_SUFFIXES)
_STANDARD = Path(contextlib.__file__).parent


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Their own variables are no env's state, and what they compute lives in the objects that they hand out.
# So their code is not walked, and their compiled parts raise no doubt.
_LIBRARIES = frozenset(sys.stdlib_module_names) | _words("""
    numpy scipy pandas polars pyarrow xarray sympy mpmath networkx sklearn skimage statsmodels numba llvmlite
    numexpr bottleneck shapely trimesh transforms3d quaternion einops opt_einsum ml_dtypes cvxpy casadi talib

    torch torchvision tensordict torchrl jax jaxlib flax chex optax tensorflow keras onnx onnxruntime tree
    optree transformers tokenizers tiktoken safetensors datasets stable_baselines3 array_api_compat

    PIL cv2 imageio imageio_ffmpeg moviepy av matplotlib mpl_toolkits seaborn plotly h5py zarr tables yaml
    ruamel toml tomli orjson ujson msgpack lxml regex markupsafe jinja2 lz4 zstandard cramjam xxhash dateutil
    pytz

    google grpc zmq redis requests urllib3 httpx aiohttp websockets charset_normalizer cryptography ray psutil
    filelock tqdm rich colorama termcolor loguru structlog wandb tensorboard tensorboardX mlflow IPython

    absl attr attrs pydantic pydantic_core omegaconf hydra typing_extensions packaging six wrapt joblib dill
    cloudpickle click typer tyro beartype typeguard pytest _pytest hypothesis pkg_resources setuptools zmqvec
    importlib_resources importlib_metadata sortedcontainers

    mujoco dm_control dm_env ale_py Box2D pymunk envpool pyspiel brax pygame pyglet glfw OpenGL
""")
# Their objects never change, or are meant to be shared: loggers, locks, files, sockets and processes.
SHARED_PACKAGES = _words("""
    typing typing_extensions _abc abc re _struct struct pathlib datetime zoneinfo fractions uuid operator json
    dataclasses inspect packaging __future__ string jinja2 matplotlib jaxlib jax numba

    logging loguru structlog rich tqdm wandb tensorboardX _csv threading _thread multiprocessing
    _multiprocessing concurrent asyncio subprocess socket ssl tempfile mmap filelock ray zmq requests httpx
    urllib3 redis grpc
""")
SHARED_CLASSES = _words("""
    builtins.slice builtins.code builtins.NotImplementedType builtins.getset_descriptor
    builtins.member_descriptor builtins.method_descriptor builtins.wrapper_descriptor types.GenericAlias
    types.UnionType _collections._tuplegetter collections._tuplegetter _ctypes.CField ctypes.CField
    decimal.Decimal random.SystemRandom
    weakref.ReferenceType weakref.ProxyType weakref.CallableProxyType weakref.finalize

    numpy.dtype numpy.finfo numpy.iinfo numpy.ufunc numpy._ArrayFunctionDispatcher numpy.vectorize torch.dtype
    torch.device torch.utils.tensorboard.writer.SummaryWriter pygame.font.Font pygame.mixer.Sound
    pygame.time.Clock pygame.mask.Mask PIL.ImageFont.FreeTypeFont PIL.ImageFont.ImageFont
    zmqvec.client.vector_env.ZmqVectorEnv
""")
# Their objects hold the user's data, and are taken apart as the user's own are.
PLAIN_PACKAGES = _words("builtins collections types argparse queue gymnasium gym zmqvec")
# No result of theirs comes from a global generator, unless the caller's code names that generator.
_NEVER_DRAWING = frozenset(sys.stdlib_module_names) - _words("statistics importlib pickle runpy pkgutil code")
_NEVER_DRAWING |= _words("numpy gymnasium zmqvec typing_extensions PIL imageio matplotlib glfw OpenGL")
_NEVER_DRAWING |= _words("mujoco ale_py Box2D pygame pymunk")
# Of Gymnasium, only the envs and the wrappers are walked. The old Gym is laid out alike.
_GYMS = ("gymnasium", "gym")
_GYM_TOOLS = ("envs.registration", "logger", "error", "spaces", "utils", "vector")


def package_of(module: str) -> str:
    return module.partition(".")[0]


def has_library_name(module: str) -> bool:
    """Tell whether a module may be a library's. Unlike `is_library`, this asks no finder."""
    return package_of(module) in _LIBRARIES


@functools.lru_cache(4096)
def is_library(module: str) -> bool:
    """Tell whether a module's code and variables are left alone."""
    package, _, rest = module.partition(".")
    if package.startswith("namedtuple_"):  # The code that `collections.namedtuple` generates.
        return True
    if package in _GYMS:
        return rest.startswith(_GYM_TOOLS)
    return package in _LIBRARIES and (package in ("zmqvec", "numpy") or not _is_users_own(package))


@functools.cache
def _is_users_own(package: str) -> bool:
    """A user's own `code.py` or `datasets/` is no library for having the name of one."""
    spec = getattr(sys.modules[package], "__spec__", None) if package in sys.modules else find_spec(package)
    if spec is None:
        return False
    path = Path([*(spec.submodule_search_locations or ()), spec.origin or ""][0])
    installed = {"site-packages", "dist-packages"}.intersection(path.parts) or path.parent == _STANDARD
    if installed or path.name not in (package, f"{package}.py") or any(path.parent.glob("*.dist-info")):
        return False
    return not _has_extensions(path)


def _has_extensions(folder: Path) -> bool:
    return any(file.name.endswith(_EXTENSIONS) for file in (*folder.glob("*"), *folder.glob("*/*")))


def is_trusted(module: str) -> bool:
    """Tell whether a module's own code is known to change no variable, though another's code may."""
    return package_of(module) == "gymnasium" or is_library(module)


def may_draw(module: str) -> bool:
    """Tell whether a library might draw from a global generator for its caller, as SciPy and pandas do."""
    return package_of(module) in _LIBRARIES and package_of(module) not in _NEVER_DRAWING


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
    if not ((spec := find_spec(package)) and spec.origin):
        return False
    folders = map(Path, spec.submodule_search_locations or ())
    return spec.origin.endswith(_EXTENSIONS) or any(map(_has_extensions, folders))
