"""The Arcade Learning Environment.

`cloneState` leaves out the *held* action, which a sticky frame repeats, and nothing can read or set it.
So importing this module makes `ALEInterface` note its latest actions. The draws of its generator then tell
which of them was the last to take effect. The screen is not saved: it is stale until the next frame.
"""

from __future__ import annotations

import struct
from collections import deque
from functools import wraps
from pathlib import Path
from typing import Any

import ale_py
import numpy as np
from ale_py import ALEInterface, ALEState, roms

from zmqvec.envs.snapshots.engines import Change, Codec, Loading, Saving
from zmqvec.envs.snapshots.errors import Unfit

_NOOP = (0, 1.0)  # An action, and the strength of a paddle's move.
_WORDS = 624  # In the state of a Mersenne Twister.
_MAX_FRAMES = 300  # Each has two draws, and the state gives back the last 623.
_HEADER = struct.Struct("<7i")  # Six numbers, and the length of the emulator's state.
_SETTINGS = {
    "Float": ("repeat_action_probability",),
    "Int": ("frame_skip", "max_num_frames", "max_num_frames_per_episode"),
    "Bool": ("color_averaging", "truncate_on_loss_of_life", "sound_obs"),
}


class _Log:
    """The actions since the held one was last known."""

    def __init__(self, held: tuple[int, float] | None) -> None:
        self.held = held
        self.actions: deque[tuple[Any, float]] = deque(maxlen=_MAX_FRAMES)


# By `id`, since an interface takes neither attributes nor weak references. Loading a ROM replaces the entry.
_logs: dict[int, _Log] = {}
_act, _restore = ALEInterface.act, ALEInterface.restoreState


@wraps(_act)
def _noted_act(self: Any, action: Any, paddle_strength: float = 1.0) -> Any:
    reward = _act(self, action, paddle_strength)
    (_logs.get(id(self)) or _logs.setdefault(id(self), _Log(None))).actions.append((action, paddle_strength))
    return reward


def _releasing(method: Any) -> Any:
    """Wrap a method after which no action is held."""

    @wraps(method)
    def noted(self: Any, *args: Any, **kwargs: Any) -> Any:
        _logs[id(self)] = _Log(_NOOP)
        return method(self, *args, **kwargs)

    return noted


def _replacing_generator(method: Any) -> Any:
    """Wrap a method after which the generator no longer tells of earlier actions."""

    @wraps(method)
    def noted(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            _logs[id(self)] = _Log(_held(self, _state(self)))
        except Unfit:  # The caller wants no snapshot, so it must not fail for one.
            _logs[id(self)] = _Log(None)
        return method(self, *args, **kwargs)

    return noted


ALEInterface.act = _noted_act  # type: ignore[method-assign]
for _name in ("loadROM", "reset_game"):
    setattr(ALEInterface, _name, _releasing(getattr(ALEInterface, _name)))
for _name in ("restoreState", "restoreSystemState"):
    setattr(ALEInterface, _name, _replacing_generator(getattr(ALEInterface, _name)))


def _state(ale: Any) -> bytes:
    return _serialize(ale.cloneState(include_rng=True))


def _serialize(state: Any) -> bytes:
    """In ale-py 0.11, `serialize` fails to decode the bytes as text, and pickling gives them in a tuple."""
    pickled = state.__getstate__()
    return pickled[0] if isinstance(pickled, tuple) else pickled


def _generator_span(state: bytes) -> tuple[int, int]:
    """Return where the text of the sticky actions' generator lies. It ends the emulator's state."""
    end = _HEADER.size + _HEADER.unpack_from(state)[-1]
    start = state.rindex(b"\0", 0, end) + 1  # Its length is before it, and is under 65,536.
    if state[start - 4 : start] != struct.pack("<i", end - start):
        raise Unfit(f"is from ale-py {ale_py.__version__}, whose states zmqvec cannot read. Upgrade zmqvec")
    return start, end


def _generator(state: bytes) -> tuple[list[bytes], int]:
    """Return the generator's words, and the position of the next. libc++ gives them with that one last."""
    words = state[slice(*_generator_span(state))].split()
    return words, int(words.pop()) if len(words) > _WORDS else _WORDS


def _word(words: list[bytes], index: int) -> int:
    """Return a word of the generator's sequence, which goes on before and after those that it holds."""
    if 0 <= index < _WORDS:
        return int(words[index])
    if index >= _WORDS:
        mixed = _word(words, index - 624) & 0x80000000 | _word(words, index - 623) & 0x7FFFFFFF
        return _word(words, index - 227) ^ mixed >> 1 ^ (0x9908B0DF if mixed & 1 else 0)

    def unmixed(at: int) -> int:
        value = _word(words, at + 624) ^ _word(words, at + 397)
        return (value ^ 0x9908B0DF) << 1 | 1 if value >> 31 else value << 1

    return unmixed(index) & 0x80000000 | unmixed(index - 1) & 0x7FFFFFFF


def _takes_effect(words: list[bytes], index: int, stickiness: float) -> bool:
    """Say whether the frame with this draw took the action that it was given."""
    value = _word(words, index)
    value ^= value >> 11
    value ^= value << 7 & 0x9D2C5680
    value ^= value << 15 & 0xEFC60000
    return (value ^ value >> 18) / 2**32 >= stickiness


def _held(ale: Any, state: bytes) -> tuple[int, float] | None:
    """Return the held action, or None if it was given before the log began."""
    stickiness = ale.getFloat("repeat_action_probability")
    if (log := _logs.get(id(ale))) is None or stickiness <= 0:
        return _NOOP if stickiness <= 0 or ale.getEpisodeFrameNumber() == 0 else None
    if log.actions:
        words, position = _generator(state)
        skip = max(ale.getInt("frame_skip"), 1)
        for frame in range(min(len(log.actions) * skip, _MAX_FRAMES)):
            if _takes_effect(words, position - 2 * (frame + 1), stickiness):  # Each player has a draw.
                action, strength = log.actions[-1 - frame // skip]
                return int(getattr(action, "value", action)), float(strength)
    return log.held


def _settings(ale: Any) -> dict[str, Any]:
    return {name: getattr(ale, f"get{kind}")(name) for kind, names in _SETTINGS.items() for name in names}


def _layout(state: bytes) -> tuple[bytes, int]:
    """Return the ROM's checksum, and the size of the state without the texts of its generators."""
    start, end = _generator_span(state)
    first = state.index(b"System") + len("System") + 4  # The console has a generator too.
    (length,) = struct.unpack_from("<i", state, first)
    return state[_HEADER.size + 4 : _HEADER.size + 36], len(state) - (end - start) - length


def _load_game(saved: dict[str, Any]) -> Any:
    try:
        path = roms.get_rom_path(saved["game"])
    except Exception:  # Its versions differ in what they raise.
        path = None
    if path is None:
        raise Unfit(f"plays {saved['game']}, which ale-py lacks here. Load it in the env's constructor")
    ale = ALEInterface()
    for kind, names in _SETTINGS.items():
        for name in names:
            getattr(ale, f"set{kind}")(name, saved["settings"][name])
    ale.loadROM(path)
    return ale


class _Interface(Codec):
    name = "ale_py.ALEInterface"

    def save(self, value: Any, out: Saving) -> Any:
        saved = {"version": ale_py.__version__, "game": _game(value), "settings": _settings(value)}
        if not saved["game"]:
            return saved  # With no ROM, any other call would crash.
        state = _state(value)
        if (held := _held(value, state)) is None:
            raise Unfit("has sticky actions, and was stepped before zmqvec saw it. Reset the env first")
        return {**saved, "state": state, "held": held}

    def load(self, twin: Any, saved: Any, source: Loading) -> tuple[Any, Change | None]:
        if not saved["game"]:
            return twin or ALEInterface(), None
        alike = twin is not None and _game(twin) == saved["game"] and _settings(twin) == saved["settings"]
        ale = twin if alike else _load_game(saved)
        (rom, size), (own_rom, own_size) = _layout(saved["state"]), _layout(_state(ale))
        if rom != own_rom:
            raise Unfit(f"plays another ROM of {saved['game']} than this env. Install the one that was saved")
        if size != own_size:
            raise Unfit(
                f"is from ale-py {saved['version']}, whose states ale-py {ale_py.__version__} cannot read. "
                f"Install ale-py=={saved['version']}"
            )
        state, (action, strength) = ALEState(saved["state"]), saved["held"]
        held, frames = (int(action), float(strength)), 0
        if 0 < (stickiness := saved["settings"]["repeat_action_probability"]) < 1:
            words, position = _generator(saved["state"])
            draws = (_takes_effect(words, position + 2 * each, stickiness) for each in range(_MAX_FRAMES))
            frames = next((count for count, taken in enumerate(draws, 1) if taken), _MAX_FRAMES)

        def change() -> None:
            if frames:  # Play the held action until it takes effect, and then go back.
                _restore(ale, state)
                for _ in range(frames):
                    _act(ale, *held)
            _restore(ale, state)
            _logs[id(ale)] = _Log(held)

        return ale, change

    def reseed(self, value: Any, seed: int) -> None:
        if not _game(value):
            return
        state = _state(value)
        start, end = _generator_span(state)
        words = np.random.SeedSequence(seed).generate_state(_WORDS).tolist()
        if state.count(b" ", start, end) == _WORDS:
            words.append(_WORDS)
        text = " ".join(map(str, words)).encode()
        *numbers, length = _HEADER.unpack_from(state)
        header = _HEADER.pack(*numbers, length + len(text) - (end - start))
        middle = state[_HEADER.size : start - 4] + struct.pack("<i", len(text))
        value.restoreState(ALEState(header + middle + text + state[end:]))


def _game(ale: Any) -> str:
    return Path(ale.getString("rom_file")).stem


class _State(Codec):
    """A state that the env itself has cloned."""

    name = "ale_py.ALEState"

    def save(self, value: Any, out: Saving) -> Any:
        return _serialize(value)

    def load(self, twin: Any, saved: Any, source: Loading) -> tuple[Any, Change | None]:
        return ALEState(saved), None


CODECS: dict[type, Codec] = {ALEInterface: _Interface(), ALEState: _State()}
