# A pool of workers, clients that step them, and a page that shows it all. From the repository's root:
#   docker compose -f docker/compose.yaml up
# Then open http://127.0.0.1:8555/. docs/deployment.md has the rest.
name: zmqvec

x-container: &container
  pull_policy: never # The images are built here.
  init: true # Reaps the processes that a simulator leaves behind.
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  sim:
    <<: *container
    image: ${COMPOSE_PROJECT_NAME}
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        BASE_IMAGE: ${ZMQVEC_BASE_IMAGE:-python:3.12-slim}
        EXTRAS: ${ZMQVEC_EXTRAS:-}
    environment:
      ZMQVEC_ENVS: ${ZMQVEC_ENVS:-CartPole-v1}
      # No keys. Every user of this machine can reach the loopback ports, and before Docker Engine 28 so can
      # other hosts on its network segment. If that matters, add compose.keys.yaml.
      ZMQVEC_INSECURE: "true"
      ZMQVEC_ALLOW_SNAPSHOTS: ${ZMQVEC_ALLOW_SNAPSHOTS:-true}
      ZMQVEC_ALLOW_WATCH: ${ZMQVEC_ALLOW_WATCH:-true}
      ZMQVEC_PREFLIGHT: ${ZMQVEC_PREFLIGHT:-true}
      ZMQVEC_HANDOVER: "10"
    stop_grace_period: 20s # More than the hand-over and the worker's grace of 8 s together.
    volumes:
      - snapshot-key:/tmp/.config/zmqvec # The first worker makes the key, and the others read it.
    ports:
      - "127.0.0.1:${ZMQVEC_PORTS:-}:5555" # A free port for each worker, unless given a range.
    restart: unless-stopped
    deploy:
      replicas: 2

  trainer:
    <<: *container
    image: ${COMPOSE_PROJECT_NAME}
    # The name `sim` has one address for each worker.
    command: [run, --workers, sim, --num-envs, "16", --steps, "1000",
              --min-workers, "1", --on-failure, restore, --rebalance]
    healthcheck:
      disable: true
    depends_on:
      sim:
        condition: service_healthy

  watch:
    <<: *container
    image: ${COMPOSE_PROJECT_NAME}
    # The port is the same inside and outside, so that the address that it prints is the one to open.
    command: [watch, sim, --host, 0.0.0.0, --port, "${ZMQVEC_WATCH_PORT:-8555}"]
    ports:
      - "127.0.0.1:${ZMQVEC_WATCH_PORT:-8555}:${ZMQVEC_WATCH_PORT:-8555}" # The page asks for no password.
    healthcheck:
      disable: true
    restart: unless-stopped
    depends_on: [sim]

  # A client that never ends, and steps slowly enough for the eye, so that the page has something to show.
  demo:
    <<: *container
    image: ${COMPOSE_PROJECT_NAME}
    environment:
      RENDER_MODE: ${ZMQVEC_DEMO_RENDER_MODE-rgb_array}
    entrypoint: [python, -c]
    command:
      - |
        import os, time, zmqvec
        envs = zmqvec.connect("sim", num_envs=8, min_workers=1, on_failure="restore", rebalance=True,
                              connect_timeout=300, render_mode=os.environ["RENDER_MODE"] or None)
        envs.reset()
        while True:
            envs.step(envs.action_space.sample())
            time.sleep(0.1)
    healthcheck:
      disable: true
    depends_on:
      sim:
        condition: service_healthy

  sim-cpp:
    <<: *container
    profiles: [cpp]
    image: ${COMPOSE_PROJECT_NAME}-cpp
    build:
      context: ..
      dockerfile: server/cpp/Dockerfile
      args:
        BASE_IMAGE: ${ZMQVEC_BASE_IMAGE:-python:3.12-slim}
    command: [--insecure]
    ports:
      - "127.0.0.1:${ZMQVEC_CPP_PORTS:-}:5555"
    restart: unless-stopped

  trainer-cpp:
    <<: *container
    profiles: [cpp]
    image: ${COMPOSE_PROJECT_NAME}
    command: [run, --workers, sim-cpp, --num-envs, "1024", --steps, "1000"]
    healthcheck:
      disable: true
    depends_on: [sim-cpp]

volumes:
  snapshot-key:
