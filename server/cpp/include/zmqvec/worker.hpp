// The sockets and the main loop. Include this header, and return `zmqvec::serve(...)` from `main`.
#pragma once

#include <csignal>
#include <iostream>

#include "zmqvec/keys.hpp"
#include "zmqvec/service.hpp"

namespace zmqvec {
namespace detail {

inline volatile std::sig_atomic_t stop_requested = 0;

/// Repeats a ZeroMQ call that a signal interrupted: a message abandoned half way would merge with the next.
template <class Call>
auto uninterrupted(const Call& call) {
  for (;;) {
    try {
      return call();
    } catch (const zmq::error_t& error) {
      if (error.num() != EINTR) throw;
    }
  }
}

/// The next message, or no frames if none is waiting.
inline Frames receive(zmq::socket_t& socket) {
  Frames frames;
  while (frames.empty() || frames.back().more()) {
    zmq::message_t frame;
    if (!uninterrupted([&] { return socket.recv(frame, zmq::recv_flags::dontwait); })) return {};
    frames.push_back(std::move(frame));
  }
  return frames;
}

/// Never waits. A ROUTER drops the reply to a client that is gone or not reading, which can ask again.
inline void send(zmq::socket_t& socket, Frames frames) {
  for (std::size_t i = 0; i < frames.size(); ++i) {
    const auto more = i + 1 < frames.size() ? zmq::send_flags::sndmore : zmq::send_flags::none;
    uninterrupted([&] { return socket.send(frames[i], more | zmq::send_flags::dontwait); });
  }
}

}  // namespace detail

/// A bound worker. One thread serves all its batches, so env code needs no locks.
class Worker {
 public:
  /// Throws if the options are wrong, the keys cannot be read or the address cannot be bound.
  Worker(std::vector<EnvSpec> catalog, const Options& options) : service_(std::move(catalog), options) {
    const std::string endpoint = detail::endpoint(options);
    router_.set(zmq::sockopt::linger, 500);
    router_.set(zmq::sockopt::maxmsgsize, static_cast<std::int64_t>(max_message_bytes));
    router_.set(zmq::sockopt::rcvhwm, 16);
    router_.set(zmq::sockopt::sndhwm, static_cast<int>(2 * options.max_batches + 64));
    router_.set(zmq::sockopt::ipv6, endpoint.find('[') != std::string::npos);
    authenticator_.set(zmq::sockopt::linger, 0);
    if (!options.keys.empty()) require_keys(options.keys);
    try {
      router_.bind(endpoint);
    } catch (const zmq::error_t& error) {
      throw std::runtime_error("cannot bind " + endpoint + ": " + error.what());
    }
  }

  std::string address() const { return router_.get(zmq::sockopt::last_endpoint); }

  /// Serves until `stop()` is true. It is asked after each request, and four times a second when idle.
  void run(const std::function<bool()>& stop) {
    constexpr std::chrono::milliseconds tick(250);
    std::array<zmq_pollitem_t, 2> items{
        {{router_.handle(), 0, ZMQ_POLLIN, 0}, {authenticator_.handle(), 0, ZMQ_POLLIN, 0}}};
    detail::Clock::time_point next_chores;
    while (!stop()) {
      if (zmq_poll(items.data(), keys_ ? 2 : 1, tick.count()) < 0) {
        if (zmq_errno() == EINTR) continue;
        throw zmq::error_t();
      }
      if (detail::Clock::now() >= next_chores) {
        next_chores = detail::Clock::now() + 4 * tick;
        service_.close_abandoned();
        if (keys_) keys_->reload();
      }
      if (items[1].revents != 0) authenticate();
      if (items[0].revents != 0) answer();
    }
  }

 private:
  void require_keys(const std::string& folder) {
    if (zmq_has("curve") == 0) throw std::runtime_error("--keys needs a libzmq that was built with CURVE");
    keys_.emplace(folder);
    // Bound before the ROUTER is, because libzmq admits every key while nothing answers at this address.
    authenticator_.bind("inproc://zeromq.zap.01");
    router_.set(zmq::sockopt::zap_domain, "zmqvec");
    router_.set(zmq::sockopt::curve_server, true);
    router_.set(zmq::sockopt::curve_secretkey, keys_->secret());
  }

  /// Answers one handshake's ZAP request (ZeroMQ RFC 27), and names the connection after the client's key.
  void authenticate() {
    const Frames request = detail::receive(authenticator_);
    if (request.empty()) return;
    std::array<char, 41> text{};
    if (request.size() == 7 && request[5].to_string_view() == "CURVE" && request[6].size() == 32) {
      zmq_z85_encode(text.data(), request[6].data<std::uint8_t>(), 32);
    }
    const std::string key = text.data();
    if (!keys_->admits(key)) keys_->reload();  // It may have been added a moment ago.
    const bool admitted = keys_->admits(key);
    const std::array<std::string, 6> fields{"1.0", request.at(1).to_string(), admitted ? "200" : "400",
                                            "",    admitted ? key : "",       ""};
    Frames reply;
    for (const std::string& field : fields) reply.emplace_back(field.data(), field.size());
    detail::send(authenticator_, std::move(reply));
  }

  void answer() {
    Frames message = detail::receive(router_);
    if (message.size() < 2) return;
    detail::Caller caller;
    if (keys_) {
      // Checked for each request, so that a revoked key, or a peer that skipped the handshake, gets nothing.
      const char* key = zmq_msg_gets(message[1].handle(), "User-Id");
      caller.key = key ? key : "";
      caller.authorized = keys_->admits(caller.key);
    }
    const auto header = message.begin() + (message[1].empty() ? 2 : 1);
    Frames reply(std::make_move_iterator(message.begin()), std::make_move_iterator(header));
    message.erase(message.begin(), header);
    for (zmq::message_t& frame : service_.handle(message, caller)) reply.push_back(std::move(frame));
    detail::send(router_, std::move(reply));
  }

  detail::Service service_;
  std::optional<detail::Keys> keys_;
  zmq::context_t context_;
  zmq::socket_t authenticator_{context_, zmq::socket_type::rep};  // Declared first, so closed last.
  zmq::socket_t router_{context_, zmq::socket_type::router};
};

/// A whole `main`: reads the command line over `defaults`, and serves until SIGTERM or SIGINT.
/// Returns 0 then, 2 for a wrong command line, and 1 for any other failure.
inline int serve(int argc, char** argv, std::vector<EnvSpec> catalog, const Options& defaults = {}) {
  const std::vector<std::string> arguments(argv + std::min(argc, 1), argv + argc);
  if (std::count(arguments.begin(), arguments.end(), "--help") > 0) {
    std::cout << detail::usage(argv[0], defaults);
    return 0;
  }
  try {
    struct sigaction action = {};
    action.sa_handler = [](int /*signal*/) { detail::stop_requested = 1; };
    action.sa_flags = SA_RESTART;
    for (const int signal : {SIGTERM, SIGINT}) sigaction(signal, &action, nullptr);

    Worker worker(std::move(catalog), detail::parse_options(arguments, defaults));
    std::cout << "listening on " << worker.address() << std::endl;
    worker.run([] { return detail::stop_requested != 0; });
    return 0;
  } catch (const std::invalid_argument& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 2;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}

}  // namespace zmqvec
