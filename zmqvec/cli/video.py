"""Filming a vector env, for `zmqvec run --video`."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from zmqvec import ZmqVectorEnv

_MAX_TILES = 16
_DEFAULT_FPS = 30
_SCALE = "scale='2*ceil(min(1280,iw)/2)':-2"  # H.264 needs even sizes.


class Film:
    """Checks the path and the extra at once, so that a mistake shows before any env is built."""

    def __init__(self, path: Path) -> None:
        try:
            import imageio.v2
            import imageio_ffmpeg  # noqa: F401
        except ImportError as error:
            raise ImportError("--video needs an extra: pip install 'zmqvec[video]'") from error
        self._path = path = path.expanduser().absolute()
        if path.suffix.lower() != ".mp4":
            raise ValueError(f"--video must name an .mp4 file, got {path.name}")
        try:
            with path.open("ab") if path.exists() else tempfile.TemporaryFile(dir=path.parent):
                pass
        except OSError as error:
            raise ValueError(f"cannot write {path}: {error.strerror}. Choose a writable folder") from error
        self._open = imageio.v2.get_writer
        self._writer: Any = None

    def add(self, envs: ZmqVectorEnv) -> None:
        picture = envs.render_tiled(env_ids=list(range(min(envs.num_envs, _MAX_TILES))))
        if self._writer is None:
            fps = envs.metadata.get("render_fps")
            self._writer = self._open(
                self._path,
                fps=fps if isinstance(fps, int | float) and 1 <= fps <= 1000 else _DEFAULT_FPS,
                macro_block_size=1,
                ffmpeg_log_level="error",  # An older ffmpeg warns of unaligned frames.
                output_params=["-vf", _SCALE, "-preset", "veryfast"],
            )
        self._writer.append_data(picture)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
