"""The keys with which a shared worker seals snapshots: where they come from, and making a file for one."""

from __future__ import annotations

import codecs
import contextlib
import hmac
import os
import re
import secrets
import tempfile
from collections.abc import Sequence
from pathlib import Path

from zmqvec.errors import RefusedError
from zmqvec.transport import keys
from zmqvec.transport.shortage import explain

_LEAST_BYTES, _MOST_BYTES = 16, 1 << 16
_ADVICE = "`zmqvec keygen --snapshot-key FILE` makes one"


def find_keys(files: Sequence[str], folder: keys.Folder | None) -> tuple[bytes, ...]:
    """Return a worker's snapshot keys, the one that seals first. Raises RefusedError.

    They come from `files`; or else from the secret key in the key `folder`; or else from this user's own
    file, which is made if it is missing.
    """
    if files:
        return tuple(dict.fromkeys(read_key(Path(file)) for file in files))
    if folder:
        return (_derive(keys.server_keys(folder)[1]),)
    try:
        make_key_file(path := own_key_file())
    except (OSError, RuntimeError) as error:  # RuntimeError: this user has no home.
        raise RefusedError(
            f"snapshots need a key, and none can be kept in this user's home: {error}. "
            f"Pass --snapshot-key FILE or --keys DIR; {_ADVICE}"
        ) from error
    return (read_key(path),)


def own_key_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "zmqvec", "snapshot.key")


def make_key_file(path: Path) -> bool:
    """Write a new key that only this user can read, unless the file exists. Tell whether it is new.

    Of several processes that call this at once, one wins, and none sees a part of the file. Raises OSError.
    """
    if path.exists():
        return False
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "w") as file:
            print(secrets.token_hex(32), file=file, flush=True)
            os.fsync(descriptor)
        os.link(draft, path)  # Unlike a rename, it never replaces a key.
    except FileExistsError:
        return False
    finally:
        os.unlink(draft)
    return True


def read_key(path: Path) -> bytes:
    """Return the key in a file of random text or bytes, or the one that a `server.key_secret` stands for."""
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        if re.fullmatch(r"[0-9a-fA-F]{32,}|[\w+/]{32,}=+", str(path)):  # It must not reach a log.
            raise RefusedError(f"--snapshot-key takes a file, not the key itself. {_ADVICE}") from None
        raise RefusedError(f"cannot read the snapshot key {path}: {explain(error)}. {_ADVICE}") from error
    secret = _without_formatting(data)
    if certificate := re.search(rb'secret-key="(.{40})"', secret):
        secret = certificate[1]
    elif b'public-key="' in secret:
        raise RefusedError(f"{path} is a public key, with which anyone could seal snapshots. {_ADVICE}")
    if len(secret) < _LEAST_BYTES or len(data) > _MOST_BYTES:
        raise RefusedError(
            f"{path} is no snapshot key: one has at least {_LEAST_BYTES} random characters or bytes, and at "
            f"most {_MOST_BYTES:,}. {_ADVICE}"
        )
    return _derive(secret)


def _without_formatting(data: bytes) -> bytes:
    """Return text without its white space and byte order mark, which editors change; other data as it is."""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    with contextlib.suppress(UnicodeDecodeError):
        text = "".join(data.decode(encoding).split())
        if not re.search("[\0-\x1f]", text):
            return text.encode()
    return data


def _derive(secret: bytes) -> bytes:
    """Saved snapshots depend on this rule, so it never changes."""
    return hmac.digest(secret, b"zmqvec snapshot key 1", "sha256")
