// A worker for the tests, with what the example lacks: nested spaces, large observations, envs that
// misbehave.
#include <zmqvec/worker.hpp>

namespace {

using zmqvec::Map;
using zmqvec::Row;
using zmqvec::Space;

/// Observes its step count and its last action, and ends after three steps. Its options are its reset's info.
class Echo : public zmqvec::Env {
 public:
  void reset(const Map& options, Map& info) override {
    if (!options["throw"].is_nil()) throw 42;  // Not every C++ exception is a std::exception.
    info = options;
    steps_ = 0;
    choice_ = 0;
    move_ = {};
  }

  zmqvec::Outcome step(Row action, Map& info) override {
    choice_ = action[0].items<std::int64_t>()[0];
    const zmqvec::Span<float> move = action[1]["move"].items<float>();
    move_ = {move[0], move[1]};
    if (choice_ == 100) throw std::runtime_error("not UTF-8: \xff");
    if (choice_ == 101) action[1]["move"].items<double>();
    if (choice_ == 102) move[2] = 0;
    info.set("steps", ++steps_);
    return {0.5, steps_ == 3, false};
  }

  void observe(Row observation) const override {
    observation["steps"].items<std::int64_t>()[0] = steps_;
    observation["action"][0].items<std::int64_t>()[0] = choice_;
    std::copy(move_.begin(), move_.end(), observation["action"][1]["move"].items<float>().begin());
    const zmqvec::Span<std::uint8_t> camera = observation["camera"].items<std::uint8_t>();
    std::fill(camera.begin(), camera.end(), steps_);
  }

 private:
  std::int64_t steps_ = 0;
  std::int64_t choice_ = 0;
  std::array<float, 2> move_{};
};

/// Stands behind the catalog entries that exist to show a space.
class Still : public zmqvec::Env {
 public:
  void reset(const Map& /*options*/, Map& /*info*/) override {}
  zmqvec::Outcome step(Row /*action*/, Map& /*info*/) override { return {}; }
  void observe(Row /*observation*/) const override {}
};

}  // namespace

int main(int argc, char** argv) {
  const Space action =
      Space::tuple({Space::discrete(3), Space::dict({{"move", Space::box<float>(-1, 1, {2})}})});
  const Space observation = Space::dict({{"steps", Space::discrete(4)},
                                         {"action", action},
                                         {"camera", Space::box<std::uint8_t>(0, 255, {128, 128, 3})}});
  std::vector<zmqvec::EnvSpec> catalog;
  catalog.emplace_back("echo", observation, action,
                       [](const Map& /*kwargs*/) { return std::make_unique<Echo>(); });

  // These are named after the byte vectors that they must equal.
  const Space box = Space::box<float>({-1, 0}, {1, std::numeric_limits<float>::infinity()});
  const std::vector<std::pair<std::string, Space>> spaces{
      {"box", box},
      {"box_same_bound_everywhere", Space::box<std::uint8_t>(0, 255, {2, 2, 3})},
      {"box_no_dimensions", Space::box<float>(0, 1, {})},
      {"discrete", Space::discrete(2)},
      {"discrete_with_start", Space::discrete(3, -1)},
      {"multi_discrete", Space::multi_discrete({2, 3})},
      {"multi_binary", Space::multi_binary(3)},
      {"tuple", Space::tuple({Space::discrete(2), box})},
      {"dict_keeps_its_order", Space::dict({{"z", Space::discrete(2)}, {"a", box}})},
      {"dict_in_tuple", Space::tuple({Space::dict({{"k", Space::discrete(2)}}), box})}};
  for (const auto& [name, space] : spaces) {
    catalog.emplace_back(name, space, space, [](const Map& /*kwargs*/) { return std::make_unique<Still>(); });
  }
  return zmqvec::serve(argc, argv, catalog);
}
