"""Which episodes `zmqvec run` counts."""

import numpy as np
import pytest

from zmqvec.cli.episodes import Episodes, EvenEpisodes


def counted(episodes, lengths, steps, lost_at=None):
    """Env `i` has episodes of `lengths[i]` steps, which each pay 1. Returns their number and mean."""
    lengths = np.array(lengths)
    for step in range(steps):
        age = (step + 1) % (lengths + 1)
        episodes.add((age > 0) * 1.0, age == lengths, np.full(len(lengths), step == lost_at))
    summary = episodes.summary()
    assert summary["mean_return"] == summary["mean_length"]
    return summary["episodes"], summary["mean_return"]


@pytest.mark.parametrize(
    ("wanted", "steps", "expected"),
    [
        (4, 100, (4, 5.0)),
        (3, 100, (3, 11 / 3)),
        (1, 100, (1, 1.0)),
        (None, 35, (6, 5.0)),
        (3, 8, (0, None)),  # The short second round is whole, but the first is not.
        (6, 25, (4, 5.0)),
    ],
)
def test_an_env_with_short_episodes_has_no_more_of_them_counted(wanted, steps, expected):
    assert counted(EvenEpisodes(2, wanted), [1, 9], steps) == expected


def test_a_lost_episode_is_left_out_and_played_again():
    assert counted(Episodes(1), [3], 7, lost_at=2) == (1, 3.0)
    assert counted(episodes := EvenEpisodes(1, 2), [3], 7, lost_at=2) == (1, 3.0)
    assert episodes.ended == 1
