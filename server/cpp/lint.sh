#!/bin/sh
# Checks the C++ code's format, then runs clang-tidy. `clang-format -i FILE` mends the format.
set -eu
cd "$(dirname "$0")"
clang-format --dry-run --Werror include/zmqvec/*.hpp example/*.cpp tests/*.cpp
clang-tidy --quiet example/*.cpp tests/*.cpp -- -std=c++17 -Wall -Wextra -Iinclude -DMSGPACK_NO_BOOST
