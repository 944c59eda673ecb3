cmake_minimum_required(VERSION 3.21)
project(zmqvec VERSION 0.1.0 LANGUAGES CXX)

find_path(CPPZMQ_INCLUDE_DIR zmq.hpp REQUIRED)
find_path(MSGPACK_INCLUDE_DIR msgpack.hpp REQUIRED)
find_library(ZMQ_LIBRARY zmq REQUIRED)

add_library(zmqvec INTERFACE)
add_library(zmqvec::zmqvec ALIAS zmqvec)
target_compile_features(zmqvec INTERFACE cxx_std_17)
target_compile_definitions(zmqvec INTERFACE MSGPACK_NO_BOOST)
target_include_directories(zmqvec INTERFACE include)
target_include_directories(zmqvec SYSTEM INTERFACE ${CPPZMQ_INCLUDE_DIR} ${MSGPACK_INCLUDE_DIR})
target_link_libraries(zmqvec INTERFACE ${ZMQ_LIBRARY})

if(NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()

option(ZMQVEC_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)
option(ZMQVEC_TESTS "Build the programs that the tests drive" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT ZMQVEC_SANITIZE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# Fused multiply-adds would round differently from the example's Python twin.
add_compile_options(-Wall -Wextra -Wpedantic -ffp-contract=off)
if(ZMQVEC_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
endif()

add_executable(cartpole_worker example/cartpole.cpp)
target_link_libraries(cartpole_worker PRIVATE zmqvec)

if(ZMQVEC_TESTS)
  foreach(program probe_worker recode)
    add_executable(${program} tests/${program}.cpp)
    target_link_libraries(${program} PRIVATE zmqvec)
  endforeach()
endif()
