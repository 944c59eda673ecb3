# The C++ example worker. From the repository's root:
#   docker build -f server/cpp/Dockerfile -t zmqvec-cpp .
# BASE_IMAGE may be any Debian image from bookworm on.
ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends cmake cppzmq-dev g++ libmsgpack-cxx-dev libzmq3-dev make \
    && rm -rf /var/lib/apt/lists/*
COPY server/cpp /src
RUN cmake -S /src -B /build && cmake --build /build

FROM ${BASE_IMAGE}
RUN apt-get update \
    && apt-get install -y --no-install-recommends libzmq5 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /build/cartpole_worker /usr/local/bin/
USER 10001:10001
EXPOSE 5555
# The worker does not start unless the command adds `--keys DIR` or `--insecure`.
ENTRYPOINT ["cartpole_worker", "--bind", "tcp://0.0.0.0:5555"]
