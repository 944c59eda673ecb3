"""Every link, way of stepping, autoreset mode and `on_failure` together, against SyncVectorEnv."""

import random

import pytest

from tests.support.link_envs import Medley
from tests.support.links import LINKS, kill_runner, recovery_by
from tests.support.mirror import WAYS, Mirror

MODES = ["next_step", "same_step", "disabled", "freeze"]
ON_FAILURE = ["raise", "restart", "replay", "restore"]
MEET_A_FAILURE = {
    "next_step": ["step", "send_recv"],
    "same_step": ["step", "step_many"],
    "disabled": ["subsets", "send_recv"],
    "freeze": ["step_async", "subsets"],
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("link", "on_failure"),
    [(link, each) for link in LINKS for each in ON_FAILURE if recovery_by(link, each) == each],
)
def test_every_way_of_stepping_equals_the_reference(open_by, tmp_path, link, mode, on_failure):
    """All ways share one vector env, in a random order. The modes share out which of them meet a failure."""
    seed, fuse = f"{link} {mode} {on_failure}", tmp_path / "fuse"
    rng, num_envs, batches = random.Random(seed), *((7, 4) if link == "mixed" else (5, 3))
    # A Text leaf gives every step a tail, so half of the cases go without one.
    text = (MODES.index(mode) + ON_FAILURE.index(on_failure)) % 2 == 0
    kwargs = [{"tag": env, "text": text, "seeded": on_failure != "restart"} for env in range(num_envs)]
    fused = [own | {"fuse": str(fuse)} for own in kwargs]
    options = {"autoreset_mode": mode, "on_failure": on_failure, "max_restarts": 99}
    envs = open_by(link, Medley, num_envs, batches, env_kwargs=fused, **options)
    mirror = Mirror(envs, Medley, kwargs, mode, rng.randrange(1000))
    mirror.spoils_images = on_failure != "restart"  # A lost episode's last step would show that.
    ways = [way for way in WAYS if (way, mode) != ("step_many", "disabled")]

    def fail():
        if link != "inline":
            return kill_runner(envs, rng.randrange(batches))
        mirror.reset_finished()  # A frozen env would not look at the fuse.
        fuse.touch()
        return mirror.everyone

    for way in rng.sample(ways, len(ways)):
        getattr(mirror, rng.choice(ways))()
        assert envs.get_attr("tag") == (*mirror.everyone,)
        mirror.reset(rng.sample(mirror.everyone, 2))
        if on_failure != "raise" and way in MEET_A_FAILURE[mode]:
            lost = fail()
            mirror.lose(lost if on_failure == "restart" else [])
        getattr(mirror, way)()
    assert mirror.episodes > 3
    assert sum(row["restarts"] for row in envs.stats()) == (0 if on_failure == "raise" else 2)
    assert any(row["truncated"] for row in envs.stats()) == (on_failure == "restart")
    envs.close()
    mirror.check_kept()
