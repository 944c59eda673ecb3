# The pool, serving the simulator in this folder. From the repository's root:
#   docker compose -f docker/compose.yaml build
#   docker compose -f docker/compose.yaml -f docker/example/compose.yaml up --build
services:
  sim:
    image: ${COMPOSE_PROJECT_NAME}-beacon
    build:
      context: example # Relative to the first Compose file.
      dockerfile: Dockerfile
      args:
        ZMQVEC_IMAGE: ${COMPOSE_PROJECT_NAME}
    environment:
      ZMQVEC_ENVS: !reset null # The image's command names the simulator.

  demo:
    environment:
      RENDER_MODE: "" # This simulator takes none. The page shows its observations, which are images.
