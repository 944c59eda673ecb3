"""Runs the files in docker/ on the real engine, even where no image can be pulled.

What is slow to make is kept between runs: a Compose binary and a root file system under build/docker, and
the images in the engine. Set ZMQVEC_BASE_IMAGE to test on a real base image instead of the stand-in.
"""

import contextlib
import functools
import hashlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

from tests.support.tools import missing, need_program

ROOT = Path(__file__).parents[2]
CACHE = ROOT / "build" / "docker"
EXTRAS = ("atari", "metrics", "mujoco", "policy", "watch")
BUILD_SECONDS = 1200


def run(*command, timeout=120, check=True, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options)
    assert not (check and done.returncode), f"{command} failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}"
    return done


def docker(*arguments, **options):
    return run("docker", *arguments, **options).stdout.strip()


def inspect(name):
    return json.loads(docker("inspect", name))[0]


def succeeds(*command):
    return run(*command, check=False).returncode == 0


def wait_until(condition, what, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.2)


@functools.cache
def docker_settings():
    """Return the variables under which `docker compose` works, installing the plugin if it is missing."""
    need_program("docker")
    if not succeeds("docker", "info"):
        missing("a running Docker engine")
    if succeeds("docker", "compose", "version"):
        return {}
    program = CACHE / "compose" / "bin" / "docker-compose"
    if not program.exists():
        micromamba = shutil.which("micromamba") or missing("the Compose plugin, or micromamba to install it,")
        run(
            micromamba,
            "create",
            "-y",
            "-p",
            CACHE / "compose",
            "-c",
            "conda-forge",
            "docker-compose",
            timeout=600,
        )
    # A configuration of our own leaves the user's ~/.docker alone.
    plugin = CACHE / "config" / "cli-plugins" / "docker-compose"
    plugin.parent.mkdir(parents=True, exist_ok=True)
    plugin.unlink(missing_ok=True)
    plugin.symlink_to(program)
    return {"DOCKER_CONFIG": str(CACHE / "config")}


@functools.cache
def base_image():
    """Return the user's base image, or a stand-in: Debian with Python, and the wheels that a build needs."""
    docker_settings()
    if chosen := os.environ.get("ZMQVEC_BASE_IMAGE"):
        return chosen
    wanted = ["hatchling", "gymnasium[classic-control]", "pybullet", *_requirements()]
    image = f"zmqvec-test-base:{hashlib.sha256(repr(wanted).encode()).hexdigest()[:12]}"
    if succeeds("docker", "image", "inspect", image):
        return image
    system = _debian()
    with tempfile.TemporaryDirectory() as folder:
        wheels, archive = Path(folder, "wheels"), Path(folder, "base.tar")
        # Bookworm has Python 3.11 and glibc 2.36, whatever runs these tests.
        platforms = [f"manylinux_2_{minor}_{os.uname().machine}" for minor in range(17, 37)]
        platforms.append(f"manylinux2014_{os.uname().machine}")
        target = [
            "--python-version=3.11",
            "--only-binary=:all:",
            *(f"--platform={name}" for name in platforms),
        ]
        run(*_pip(), "download", "--dest", wheels, *target, *wanted, timeout=BUILD_SECONDS)
        shutil.copy(system, archive)
        run("tar", "--append", "--file", archive, "--directory", folder, "./wheels")
        settings = "ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels PATH=/usr/local/bin:/usr/sbin:/usr/bin"
        docker("import", "--change", settings, archive, image, timeout=BUILD_SECONDS)
    return image


def _requirements():
    for line in metadata.requires("zmqvec"):
        requirement, _, marker = line.partition(";")
        if not marker or any(f"extra == '{extra}'" in marker for extra in EXTRAS):
            yield requirement


def _pip():
    if succeeds(sys.executable, "-m", "pip", "--version"):
        return [sys.executable, "-m", "pip"]
    return [need_program("pip")]  # A virtual environment made by uv has none.


def _debian():
    archive = CACHE / "bookworm.tar"
    if not archive.exists():
        debootstrap = need_program("debootstrap")
        if os.geteuid() != 0:
            missing("ZMQVEC_BASE_IMAGE, or the root privilege that debootstrap needs,")
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            system, partial = Path(folder, "system"), archive.with_suffix(".partial")
            run(
                debootstrap,
                "--variant=minbase",
                "--include=python3-venv",
                "bookworm",
                system,
                timeout=BUILD_SECONDS,
            )
            unneeded = ["--exclude=*.deb", "--exclude=./dev/*", "--exclude=./var/lib/apt/lists/*"]
            run(
                "tar",
                "--create",
                "--one-file-system",
                "--file",
                partial,
                "--directory",
                system,
                *unneeded,
                ".",
            )
            partial.rename(archive)
    return archive


class Project:
    """docker/compose.yaml with `overrides`, driven as a user would from the repository's root."""

    def __init__(self, name, *overrides, **variables):
        self.command = ["docker", "compose"]
        for file in ("compose.yaml", *overrides):
            self.command += ["-f", ROOT / "docker" / file]
        self.variables = {key: value for key, value in os.environ.items() if not key.startswith("ZMQVEC_")}
        self.variables |= docker_settings()
        self.variables |= {"COMPOSE_PROJECT_NAME": name, "ZMQVEC_BASE_IMAGE": base_image(), **variables}

    def __call__(self, *arguments, timeout=BUILD_SECONDS, **options):
        return run(*self.command, *arguments, env=self.variables, cwd=ROOT, timeout=timeout, **options)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind is not None:
            print(self("--profile", "cpp", "logs", "--tail", 40, check=False).stdout)
        self("--profile", "cpp", "down", "--remove-orphans", "--volumes")

    def containers(self, service):
        return self("ps", "--all", "--quiet", service).stdout.split()

    def trainer_keys(self, folder):
        """Fetch the key folder for a trainer on the host, by the command that the manual gives."""
        self("cp", "keys:/keys/trainer/.", folder)
        return folder

    def published(self, service="sim"):
        """Return the workers' addresses on the host, by the command that the manual gives."""
        template = "{{range .Publishers}}127.0.0.1:{{.PublishedPort}},{{end}}"
        return self("ps", service, "--format", template).stdout


@contextlib.contextmanager
def project_name():
    """Yield a name that no other run has, and drop its images' tags afterwards. Their layers stay cached."""
    name = f"zmqvec-test-{secrets.token_hex(4)}"
    try:
        yield name
    finally:
        if tags := docker("images", "--format", "{{.Repository}}:{{.Tag}}", f"{name}*").split():
            docker("rmi", "--no-prune", *tags)
