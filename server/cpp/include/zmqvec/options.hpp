// A worker's settings, and its command line.
#pragma once

#include <charconv>
#include <cmath>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

namespace zmqvec {

struct Options {
  std::string bind = "tcp://127.0.0.1:5555";
  std::string keys;
  bool insecure = false;
  std::size_t num_envs = 16;
  std::size_t max_envs = 65536;
  std::size_t max_batches = 256;
  double lease = 60;
};

namespace detail {

inline std::string usage(const std::string& program, const Options& defaults) {
  using std::to_string;
  std::string text = "Usage: " + program + " (--keys DIR | --insecure) [OPTIONS]\n\n";
  text += "Run a zmqvec worker until SIGTERM or SIGINT.\n\n";
  text += "  --bind ADDR       tcp://HOST:PORT; port 0 or * picks one [" + defaults.bind + "]\n";
  text += "  --keys DIR        Encrypt, and admit only the clients in DIR/authorized\n";
  text += "  --insecure        Without --keys: serve anyone who can reach the port\n";
  text +=
      "  --num-envs N      What a client gets if it names no number [" + to_string(defaults.num_envs) + "]\n";
  text +=
      "  --max-envs N      The most envs of all clients together [" + to_string(defaults.max_envs) + "]\n";
  text += "  --max-batches N   The most batches of all clients together [" + to_string(defaults.max_batches) +
          "]\n";
  text += "  --lease SECONDS   How long a silent client keeps its room [" +
          to_string(std::lround(defaults.lease)) + "]\n";
  return text;
}

inline std::size_t parse_count(const std::string& what, const std::string& text, std::size_t low,
                               std::size_t high) {
  std::size_t count = 0;
  const char* last = text.data() + text.size();
  const auto [end, error] = std::from_chars(text.data(), last, count);
  if (error != std::errc() || end != last || count < low || count > high) {
    throw std::invalid_argument(what + " must be an integer from " + std::to_string(low) + " to " +
                                std::to_string(high) + ", got '" + text + "'");
  }
  return count;
}

inline double parse_seconds(const std::string& what, const std::string& text) {
  char* end = nullptr;
  const double seconds = std::strtod(text.c_str(), &end);
  if (*end != '\0' || !std::isfinite(seconds) || seconds <= 0) {
    throw std::invalid_argument(what + " must be a positive number of seconds, got '" + text + "'");
  }
  return seconds;
}

/// Applies `--flag value` and `--flag=value` to `options`. Throws `std::invalid_argument`.
inline Options parse_options(const std::vector<std::string>& arguments, Options options) {
  constexpr std::size_t most = 500000;  // A seed and a map of options for each env must fit in `max_values`.
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const std::string& argument = arguments[i];
    const std::string flag = argument.substr(0, argument.find('='));
    const auto value = [&] {
      std::string text;
      if (flag != argument) {
        text = argument.substr(flag.size() + 1);
      } else if (i + 1 < arguments.size()) {
        text = arguments[++i];
      }
      // Were it accepted, `--keys "$UNSET"` would quietly run without keys.
      if (text.empty()) throw std::invalid_argument(flag + " needs a value");
      return text;
    };
    if (argument == "--insecure") {
      options.insecure = true;
    } else if (flag == "--bind") {
      options.bind = value();
    } else if (flag == "--keys") {
      options.keys = value();
    } else if (flag == "--num-envs") {
      options.num_envs = parse_count(flag, value(), 1, most);
    } else if (flag == "--max-envs") {
      options.max_envs = parse_count(flag, value(), 1, most);
    } else if (flag == "--max-batches") {
      options.max_batches = parse_count(flag, value(), 1, most);
    } else if (flag == "--lease") {
      options.lease = parse_seconds(flag, value());
    } else {
      throw std::invalid_argument("no such option: " + argument + "; see --help");
    }
  }
  return options;
}

/// The ZeroMQ endpoint to bind. Throws `std::invalid_argument` if it is malformed, or open to all by
/// accident.
inline std::string endpoint(const Options& options) {
  const std::string scheme = "tcp://";
  const std::string rest = options.bind.substr(options.bind.rfind(scheme, 0) == 0 ? scheme.size() : 0);
  const std::size_t colon = rest.rfind(':');
  if (colon == std::string::npos || colon == 0 || rest.find('/') != std::string::npos) {
    throw std::invalid_argument("--bind must be tcp://HOST:PORT, got '" + options.bind + "'");
  }
  const std::string host = rest.substr(0, colon) == "localhost" ? "127.0.0.1" : rest.substr(0, colon);
  const std::string port = rest.substr(colon + 1);
  const bool any_port = port == "*" || parse_count("the port", port, 0, 65535) == 0;
  if (options.keys.empty() && !options.insecure) {
    throw std::invalid_argument(
        "pass --keys DIR, a folder from `zmqvec keygen DIR`; or --insecure, to serve anyone who can reach "
        "the port, which on loopback is every user of this machine");
  }
  return scheme + host + ":" + (any_port ? "*" : port);
}

}  // namespace detail
}  // namespace zmqvec
