// A batch of envs: their states, autoreset and results (protocol sections 4.3, 5 and 7). It knows no sockets.
//
// Each request is checked in full before any env is touched. An env that throws becomes new, and the
// others of the request go on.
#pragma once

#include <chrono>
#include <numeric>
#include <random>

#include "zmqvec/codec.hpp"
#include "zmqvec/env.hpp"

namespace zmqvec::detail {

using Clock = std::chrono::steady_clock;
using EnvNumbers = std::vector<std::size_t>;

inline std::uint64_t entropy() {
  std::random_device device;
  return std::uint64_t{device()} << 32 | device();
}

inline std::string join(const std::vector<std::string>& names) {
  std::string text;
  for (const std::string& name : names) text += (text.empty() ? "" : ", ") + name;
  return text;
}

/// The index of `value` among `names`; 0 if it is nil. Throws `code` for another string.
inline int choice(const Value& value, const char* field, const std::vector<std::string>& names,
                  const char* code) {
  if (value.is_nil()) return 0;
  const std::string& name = value.as_string(field);
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end())
    throw Error(code, field + (" must be one of " + join(names) + "; got " + quote(name)));
  return static_cast<int>(found - names.begin());
}

/// Gathers rows' infos as columns, so that rows without one cost nothing.
class InfoColumns {
 public:
  /// Rows must come in ascending order.
  void add(std::size_t row, Map&& info) {
    for (std::size_t i = 0; i < info.keys.size(); ++i) {
      const std::string& key = info.keys[i].as_string("an info key");
      auto column =
          std::find_if(columns_.begin(), columns_.end(), [&](const Column& c) { return c.key == key; });
      if (column == columns_.end()) column = columns_.insert(column, {key, {}, {}});
      column->rows.emplace_back(row);
      column->values.push_back(std::move(info.values[i]));
    }
  }

  /// Gives the columns away.
  Map take() {
    Map infos;
    for (Column& column : columns_) {
      Map fields;
      fields.set("rows", std::move(column.rows));
      // An observation stays one value, even if it is a map.
      if (column.key != "final_obs" && std::all_of(column.values.begin(), column.values.end(), is_info)) {
        InfoColumns inner;
        for (std::size_t row = 0; row < column.values.size(); ++row) {
          inner.add(row, std::move(*column.values[row].get<Map>()));
        }
        fields.set("columns", inner.take());
      } else {
        fields.set("values", std::move(column.values));
      }
      infos.set(column.key, std::move(fields));
    }
    columns_.clear();
    return infos;
  }

 private:
  static bool is_info(const Value& value) {
    const auto* map = value.get<Map>();
    const auto is_string = [](const Value& key) { return key.get<std::string>() != nullptr; };
    return map && std::all_of(map->keys.begin(), map->keys.end(), is_string);
  }

  struct Column {
    std::string key;
    List rows;
    List values;
  };
  std::vector<Column> columns_;
};

/// Turns the exceptions of a request's envs into one `env_error`.
class Failures {
 public:
  /// Runs env code, and says whether it returned.
  template <class Call>
  bool attempt(std::size_t env, const Call& call) {
    try {
      call();
      return true;
    } catch (const std::exception& error) {
      add(env, error.what());
    } catch (...) {
      add(env, "an exception that is no std::exception");
    }
    return false;
  }

  bool any() const { return !envs_.empty(); }

  Map added_to(Map reply) const {
    if (any()) reply.set("error", Map{{"code", "env_error"}, {"message", message_}, {"envs", envs_}});
    return reply;
  }

 private:
  void add(std::size_t env, const char* message) {
    if (!any()) message_ = message;
    envs_.emplace_back(env);
  }

  List envs_;
  std::string message_;
};

/// Each request method returns its reply's fields, with `error` if an env threw. A refusal is an `Error`.
class Batch {
 public:
  /// Checks an `open`, but builds no env yet.
  Batch(const EnvSpec& spec, std::size_t size, const Map& request)
      : spec_(spec),
        autoreset_(
            static_cast<Autoreset>(choice(request["autoreset"], "autoreset",
                                          {"next_step", "same_step", "disabled", "freeze"}, "unsupported"))),
        all_infos_(choice(request["info_steps"], "info_steps", {"all", "done"}, "bad_request") == 0),
        slots_(size),
        observations_(spec.observation_space, 0) {
    for (std::size_t env = 0; env < size; ++env) configure(slots_[env], kwargs_of(request, env));
  }

  std::size_t size() const { return slots_.size(); }

  Map open(const Map& request) {
    observations_ = Columns(spec_.observation_space, size());
    Random seeds(entropy());
    Failures failures;
    for (std::size_t env = 0; env < size() && !failures.any(); ++env) {
      failures.attempt(env, [&] {
        slots_[env].env = spec_.make(kwargs_of(request, env));
        if (!slots_[env].env) throw std::logic_error("the factory returned no env");
        slots_[env].env->seed(seeds.next());
      });
    }
    if (failures.any()) return failures.added_to({});
    Map metadata{{"render_modes", List()}};
    if (spec_.render_fps > 0)
      metadata = {{"render_modes", List(1, "rgb_array")}, {"render_fps", spec_.render_fps}};
    Map reply{{"observation_space", spec_.observation_space.description()},
              {"action_space", spec_.action_space.description()},
              {"metadata", metadata}};
    if (slots_[0].renders) reply.set("render_mode", "rgb_array");
    return reply;
  }

  Map reset(const Map& request) {
    const EnvNumbers envs = chosen(request);
    const Seeds seeds = read_seeds(request["seeds"], envs.size());
    std::vector<const Map*> options(envs.size(), &nothing());
    std::vector<bool> mask(envs.size(), true);
    EnvNumbers kept;
    for (std::size_t row = 0; row < envs.size(); ++row) {
      if (const Value& all = request["options"]; !all.is_nil()) {
        options[row] = &user_map(all.as_list("options", envs.size())[row], "each of options");
      }
      if (const Value& all = request["mask"]; !all.is_nil()) {
        mask[row] = all.as_list("mask", envs.size())[row].as_bool("each of mask");
      }
      if (!mask[row]) kept.push_back(envs[row]);
    }
    require_started(kept, false);

    Failures failures;
    Map reply = run(envs, failures, [&](std::size_t row, Map& info) {
      if (mask[row]) begin_episode(envs[row], seeds[row], *options[row], info);
    });
    return failures.added_to(std::move(reply));
  }

  Map step(const Map& request) {
    const EnvNumbers envs = chosen(request);
    Columns actions(spec_.action_space, envs.size(), request["actions"], "actions");
    require_started(envs, autoreset_ == Autoreset::disabled);
    Failures failures;
    Map reply = step_all(envs, actions, failures);
    return failures.added_to(std::move(reply));
  }

  Map step_many(const Map& request) {
    if (autoreset_ == Autoreset::disabled) throw Error("unsupported", "step_many needs an autoreset mode");
    const EnvNumbers envs = chosen(request);
    std::vector<Columns> all_actions;
    for (const Value& actions : request["actions"].as_list("actions")) {
      all_actions.emplace_back(spec_.action_space, envs.size(), actions, "each of actions");
    }
    if (all_actions.empty()) request["actions"].refuse("actions", "a list of one or more");
    require_started(envs, false);

    Failures failures;
    List steps;
    std::size_t bytes = 0;
    for (Columns& actions : all_actions) {
      steps.emplace_back(step_all(envs, actions, failures));
      if (failures.any()) {
        for (const std::size_t env : envs) slots_[env].state = State::fresh;
        return failures.added_to({});
      }
      require_room(bytes += envs.size() * observations_.row_bytes());
    }
    Map reply;
    reply.set("steps", std::move(steps));
    return reply;
  }

  Map render(const Map& request) {
    const EnvNumbers envs = chosen(request);
    require_started(envs, false);
    Failures failures;
    List pictures(envs.size());
    std::size_t bytes = 0;
    for (std::size_t row = 0; row < envs.size(); ++row) {
      const Slot& slot = slots_[envs[row]];
      if (!slot.renders) continue;
      failures.attempt(envs[row], [&] {
        Array picture = slot.env->render();
        if (picture.dtype != DType::of<std::uint8_t>() || picture.shape.size() != 3 ||
            picture.shape[2] != 3) {
          throw std::logic_error("render() must give uint8[height, width, 3], gave " +
                                 describe(picture.dtype, picture.shape));
        }
        bytes += picture.data.size();
        pictures[row] = std::move(picture);
      });
      require_room(bytes);
    }
    Map reply;
    if (!failures.any()) reply.set("frames", std::move(pictures));
    return failures.added_to(std::move(reply));
  }

  Map restore(const Map& request) {
    std::vector<State> states;
    for (const Value& state : request["states"].as_list("states", size())) {
      // An env that was running comes back as lost.
      const int index = choice(state.as_string("each of states"), "each of states",
                               {"new", "running", "done"}, "bad_request");
      states.push_back(index == 0 ? State::fresh : (index == 1 ? State::lost : State::done));
    }
    if (request["seeds"].is_nil()) request["seeds"].refuse("seeds", "a list");
    const Seeds seeds = read_seeds(request["seeds"], size());
    Columns last(spec_.observation_space, size(), request["obs"], "obs");

    Failures failures;
    for (std::size_t env = 0; env < size(); ++env) {
      Map info;
      const bool started = states[env] != State::fresh &&
                           failures.attempt(env, [&] { begin_episode(env, seeds[env], nothing(), info); });
      slots_[env].state = started ? states[env] : State::fresh;
    }
    observations_ = std::move(last);
    return failures.added_to({});
  }

 private:
  enum class Autoreset { next_step, same_step, disabled, freeze };
  enum class State { fresh, running, done, lost };  // `fresh` is the protocol's "new".
  using Seeds = std::vector<std::optional<std::uint64_t>>;

  struct Slot {
    std::unique_ptr<Env> env;
    State state = State::fresh;
    std::uint64_t steps = 0;
    std::uint64_t max_steps = 0;
    bool renders = false;
  };

  static const Map& nothing() {
    static const Map empty;
    return empty;
  }

  /// A map that env code will see. Nil stands for an empty one.
  static const Map& user_map(const Value& value, const char* name) {
    value.require_decoded(name);
    return value.is_nil() ? nothing() : value.as_map(name);
  }

  static Seeds read_seeds(const Value& value, std::size_t rows) {
    Seeds seeds(rows);
    for (std::size_t row = 0; row < rows && !value.is_nil(); ++row) {
      const Value& seed = value.as_list("seeds", rows)[row];
      if (!seed.is_nil()) seeds[row] = seed.as_unsigned("each of seeds");
    }
    return seeds;
  }

  /// Stops a reply that could never be sent before it fills the memory.
  static void require_room(std::size_t bytes) {
    if (bytes > max_message_bytes) {
      throw Error("too_large", "the reply has more than " + std::to_string(max_message_bytes) + " bytes");
    }
  }

  const Map& kwargs_of(const Map& request, std::size_t env) const {
    const Value& all = request["kwargs"];
    const Value& kwargs = all.get<List>() ? all.as_list("kwargs", size())[env] : all;
    return user_map(kwargs, "kwargs");
  }

  void configure(Slot& slot, const Map& kwargs) const {
    std::vector<std::string> allowed = spec_.kwargs;
    allowed.insert(allowed.end(), {"max_episode_steps", "render_mode"});
    for (const Value& key : kwargs.keys) {
      const std::string& name = key.as_string("a kwarg's name");
      if (std::count(allowed.begin(), allowed.end(), name) == 0) {
        throw Error("not_allowed", "the kwarg " + quote(name) + " is not in the EnvSpec::kwargs of " +
                                       spec_.name + ", which takes " + join(allowed));
      }
    }
    const Value& limit = kwargs["max_episode_steps"];
    slot.max_steps = limit.is_nil() ? spec_.max_episode_steps : limit.as_unsigned("max_episode_steps", 1);
    slot.renders = !kwargs["render_mode"].is_nil();
    choice(kwargs["render_mode"], "render_mode", {"rgb_array"}, "unsupported");
    if (slot.renders && spec_.render_fps == 0) throw Error("unsupported", spec_.name + " cannot render");
  }

  EnvNumbers chosen(const Map& request) const {
    EnvNumbers envs;
    const Value& subset = request["envs"];
    if (subset.is_nil()) {
      envs.resize(size());
      std::iota(envs.begin(), envs.end(), 0);
      return envs;
    }
    std::vector<bool> seen(size());
    for (const Value& item : subset.as_list("envs")) {
      const std::size_t env = item.as_unsigned("each of envs", 0, size() - 1);
      if (seen[env]) throw Error("bad_request", "envs names env " + std::to_string(env) + " twice");
      seen[env] = true;
      envs.push_back(env);
    }
    if (envs.empty()) subset.refuse("envs", "a list of one or more");
    return envs;
  }

  void require_started(const EnvNumbers& envs, bool refuse_done) const {
    std::vector<std::string> numbers;
    for (const std::size_t env : envs) {
      const State state = slots_[env].state;
      if (state != State::fresh && !(refuse_done && state == State::done)) continue;
      numbers.push_back(numbers.size() < 16 ? std::to_string(env) : "...");
      if (numbers.size() > 16) break;
    }
    if (!numbers.empty()) throw Error("needs_reset", "envs [" + join(numbers) + "] need a reset");
  }

  /// Calls `act(row, info)` for each row, and gives the fields that `reset` and `step` have in common.
  template <class Act>
  Map run(const EnvNumbers& envs, Failures& failures, const Act& act) {
    const Clock::time_point start = Clock::now();
    InfoColumns infos;
    for (std::size_t row = 0; row < envs.size(); ++row) {
      const bool returned = failures.attempt(envs[row], [&] {
        Map info;
        act(row, info);
        infos.add(row, std::move(info));
      });
      if (!returned) slots_[envs[row]].state = State::fresh;
    }
    Map reply{{"seconds", std::chrono::duration<double>(Clock::now() - start).count()}};
    reply.set("obs", observations_.gather(envs));
    if (Map columns = infos.take(); !columns.empty()) reply.set("infos", std::move(columns));
    return reply;
  }

  Map step_all(const EnvNumbers& envs, Columns& actions, Failures& failures) {
    const Shape shape{static_cast<std::uint32_t>(envs.size())};
    Array rewards = Array::zeros<double>(shape);
    Array terminations = Array::zeros<bool>(shape);
    Array truncations = Array::zeros<bool>(shape);
    Map reply = run(envs, failures, [&](std::size_t row, Map& info) {
      const Outcome outcome = step_one(envs[row], Row(actions, row), info);
      rewards.items<double>()[row] = outcome.reward;
      terminations.items<bool>()[row] = outcome.terminated;
      truncations.items<bool>()[row] = outcome.truncated;
    });
    reply.set("rewards", std::move(rewards));
    reply.set("terminations", std::move(terminations));
    reply.set("truncations", std::move(truncations));
    return reply;
  }

  void begin_episode(std::size_t env, std::optional<std::uint64_t> seed, const Map& options, Map& info) {
    Slot& slot = slots_[env];
    if (seed) slot.env->seed(*seed);
    slot.env->reset(options, info);
    slot.env->observe(Row(observations_, env));
    slot.state = State::running;
    slot.steps = 0;
  }

  Outcome step_one(std::size_t env, Row action, Map& info) {
    Slot& slot = slots_[env];
    const bool lost = slot.state == State::lost;
    Outcome outcome;
    if (lost) {
      outcome.truncated = true;
      info.set("worker_failure", true);
    } else if (slot.state == State::running) {
      outcome = slot.env->step(action, info);
      slot.env->observe(Row(observations_, env));
      if (++slot.steps == slot.max_steps) outcome.truncated = true;
    } else if (autoreset_ == Autoreset::freeze) {
      info.set("frozen", true);
      return outcome;
    } else {
      begin_episode(env, std::nullopt, nothing(), info);
    }

    if (!outcome.terminated && !outcome.truncated) {
      if (!all_infos_) info = {};
    } else if (autoreset_ == Autoreset::same_step) {
      Value final_obs = observations_.value_of(env);
      Map final_info = std::exchange(info, {});
      begin_episode(env, std::nullopt, nothing(), info);
      info.set("final_obs", std::move(final_obs));
      info.set("final_info", std::move(final_info));
      if (lost) info.set("worker_failure", true);
    } else {
      slot.state = State::done;
    }
    return outcome;
  }

  const EnvSpec& spec_;
  Autoreset autoreset_;
  bool all_infos_;
  std::vector<Slot> slots_;
  Columns observations_;  // Each env's last.
};

}  // namespace zmqvec::detail
