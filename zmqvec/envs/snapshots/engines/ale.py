"""The Arcade Learning Environment.

`cloneState` leaves out the screen, some of the video chip's and the game's variables, and the *held* action,
which a sticky frame repeats. Nothing can set them but playing. So importing this module makes `ALEInterface`
note its calls, and clone a state now and then: a *mark*. A snapshot holds a recent mark and the calls since,
and a restore plays them again. The draws of the generator tell which action was held at the mark.
"""

from __future__ import annotations

import struct
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple

import ale_py
import numpy as np
from ale_py import ALEInterface, ALEState, roms

from zmqvec.envs.snapshots.engines import Change, Codec, Loading, Saving
from zmqvec.envs.snapshots.errors import SnapshotError, Unfit
from zmqvec.envs.snapshots.parts import content_hash

Held = tuple[int, float]  # An action, and the strength of a paddle's move.
Call = tuple[Any, ...]  # A method's name, and its arguments.

_NOOP = (0, 1.0)
_WORDS = 624  # In the state of a Mersenne Twister.
_MAX_FRAMES = 300  # Each has two draws, and the state gives back the last 623.
_MARK_CALLS = 128  # Between marks. A mark takes about as long as one frame.
_REDRAW_FRAMES = 16  # After this many, nothing on the screen is older than the mark.
_MOST_PRIMING_FRAMES = 10_000
_HEADER = struct.Struct("<7i")  # Six numbers, and the length of the emulator's state.
_SETTINGS = {
    "Float": ("repeat_action_probability",),
    "Int": ("frame_skip", "max_num_frames", "max_num_frames_per_episode"),
    "Bool": ("color_averaging", "truncate_on_loss_of_life", "sound_obs"),
}


class _Mark(NamedTuple):
    state: bytes
    held: Held | None  # None if it was given before the log began.
    frame: int
    calls: list[Call]  # Up to the next mark.


class _Log:
    """An interface's two latest marks, and the calls since."""

    def __init__(self, ale: Any, held: Held | None) -> None:
        self.marks: list[_Mark] = []
        self.calls: list[Call] = []
        self.held, self.held_at = held, 0  # The action that was held after that many of `calls`.
        self.mark(ale, _state(ale))

    def mark(self, ale: Any, state: bytes) -> None:
        self.held, self.held_at, self.calls = self.held_now(ale, state), 0, []
        self.marks = [*self.marks[-1:], _Mark(state, self.held, ale.getFrameNumber(), self.calls)]

    def held_now(self, ale: Any, state: bytes) -> Held | None:
        if (stickiness := ale.getFloat("repeat_action_probability")) <= 0:
            return _NOOP
        if acts := [call for call in self.calls[self.held_at :] if call[0] == "act"]:
            try:
                words, position = _generator(state)
            except Unfit:  # The env's own call must not fail for a snapshot that no one may want.
                return None
            skip = max(ale.getInt("frame_skip"), 1)
            for frame in range(min(len(acts) * skip, _MAX_FRAMES)):
                if _takes_effect(words, position - 2 * (frame + 1), stickiness):  # Each player has a draw.
                    _, action, strength = acts[-1 - frame // skip]
                    return _plain(action), float(strength)
        return self.held

    def lead_in(self, ale: Any) -> tuple[_Mark, list[Call]]:
        """Return the latest mark after which the whole screen was drawn, and the calls since."""
        last = self.marks[-1]
        redrawn = min(len(last.calls), ale.getFrameNumber() - last.frame) >= _REDRAW_FRAMES
        marks = [last] if redrawn else self.marks
        return marks[0], [call for mark in marks for call in mark.calls]


# By `id`, since an interface takes neither attributes nor weak references. Loading a ROM drops the entry.
_logs: dict[int, _Log] = {}
_act, _load_rom = ALEInterface.act, ALEInterface.loadROM
_reset, _restore = ALEInterface.reset_game, ALEInterface.restoreState


def _log_of(ale: Any) -> _Log:
    if id(ale) not in _logs:
        _logs[id(ale)] = _Log(ale, _NOOP if ale.getEpisodeFrameNumber() == 0 else None)
    return _logs[id(ale)]


@wraps(_act)
def _noted_act(self: Any, action: Any, paddle_strength: float = 1.0) -> Any:
    log = _logs.get(id(self)) or _log_of(self)
    reward = _act(self, action, paddle_strength)
    log.calls.append(("act", action, paddle_strength))
    # A game that is over draws nothing more, and a frame that is half drawn cannot be restored.
    due = not len(log.calls) % _MARK_CALLS and not self.game_over()
    if due and not _is_mid_frame(state := _state(self)):
        log.mark(self, state)
    return reward


@wraps(_load_rom)
def _noted_load_rom(self: Any, *args: Any, **kwargs: Any) -> None:
    _logs.pop(id(self), None)
    _load_rom(self, *args, **kwargs)


@wraps(_reset)
def _noted_reset(self: Any) -> None:
    """A reset clears all that a state leaves out, so earlier marks are of no more use."""
    log = _logs[id(self)] = _Log(self, _NOOP)
    _reset(self)
    log.calls.append(("reset_game",))


@wraps(_restore)
def _noted_restore(self: Any, state: Any) -> None:
    log = _log_of(self)
    held = log.held_now(self, _state(self))  # The new generator will not tell of earlier actions.
    _restore(self, state)
    log.calls.append(("restoreState", _serialize(state)))
    log.held, log.held_at = held, len(log.calls)


def _noting(name: str) -> Any:
    """Wrap a method that takes only integers."""
    method = getattr(ALEInterface, name)

    @wraps(method)
    def noted(self: Any, *args: Any, **kwargs: Any) -> None:
        log = _log_of(self)
        method(self, *args, **kwargs)
        log.calls.append((name, *args, *kwargs.values()))

    return noted


_NOTED = {
    "act": _noted_act,
    "loadROM": _noted_load_rom,
    "reset_game": _noted_reset,
    "restoreState": _noted_restore,
    "restoreSystemState": _noted_restore,
    **{name: _noting(name) for name in ("setRAM", "setMode", "setDifficulty")},
}
for _name, _method in _NOTED.items():
    setattr(ALEInterface, _name, _method)


def _plain(argument: Any) -> Any:
    """Return an `Action` or one of NumPy's numbers as Python's own."""
    return argument.item() if hasattr(argument, "item") else getattr(argument, "value", argument)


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


def _is_mid_frame(state: bytes) -> bool:
    """Say whether the emulator broke off a frame that took too long, as Qbert's first one does."""
    status = state.find(b"\5\0\0\0M6532") - 4  # The processor's last field. A frame's end sets its bit 0.
    return not state[status] & 1


def _outputs(ale: Any) -> str:
    return content_hash(ale.getScreen().tobytes() + ale.getRAM().tobytes())


def _set_state(ale: Any, state: bytes, held: Held) -> None:
    """Restore a state, after playing until the emulator holds that action and is as far into a frame."""
    _noted_reset(ale)
    log = _logs[id(ale)]
    for _ in range(_MOST_PRIMING_FRAMES):
        own = _state(ale)
        if log.held_now(ale, own) == held and (_is_mid_frame(state) or not _is_mid_frame(own)):
            break
        _noted_act(ale, *held)
    _restore(ale, ALEState(state))
    _logs[id(ale)] = _Log(ale, held)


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
        settings = _settings(value)
        saved = {"version": ale_py.__version__, "game": _game(value), "settings": settings}
        if not saved["game"]:
            return saved  # With no ROM, any other call would crash.
        if settings["sound_obs"]:
            raise Unfit(
                "has sound_obs=True, and ALE cannot save the state of its sound. "
                'Leave that out, or recover with on_failure="replay"'
            )
        mark, calls = _log_of(value).lead_in(value)
        _generator_span(mark.state)  # Refuses a version of ALE whose states could not be restored.
        if mark.held is None:
            raise Unfit("has sticky actions, and was stepped before zmqvec saw it. Reset the env first")
        has_frame = any(call[0] in ("act", "reset_game") for call in calls)
        return {
            **saved,
            "state": mark.state,
            "held": mark.held,
            "calls": [[*map(_plain, call)] for call in calls],
            "outputs": _outputs(value) if has_frame else None,
            "seed": value.getInt("random_seed"),  # For the next `loadROM`.
        }

    def load(self, twin: Any, saved: Any, source: Loading) -> tuple[Any, Change | None]:
        if not saved["game"]:
            return twin or ALEInterface(), None
        alike = twin is not None and _game(twin) == saved["game"] and _settings(twin) == saved["settings"]
        ale = twin if alike else _load_game(saved)
        (rom, size), (own_rom, own_size) = _layout(saved["state"]), _layout(_state(ale))
        if rom != own_rom:
            raise Unfit(f"plays another ROM of {saved['game']} than this env. Install the one that was saved")
        if size != own_size and saved["version"] != ale_py.__version__:  # Within one, sizes may vary.
            raise Unfit(
                f"is from ale-py {saved['version']}, whose states ale-py {ale_py.__version__} cannot read. "
                f"Install ale-py=={saved['version']}"
            )
        action, strength = saved["held"]
        calls = [
            (_NOTED[name], arguments) for name, *arguments in saved.get("calls", ())
        ]  # None in format 1.

        def change() -> None:
            _set_state(ale, saved["state"], (int(action), float(strength)))
            for method, arguments in calls:
                method(ale, *(ALEState(each) if type(each) is bytes else each for each in arguments))
            if "seed" in saved:
                ale.setInt("random_seed", saved["seed"])
            if saved.get("outputs") not in (None, _outputs(ale)):
                raise SnapshotError(
                    f"{saved['game']} came back with another screen or memory than ale-py {saved['version']} "
                    "saved. Reset the env, and use that version or another snapshot"
                )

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
