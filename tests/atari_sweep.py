"""Restore snapshots of every Atari game, and compare the frames that follow.

`python -m tests.atari_sweep [GAME ...]` takes two minutes for all games. Run it for each new ale-py.
"""

import sys

import numpy as np
from ale_py import ALEInterface, AtariEnv, LoggerMode, roms

from tests.support.captures import build
from zmqvec.envs.snapshots.state import SnapshotError, capture, prepare

# Frames after a reset: its first ones, those around the codec's first mark, and some at random.
EARLY = (0, 1, 2, 3, 127, 128, 143)
COMPARED_FRAMES = 40


def outputs(env):
    ale = env.ale
    return ale.getScreen().tobytes(), ale.getRAM().tobytes(), ale.lives(), ale.game_over()


def step(env, action):
    """Play one frame, and go on after the game is over."""
    if env.ale.game_over():
        return env.reset()[1], outputs(env)
    return env.step(action)[1:], outputs(env)


def differences(game, frames=6000, every=211, **arguments):
    """Return the frames at which a snapshot, restored into an env that has played, gave another future."""
    source, target = (build(lambda: AtariEnv(game, obs_type="ram", frameskip=1, **arguments)) for _ in "ab")
    rng = np.random.default_rng(0)
    actions = rng.integers(source.action_space.n, size=frames).repeat(rng.integers(1, 9, frames))
    source.reset(seed=0)
    played, saved = [], {}
    for frame, action in enumerate(actions[: frames + COMPARED_FRAMES]):
        chosen = source.ale.getEpisodeFrameNumber() in EARLY or frame % every == 0 or source.ale.game_over()
        if chosen and frame < frames:
            saved[frame] = capture(source, {}, {}), outputs(source)
        played.append(step(source, action))
    found = []
    for frame in rng.permutation([*saved]).tolist():
        captured, shown = saved[frame]
        try:
            prepare(target, captured, {}).apply()
        except SnapshotError:
            found.append(frame)
            continue
        future = range(frame, frame + COMPARED_FRAMES)
        if outputs(target) != shown or any(step(target, actions[at]) != played[at] for at in future):
            found.append(frame)
    return sorted(found)


def main(games):
    ALEInterface.setLoggerMode(LoggerMode.Error)
    games = games or [
        game for game in roms.get_all_rom_ids() if ALEInterface.isSupportedROM(roms.get_rom_path(game))
    ]
    wrong = 0
    for game in games:
        if found := differences(game):
            wrong += 1
            print(f"{game} differs after a restore at frames {found}", flush=True)
    print(f"{len(games) - wrong} of {len(games)} games are exact")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
