"""The images of the round, built without a registry."""

import shutil

from tests.heavy.containers import BUILD_SECONDS, ROOT, base_image, docker, run

# A pod's first process. Like Kubernetes' own, it reaps orphans and waits for SIGTERM.
_PAUSE = """
#include <signal.h>
#include <unistd.h>
static void stop(int number) { _exit(0); }
int main(void) { signal(SIGCHLD, SIG_IGN); signal(SIGTERM, stop); for (;;) pause(); }
"""
# The simulator and the trainer are modules of the tests, so the one image serves both.
_SIMULATOR = """
FROM {name}:base
COPY tests tests
ENV PYTHONPATH=/app
"""
_MODULES = ("container_trainer.py", "lockstep.py", "waiting_env.py")


def save_images(name, folder):
    """Write `folder`/images.tar, in which the image `name` has the tags pause, good and broken."""
    context = folder / "context"
    (context / "tests" / "heavy").mkdir(parents=True)
    run("cc", "-static", "-xc", "-", "-o", context / "pause", input=_PAUSE)
    run("tar", "--create", "--file", context / "pause.tar", "--directory", context, "pause")
    docker("import", "--change", 'ENTRYPOINT ["/pause"]', context / "pause.tar", f"{name}:pause")

    base = ["--build-arg", f"BASE_IMAGE={base_image()}"]
    docker(
        "build", "-f", "docker/Dockerfile", "-t", f"{name}:base", *base, ".", cwd=ROOT, timeout=BUILD_SECONDS
    )
    for module in _MODULES:
        shutil.copy(ROOT / "tests" / "heavy" / module, context / "tests" / "heavy")
    for tag, extra in (("good", ""), ("broken", "ENV WAITING_ENV_BROKEN=1")):
        (context / "Dockerfile").write_text(_SIMULATOR.format(name=name) + extra)
        docker("build", "-t", f"{name}:{tag}", context, timeout=BUILD_SECONDS)
    tags = [f"{name}:{tag}" for tag in ("pause", "good", "broken")]
    docker("save", "--output", folder / "images.tar", *tags, timeout=BUILD_SECONDS)
