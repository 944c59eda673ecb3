// Answers requests: versions, ids, stored replies, room and leases (protocol sections 1, 4, 5, 7.2, 7.8).
// It knows no sockets.
#pragma once

#include <deque>
#include <iterator>
#include <map>

#include "zmqvec/batch.hpp"
#include "zmqvec/options.hpp"

namespace zmqvec::detail {

/// Who sent a request: the client's public key, which is empty on a worker without keys.
struct Caller {
  std::string key;
  bool authorized = true;
};

class Service {
 public:
  Service(std::vector<EnvSpec> catalog, Options options)
      : catalog_(std::move(catalog)), options_(std::move(options)), id_(std::to_string(entropy())) {
    if (catalog_.empty()) throw std::invalid_argument("the catalog has no env");
    for (const EnvSpec& spec : catalog_) {
      if (&find_spec(spec.name) != &spec) throw std::invalid_argument("the catalog has two of " + spec.name);
    }
  }

  /// The reply to a message, whatever it holds.
  Frames handle(const Frames& message, const Caller& caller) {
    Map request;
    try {
      decode(message, request);
      return dispatch(request, caller);
    } catch (const Error& error) {
      return refusal(request, error);
    } catch (const std::bad_alloc&) {
      return refusal(request, Error("full", "the worker is out of memory"));
    }
  }

  /// Closes the batches whose clients have been silent for far longer than the lease.
  void close_abandoned() {
    const double cap = std::max(3600.0, 10 * options_.lease);
    for (auto entry = batches_.begin(); entry != batches_.end();) {
      const auto current = entry++;
      if (idle_seconds(current->second) > cap) close(current->first);
    }
  }

 private:
  /// The owner's key, then the batch id. So for any other key, the batch does not exist.
  using Name = std::pair<std::string, std::string>;
  using Method = Map (Batch::*)(const Map&);
  static constexpr std::size_t remembered_closes = 4096;

  struct Hosted {
    std::unique_ptr<Batch> batch;
    ReplyFormat format;
    std::uint64_t latest_id = 0;
    Frames latest_reply;
    Clock::time_point used;
  };

  static double idle_seconds(const Hosted& hosted) {
    return std::chrono::duration<double>(Clock::now() - hosted.used).count();
  }

  static bool is_batch_id(const Value& value) {
    return value.get<Binary>() && value.get<Binary>()->bytes.size() == 16;
  }

  /// `v`, and whichever of `op`, `id` and `batch` are valid in the request.
  static Map envelope(const Map& request) {
    Map reply{{"v", 1}};
    if (const auto* op = request["op"].get<std::string>(); op && op->size() <= 1024) reply.set("op", *op);
    if (const auto* id = request["id"].get<std::uint64_t>(); id && *id <= INT64_MAX) reply.set("id", *id);
    if (is_batch_id(request["batch"])) reply.set("batch", request["batch"]);
    return reply;
  }

  static Frames answer(const Map& request, Map fields, ReplyFormat format = {}) {
    Map reply = envelope(request);
    std::move(fields.keys.begin(), fields.keys.end(), std::back_inserter(reply.keys));
    std::move(fields.values.begin(), fields.values.end(), std::back_inserter(reply.values));
    return encode(reply, format);
  }

  static Frames refusal(const Map& request, const Error& error) {
    Map fields{{"code", error.code}, {"message", error.what()}};
    if (std::string_view(error.code) == "bad_version") fields.set("versions", List(1, 1));
    return answer(request, {{"error", fields}});
  }

  /// The stored reply. ZeroMQ counts references to large frames, so this copies none of them.
  static Frames share(Frames& frames) {
    Frames shared(frames.size());
    for (std::size_t i = 0; i < frames.size(); ++i) shared[i].copy(frames[i]);
    return shared;
  }

  static Method method_for(const std::string& op) {
    if (op == "step") return &Batch::step;
    if (op == "reset") return &Batch::reset;
    if (op == "step_many") return &Batch::step_many;
    if (op == "render") return &Batch::render;
    if (op == "restore") return &Batch::restore;
    if (op == "open") return &Batch::open;
    throw Error("unknown_op", "this worker has no request " + quote(op));
  }

  Frames dispatch(const Map& request, const Caller& caller) {
    const auto* version = request["v"].get<std::uint64_t>();
    if (!version && !request["v"].get<std::int64_t>()) throw Error("bad_message", "v must be an integer");
    if (!version || *version != 1) throw Error("bad_version", "this worker speaks version 1");
    const Map valid = envelope(request);
    if (valid["op"].is_nil()) throw Error("bad_message", "op must be a request's name");
    if (valid["id"].is_nil()) throw Error("bad_message", "id must be an integer from 0 to 2^63-1");
    if (!caller.authorized) throw Error("unauthorized", "this client's key is not among the authorized keys");

    const std::string& op = valid["op"].as_string("op");
    if (op == "hello") return answer(request, hello());
    if (op == "renew") return answer(request, renew(request, caller));
    const Method method = op == "close" ? nullptr : method_for(op);
    if (valid["batch"].is_nil()) throw Error("bad_message", "batch must be 16 bytes of binary");
    const Name name{caller.key, valid["batch"].get<Binary>()->bytes};
    if (!method) {
      close(name);
      return answer(request, {});
    }

    const std::uint64_t id = valid["id"].as_unsigned("id");
    if (const auto found = batches_.find(name); found != batches_.end())
      return run(found->second, method, id, request);
    if (op == "open" && std::count(closed_.begin(), closed_.end(), name) == 0) return open(name, id, request);
    throw Error("unknown_batch", "no such batch: it was closed, its lease ran out, or the worker restarted");
  }

  static Frames run(Hosted& hosted, Method method, std::uint64_t id, const Map& request) {
    if (id != hosted.latest_id) {
      if (method == &Batch::open) throw Error("bad_id", "this batch is open already");
      if (id != hosted.latest_id + 1) {
        throw Error("bad_id",
                    "expected id " + std::to_string(hosted.latest_id + 1) + ", got " + std::to_string(id));
      }
      try {
        hosted.latest_reply = answer(request, (*hosted.batch.*method)(request), hosted.format);
      } catch (const Error& error) {
        hosted.latest_reply = refusal(request, error);
      } catch (const std::bad_alloc&) {
        hosted.latest_reply = refusal(request, Error("too_large", "the worker has no memory for the reply"));
      }
      hosted.latest_id = id;
    }
    hosted.used = Clock::now();
    return share(hosted.latest_reply);
  }

  Map hello() const {
    List envs;
    for (const EnvSpec& spec : catalog_) {
      envs.emplace_back(Map{{"name", spec.name},
                            {"num_envs", std::min(options_.num_envs, options_.max_envs)},
                            {"max_batch_envs", options_.max_envs}});
    }
    const auto [free_envs, free_batches] = room();
    return {{"worker", id_},
            {"software", "zmqvec-cpp 0.1.0"},
            {"features", List{"frames", "resend", "same_step", "disabled", "freeze", "info_steps", "subsets",
                              "reset_mask", "step_many", "lease", "restore"}},
            {"cores", 1},  // One thread steps every batch.
            {"envs", envs},
            {"lease", options_.lease},
            {"limits", Map{{"max_message_bytes", max_message_bytes},
                           {"max_frames", max_frames},
                           {"max_depth", max_depth},
                           {"max_values", max_values},
                           {"max_envs", options_.max_envs},
                           {"max_batches", options_.max_batches}}},
            {"free", Map{{"envs", free_envs}, {"batches", free_batches}}}};
  }

  Map renew(const Map& request, const Caller& caller) {
    const List& ids = request["batches"].as_list("batches");
    for (const Value& id : ids) {
      if (!is_batch_id(id)) id.refuse("each of batches", "16 bytes of binary");
    }
    List unknown;
    for (const Value& id : ids) {
      const auto found = batches_.find({caller.key, id.get<Binary>()->bytes});
      if (found == batches_.end()) {
        unknown.push_back(id);
      } else {
        found->second.used = Clock::now();
      }
    }
    return {{"unknown", unknown}};
  }

  const EnvSpec& find_spec(const Value& name) const {
    if (name.is_nil() && catalog_.size() == 1) return catalog_[0];
    std::vector<std::string> names;
    for (const EnvSpec& spec : catalog_) {
      if (!name.is_nil() && spec.name == name.as_string("env")) return spec;
      names.push_back(spec.name);
    }
    const std::string served = "; this worker serves " + join(names);
    if (name.is_nil()) throw Error("bad_request", "env is missing" + served);
    throw Error("unknown_env", "no env is called " + quote(name.as_string("env")) + served);
  }

  Frames open(const Name& name, std::uint64_t id, const Map& request) {
    const EnvSpec& spec = find_spec(request["env"]);
    const std::size_t size = request["num_envs"].as_unsigned("num_envs", 1, options_.max_envs);
    if (const Value& encoding = request["encoding"]; !encoding.is_nil()) {
      throw Error("unsupported", "this worker has no encoding " + quote(encoding.as_string("encoding")));
    }
    Hosted hosted;
    if (const Value& frames = request["frames"]; !frames.is_nil())
      hosted.format.frames = frames.as_bool("frames");
    if (const Value& limit = request["max_message_bytes"]; !limit.is_nil()) {
      hosted.format.max_bytes =
          std::min<std::uint64_t>(limit.as_unsigned("max_message_bytes", 1), max_message_bytes);
    }
    hosted.batch = std::make_unique<Batch>(spec, size, request);
    make_room(size);

    Map fields = hosted.batch->open(request);
    if (!fields["error"].is_nil()) return answer(request, std::move(fields));
    hosted.latest_id = id;
    hosted.latest_reply = answer(request, std::move(fields));
    hosted.used = Clock::now();
    return share(batches_.emplace(name, std::move(hosted)).first->second.latest_reply);
  }

  /// How many more envs and batches fit, if expired batches give way.
  std::pair<std::size_t, std::size_t> room() const {
    std::pair<std::size_t, std::size_t> left{options_.max_envs, options_.max_batches};
    for (const auto& [name, hosted] : batches_) {
      if (idle_seconds(hosted) >= options_.lease) continue;
      left.first -= hosted.batch->size();
      left.second -= 1;
    }
    return left;
  }

  /// Closes as few expired batches as it takes, the longest idle first; none if that would not be enough.
  void make_room(std::size_t size) {
    if (const auto [envs, batches] = room(); envs < size || batches == 0) {
      throw Error("full", "asked for " + std::to_string(size) + " envs, with room for " +
                              std::to_string(envs) + " envs in " + std::to_string(batches) +
                              " batches; see --max-envs and --max-batches");
    }
    std::size_t needed = size;
    for (const auto& [name, hosted] : batches_) needed += hosted.batch->size();
    while (needed > options_.max_envs || batches_.size() >= options_.max_batches) {
      const auto oldest =
          std::min_element(batches_.begin(), batches_.end(),
                           [](const auto& a, const auto& b) { return a.second.used < b.second.used; });
      needed -= oldest->second.batch->size();
      close(oldest->first);
    }
  }

  void close(const Name& name) {
    closed_.push_back(name);  // Also if it is unknown, because its `open` may still be on the way.
    batches_.erase(closed_.back());
    if (closed_.size() > remembered_closes) closed_.pop_front();
  }

  const std::vector<EnvSpec> catalog_;
  const Options options_;
  const std::string id_;
  std::map<Name, Hosted> batches_;
  std::deque<Name> closed_;
};

}  // namespace zmqvec::detail
