# A zmqvec worker. From the repository's root:
#   docker build -f docker/Dockerfile -t zmqvec --build-arg EXTRAS=mujoco,atari --build-arg REQUIREMENTS=pybullet .
# BASE_IMAGE may be any Debian or Ubuntu image with Python 3.10 or later and its venv module.
ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS build
ARG EXTRAS=""
# The compiled loop needs a compiler and Python's headers. They stay behind in this stage.
RUN headers=$(python3 -c "import sysconfig; print(sysconfig.get_path('include'))") \
    && packages=$(command -v cc >/dev/null || echo gcc libc6-dev; test -f "$headers/Python.h" || echo python3-dev) \
    && if [ -n "$packages" ]; then apt-get update && apt-get install -y --no-install-recommends $packages; fi
WORKDIR /src
# The dependencies come first, installed for an empty package, so that a change of code does not fetch them again.
# classic-control brings pygame, which draws CartPole for the page.
COPY pyproject.toml build_loop.py ./
RUN mkdir zmqvec && touch LICENSE README.md zmqvec/__init__.py \
    && python3 -m venv /opt/zmqvec \
    && /opt/zmqvec/bin/pip install --no-cache-dir ".[metrics,policy,watch${EXTRAS:+,$EXTRAS}]" "gymnasium[classic-control]"
# More packages, as pip takes them. One that has no wheel for this Python may need a C++ compiler.
ARG REQUIREMENTS=""
RUN set -f && install="/opt/zmqvec/bin/pip install --no-cache-dir $REQUIREMENTS" \
    && if [ -n "$REQUIREMENTS" ] && ! $install --only-binary=:all:; then \
        apt-get update && apt-get install -y --no-install-recommends g++ make && $install; \
    fi
COPY . .
# An install succeeds without the compiled loop, so the import is what fails the build if it is missing.
RUN /opt/zmqvec/bin/pip install --verbose --no-cache-dir --no-deps --force-reinstall . \
    && /opt/zmqvec/bin/python -I -c "import zmqvec.envs._compiled_loop"

FROM ${BASE_IMAGE}
ARG EXTRAS=""
# MuJoCo renders with OpenGL, which OSMesa supplies without a display or a GPU.
# A worker with --insecure keeps its snapshot key in ~/.config/zmqvec. A volume there takes this folder's mode.
RUN useradd --uid 10001 --no-create-home --home-dir /tmp zmqvec \
    && install -d -m 1777 /tmp/.config /tmp/.config/zmqvec \
    && case "$EXTRAS" in *mujoco*) \
        apt-get update && apt-get install -y --no-install-recommends libosmesa6 && rm -rf /var/lib/apt/lists/* ;; \
    esac
COPY --from=build /opt/zmqvec /opt/zmqvec
# A worker refuses this address unless it is also given ZMQVEC_KEYS or ZMQVEC_INSECURE.
ENV ZMQVEC_BIND=tcp://0.0.0.0:5555 \
    PATH=/opt/zmqvec/bin:$PATH \
    HOME=/tmp \
    PYTHONUNBUFFERED=1 \
    MUJOCO_GL=osmesa \
    SDL_AUDIODRIVER=dummy \
    SDL_VIDEODRIVER=dummy
WORKDIR /app
USER 10001:10001
EXPOSE 5555
HEALTHCHECK --interval=10s --timeout=20s --start-period=2m CMD ["zmqvec", "status", "127.0.0.1:5555"]
ENTRYPOINT ["zmqvec"]
CMD ["serve"]
