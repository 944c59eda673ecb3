# Opens the pool to other machines, for the holders of a key. From the repository's root:
#   zmqvec keygen ~/zmqvec-keys
#   export ZMQVEC_KEYS=~/zmqvec-keys ZMQVEC_USER=$(id -u):$(id -g)
#   docker compose -f docker/compose.yaml -f docker/compose.keys.yaml up
# For keys on the loopback ports instead, also export ZMQVEC_PUBLISH_IP=127.0.0.1.
# `!override` needs Compose 2.24.4 or later.

x-keyed: &keyed
  # Only their owner can read the keys.
  user: ${ZMQVEC_USER:?set it to the uid:gid that owns the keys}
  environment:
    ZMQVEC_KEYS: /keys
    ZMQVEC_INSECURE: "false"
  volumes:
    - type: bind
      source: ${ZMQVEC_KEYS:?set it to the absolute path of a folder from zmqvec keygen}
      target: /keys
      read_only: true

services:
  sim:
    <<: *keyed
    ports: !override
      - "${ZMQVEC_PUBLISH_IP:-0.0.0.0}:${ZMQVEC_PORTS:-}:5555"

  trainer: *keyed

  demo: *keyed

  # The page stays on the loopback port: it holds a key, and asks its readers for none.
  watch: *keyed

  sim-cpp:
    <<: *keyed
    command: [--keys, /keys]
    ports: !override
      - "${ZMQVEC_PUBLISH_IP:-0.0.0.0}:${ZMQVEC_CPP_PORTS:-}:5555"

  trainer-cpp: *keyed
