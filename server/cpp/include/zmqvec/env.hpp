// What a simulator's author writes: an `Env`, and an `EnvSpec` that puts it in the catalog.
#pragma once

#include <functional>
#include <memory>

#include "zmqvec/space.hpp"

namespace zmqvec {

/// SplitMix64. Unlike the standard library's distributions, it gives the same numbers everywhere.
class Random {
 public:
  explicit Random(std::uint64_t seed = 0) : state_(seed) {}

  std::uint64_t next() {
    std::uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }

  double uniform(double low, double high) {
    return low + (high - low) * (static_cast<double>(next() >> 11) * 0x1p-53);
  }

 private:
  std::uint64_t state_;
};

struct Outcome {
  double reward = 0;
  bool terminated = false;
  bool truncated = false;
};

/// One simulation. An exception from any method reaches the client as this env's `env_error`.
class Env {
 public:
  virtual ~Env() = default;

  /// Called once with a random seed, and before each `reset` that has a seed. Override it to seed a
  /// generator of your own.
  virtual void seed(std::uint64_t seed) { random_ = Random(seed); }

  /// Starts an episode. `options` is empty if the client gave none.
  virtual void reset(const Map& options, Map& info) = 0;

  /// Called only within an episode. The action has the space's dtype and shape, but may be out of bounds.
  virtual Outcome step(Row action, Map& info) = 0;

  /// Writes all of the current observation. Called after each `reset` and `step`.
  virtual void observe(Row observation) const = 0;

  /// A uint8 array `[height, width, 3]`. Called only if the spec has a `render_fps`.
  virtual Array render() const { throw std::logic_error("this env has a render_fps but no render()"); }

 protected:
  Random& random() { return random_; }

 private:
  Random random_;
};

struct EnvSpec {
  using Factory = std::function<std::unique_ptr<Env>(const Map& kwargs)>;

  EnvSpec(std::string name, Space observation_space, Space action_space, Factory make)
      : name(std::move(name)),
        observation_space(std::move(observation_space)),
        action_space(std::move(action_space)),
        make(std::move(make)) {}

  std::string name;
  Space observation_space;
  Space action_space;
  Factory make;
  /// The kwargs that any client may pass to `make`, besides `render_mode` and `max_episode_steps`.
  std::vector<std::string> kwargs;
  /// The time limit if the client names none. 0 is no limit.
  std::uint64_t max_episode_steps = 0;
  /// 0 if the env cannot render.
  unsigned render_fps = 0;
};

}  // namespace zmqvec
