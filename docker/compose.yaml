# A pool of workers, clients that step them, and a page that shows it all. From the repository's root:
#   docker compose -f docker/compose.yaml up
# Then open the address that `watch` prints. docs/deployment.md has the rest.
name: zmqvec

x-container: &container
  pull_policy: never # The images are built here.
  init: true # Reaps the processes that a simulator leaves behind.
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-keys: &keys
  ZMQVEC_KEYS: /keys

x-after-keys: &after-keys
  keys:
    condition: service_healthy

services:
  # Builds the image, and makes the keys that are missing. Each service's part has a volume of its own.
  # It then idles, since `up --exit-code-from` goes wrong if another service ends first.
  keys:
    <<: *container
    image: ${COMPOSE_PROJECT_NAME}
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        BASE_IMAGE: ${ZMQVEC_BASE_IMAGE:-python:3.12-slim}
        EXTRAS: ${ZMQVEC_EXTRAS:-}
        REQUIREMENTS: ${ZMQVEC_REQUIREMENTS:-}
    user: root # A new volume is root's.
    cap_add: [CHOWN, DAC_OVERRIDE, FOWNER]
    network_mode: none
    working_dir: /keys
    entrypoint: [sh, -euc]
    command:
      - |
        test -e snapshots/snapshot.key || zmqvec keygen --snapshot-key snapshots/snapshot.key >/dev/null
        # The client in the workers' own folder is their health check.
        test -e sim/server.key_secret || zmqvec keygen sim >/dev/null
        for name in trainer demo watch; do
          if ! cmp -s $$name/client.key sim/authorized/$$name.key; then
            rm -rf sim/authorized/$$name.key sim/clients/$$name
            zmqvec keygen sim --client $$name >/dev/null
            mv sim/clients/$$name/* $$name
          fi
        done
        chown -R 10001:10001 *
        chmod 700 *
        touch /dev/shm/ready
        exec sleep infinity
    volumes:
      - sim-keys:/keys/sim
      - snapshot-key:/keys/snapshots
      - trainer-keys:/keys/trainer
      - demo-keys:/keys/demo
      - watch-keys:/keys/watch
    healthcheck:
      test: [CMD, test, -e, /dev/shm/ready]
      interval: 3s
      start_period: 2m

  sim:
    <<: *container
    image: ${COMPOSE_PROJECT_NAME}
    environment:
      <<: *keys
      ZMQVEC_ENVS: ${ZMQVEC_ENVS:-CartPole-v1}
      ZMQVEC_ALLOW_ATTR: ${ZMQVEC_ALLOW_ATTR:-}
      ZMQVEC_ALLOW_KWARG: ${ZMQVEC_ALLOW_KWARG:-}
      ZMQVEC_ALLOW_POLICIES: ${ZMQVEC_ALLOW_POLICIES:-true}
      ZMQVEC_ALLOW_SNAPSHOTS: ${ZMQVEC_ALLOW_SNAPSHOTS:-true}
      ZMQVEC_SNAPSHOT_KEY: /snapshots/snapshot.key
      ZMQVEC_ALLOW_WATCH: ${ZMQVEC_ALLOW_WATCH:-true}
      ZMQVEC_WATCHER: watch
      ZMQVEC_PREFLIGHT: ${ZMQVEC_PREFLIGHT:-true}
      ZMQVEC_HANDOVER: "10"
    stop_grace_period: 20s # More than the hand-over and the worker's grace of 8 s together.
    volumes:
      - sim-keys:/keys:ro
      - snapshot-key:/snapshots:ro
    ports:
      # A free port for each worker, unless given a range.
      - "${ZMQVEC_PUBLISH_IP:-127.0.0.1}:${ZMQVEC_PORTS:-}:5555"
    depends_on: *after-keys
    restart: unless-stopped
    deploy:
      replicas: 2

  trainer:
    <<: *container
    image: ${COMPOSE_PROJECT_NAME}
    # The name `sim` has one address for each worker.
    command: [run, --workers, sim, --num-envs, "16", --steps, "1000",
              --min-workers, "1", --on-failure, restore, --rebalance]
    environment: *keys
    volumes: ["trainer-keys:/keys:ro"]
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
    environment:
      <<: *keys
      ZMQVEC_WATCH_TOKEN: ${ZMQVEC_WATCH_TOKEN:-} # If empty, each start makes a new one.
    volumes: ["watch-keys:/keys:ro"]
    ports:
      - "127.0.0.1:${ZMQVEC_WATCH_PORT:-8555}:${ZMQVEC_WATCH_PORT:-8555}"
    healthcheck:
      disable: true
    restart: unless-stopped
    depends_on: [sim]

  # A client that never ends, and steps slowly enough for the eye, so that the page has something to show.
  demo:
    <<: *container
    image: ${COMPOSE_PROJECT_NAME}
    environment:
      <<: *keys
      RENDER_MODE: ${ZMQVEC_DEMO_RENDER_MODE-rgb_array}
    volumes: ["demo-keys:/keys:ro"]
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
    command: [--keys, /keys]
    volumes: ["sim-keys:/keys:ro"]
    ports:
      - "${ZMQVEC_PUBLISH_IP:-127.0.0.1}:${ZMQVEC_CPP_PORTS:-}:5555"
    depends_on: *after-keys
    restart: unless-stopped

  trainer-cpp:
    <<: *container
    profiles: [cpp]
    image: ${COMPOSE_PROJECT_NAME}
    command: [run, --workers, sim-cpp, --num-envs, "1024", --steps, "1000"]
    environment: *keys
    volumes: ["trainer-keys:/keys:ro"]
    healthcheck:
      disable: true
    depends_on: [sim-cpp]

volumes:
  snapshot-key:
  sim-keys:
  trainer-keys:
  demo-keys:
  watch-keys:
