"""Key folders (section 8 of the protocol): making them, and reading each side's part."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.auth.certs import create_certificates, load_certificate
from zmq.utils import z85

from zmqvec.errors import RefusedError
from zmqvec.transport.shortage import explain

Folder = str | os.PathLike[str]
WHOLE_FOLDER = "/"  # No key has this name.

_Z85_KEY = re.compile(b"[%s]{40}" % re.escape(z85.Z85CHARS))


class ClientKeys(NamedTuple):
    server: bytes
    public: bytes
    secret: bytes

    def apply(self, socket: zmq.Socket) -> None:
        socket.curve_serverkey, socket.curve_publickey, socket.curve_secretkey = self

    def __repr__(self) -> str:
        return "ClientKeys(...)"  # Tracebacks with local variables must not show the secret.


def client_keys(folder: Folder | None) -> ClientKeys | None:
    """Read a client's keys from `folder`, or else from $ZMQVEC_KEYS. Returns None if neither is set."""
    folder = folder or os.environ.get("ZMQVEC_KEYS")
    if not folder:
        return None
    root = Path(folder).expanduser()
    return ClientKeys(_read(root / "server.key")[0], *_read_pair(root / "client.key_secret"))


def server_keys(folder: Folder) -> tuple[bytes, bytes]:
    """Return a worker's public and secret key."""
    return _read_pair(Path(folder) / "server.key_secret")


def authorized_keys(folder: Folder) -> tuple[dict[bytes, str], dict[str, str]]:
    """Return the allowed public keys with their names, and by name why others, or WHOLE_FOLDER, failed."""
    root = Path(folder, "authorized")
    try:
        paths = sorted(path for path in root.iterdir() if path.name.endswith(".key"))
    except OSError as error:
        return {}, {WHOLE_FOLDER: f"cannot read the folder {root}: {explain(error)}"}
    names, problems = {}, {}
    for path in paths:
        try:
            names[_read(path)[0]] = path.stem
        except RefusedError as error:
            problems[path.stem] = str(error)
    return names, problems


def _read(path: Path) -> tuple[bytes, bytes | None]:
    try:
        public, secret = load_certificate(path)
    except (OSError, ValueError, IndexError) as error:
        reason = explain(error) if os.path.exists(path) else "there is no such file"
        raise RefusedError(f"cannot read the key {path}: {reason}. `zmqvec keygen DIR` makes keys") from error
    if not all(_Z85_KEY.fullmatch(key) for key in (public, secret) if key is not None):
        raise RefusedError(f"the key {path} is damaged: a key has 40 Z85 characters. Copy it again")
    return public, secret


def _read_pair(path: Path) -> tuple[bytes, bytes]:
    public, secret = _read(path)
    if secret is None:
        raise RefusedError(f"{path} holds no secret key. Copy it again from the folder that keygen made")
    return public, secret


def generate(folder: Folder) -> None:
    """Make a folder that serves both a worker and one client. Never replaces a key."""
    root = Path(folder)
    if any(root.glob("*.key*")) or (root / "authorized" / "client.key").exists():
        raise FileExistsError(
            f"{root} already holds keys. Add a client with --client NAME, or use a new folder"
        )
    _make_pair(root, "server")
    _make_pair(root, "client")
    _authorize(root, root / "client.key", "client")


def add_client(folder: Folder, name: str) -> Path:
    """Allow one more client, and return the new folder that it needs."""
    if not re.fullmatch(r"\w[\w.@-]*", name):
        raise ValueError(f"a client's name may hold letters, digits and . @ _ -, got {name!r}")
    root = Path(folder)
    _read(root / "server.key")
    home = root / "clients" / name
    if home.exists() or (root / "authorized" / f"{name}.key").exists():
        raise FileExistsError(f"{root} already has a client named {name!r}. Choose another name")
    home.parent.mkdir(mode=0o700, exist_ok=True)
    _make_pair(home, "client")
    shutil.copy(root / "server.key", home)
    _authorize(root, home / "client.key", name)
    return home


def _make_pair(folder: Path, name: str) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # pyzmq writes with the default mode, so the files are made where no one else can open them.
    with tempfile.TemporaryDirectory(dir=folder) as private:
        for path in map(Path, create_certificates(private, name)):
            path.chmod(0o600)
            path.rename(folder / path.name)


def _authorize(root: Path, public_file: Path, name: str) -> None:
    (root / "authorized").mkdir(mode=0o700, exist_ok=True)
    shutil.copy(public_file, root / "authorized" / f"{name}.key")
