"""Making a worker's settings: arguments win over ZMQVEC_* variables, and those over the file."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from zmqvec.envs.factories import Target, check_name
from zmqvec.worker.config_file import ConfigFile, read_config
from zmqvec.worker.options import PATH, Option, check_all, split_names
from zmqvec.worker.settings import ENV_OPTIONS, WORKER_OPTIONS, Served, Settings

Envs = Sequence[Target | Mapping[str, Target]]

_CONFIG = Option(PATH, "Read settings and envs from a worker.toml.", flag="--config", metavar="FILE")
OPTIONS = {**WORKER_OPTIONS, **ENV_OPTIONS, "config": _CONFIG}  # The keywords of `zmqvec.serve`.


def from_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Check options from a command line, so that an error names the flag."""
    options = {}
    for name, value in flags.items():
        if value is not None and value not in ([], ()):
            kind, flag = OPTIONS[name].kind, OPTIONS[name].flag
            options[name] = (kind.read if isinstance(value, str) else kind.check)(value, flag)
    return options


def make_settings(envs: Envs, options: Mapping[str, Any]) -> Settings:
    """Merge and check all sources, without importing env code. Raises TypeError or ValueError."""
    file, given = _sources(options)
    chosen = envs or split_names(os.environ.get("ZMQVEC_ENVS", ""))
    catalog: dict[str, Served] = {}
    for name, target in _named(chosen) if chosen else dict.fromkeys(file.envs).items():
        if name in catalog:
            raise ValueError(f"two envs are named {name!r}. Give each a name of its own, as in NAME=ENV")
        entry = file.envs.get(name, {})
        catalog[name] = _served(name, target or entry.get("target", name), [file.options, entry, given])
    if not catalog:
        raise ValueError(
            "name an env to serve, as in `zmqvec serve CartPole-v1`, or as [envs.NAME] in a config file"
        )
    settings = Settings(list(catalog.values()), **_of_worker(file, given))
    _check_together(settings)
    return settings


def worker_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of the whole worker that any source gives, for a command that serves no env."""
    return _of_worker(*_sources(options))


def _sources(options: Mapping[str, Any]) -> tuple[ConfigFile, dict[str, Any]]:
    """Return the file, and the options that win over it."""
    given = _from_variables(skip=[name for name, value in options.items() if value is not None])
    given |= check_all(options, OPTIONS)
    return read_config(Path(given.pop("config"))) if "config" in given else ConfigFile({}, {}), given


def _of_worker(file: ConfigFile, given: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in (file.options | given).items() if name in WORKER_OPTIONS}


def _from_variables(skip: Sequence[str]) -> dict[str, Any]:
    return {
        name: option.kind.read(text, option.variable)
        for name, option in OPTIONS.items()
        if option.kind.from_text and name not in skip and (text := os.getenv(option.variable, "").strip())
    }


def _named(envs: Sequence[Any]) -> Iterator[tuple[str, Target | None]]:
    """Yield each name with its target, or with None if it is only a name."""
    for env in envs:
        if isinstance(env, Mapping):
            yield from env.items()
        elif isinstance(env, str):
            name, equals, target = (part.strip() for part in env.partition("="))
            if not name or (equals and not target):
                raise ValueError(f"an env is written ENV or NAME=ENV, got {env!r}")
            yield name, target or None
        elif callable(env):
            yield getattr(getattr(env, "func", env), "__name__", type(env).__name__), env
        else:
            raise TypeError(f"an env is a name, a callable, or a dict that names those, got {env!r}")


def _served(name: str, target: Target, layers: list[dict[str, Any]]) -> Served:
    if not (isinstance(name, str) and name and name.isprintable()):
        raise ValueError(f"an env's name must be printable text, got {name!r}")
    if isinstance(target, str):
        check_name(target)
    elif not callable(target):
        raise TypeError(f"the env {name!r} must be a name or a callable, got {target!r}")
    options: dict[str, Any] = {}
    for layer in layers:
        for key in layer.keys() & ENV_OPTIONS:
            options[key] = options.get(key, {}) | layer[key] if isinstance(layer[key], dict) else layer[key]
    return Served(name, target, **options)


def _check_together(settings: Settings) -> None:
    if settings.lease_cap is not None and settings.lease_cap < settings.lease:
        raise ValueError(f"--lease-cap ({settings.lease_cap:g}) is less than --lease ({settings.lease:g})")
    max_envs, max_runners = settings.per_client
    for served in settings.envs:
        most = min(max_envs, max_runners * (served.envs_per_process or max_envs))
        if (served.num_envs or 0) > most:
            raise ValueError(
                f"--num-envs is {served.num_envs} for {served.name}, but the limits on envs and runners "
                f"(--max-envs, --max-runners and those per client) let a client have only {most}"
            )
