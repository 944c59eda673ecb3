// A worker's key folder (protocol section 8).
#pragma once

#include <zmq.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <set>
#include <stdexcept>
#include <string>

namespace zmqvec::detail {

/// Keys are held as their 40 characters of Z85.
class Keys {
 public:
  /// Throws `std::runtime_error` unless the folder has a key pair and admits someone.
  explicit Keys(const std::filesystem::path& folder) : authorized_(folder / "authorized") {
    const std::filesystem::path file = folder / "server.key_secret";
    secret_ = read(file, "secret-key");
    std::array<char, 41> derived{};
    if (secret_.empty() || zmq_curve_public(derived.data(), secret_.c_str()) != 0 ||
        read(file, "public-key") != derived.data()) {
      throw std::runtime_error("cannot read a key pair from " + file.string() +
                               "; `zmqvec keygen` makes one");
    }
    reload();
    if (clients_.empty())
      throw std::runtime_error("no client's key is in " + (authorized_ / "*.key").string());
  }

  const std::string& secret() const { return secret_; }
  bool admits(const std::string& key) const { return clients_.count(key) > 0; }

  /// Reads the allow-list again. What cannot be read admits nobody.
  void reload() {
    clients_.clear();
    std::error_code error;
    std::filesystem::directory_iterator entry(authorized_, error);
    for (; !error && entry != std::filesystem::directory_iterator(); entry.increment(error)) {
      if (entry->path().extension() != ".key") continue;
      if (const std::string key = read(entry->path(), "public-key"); !key.empty()) clients_.insert(key);
    }
  }

 private:
  /// The key on a certificate's line `name = "..."`, or an empty string.
  static std::string read(const std::filesystem::path& file, const std::string& name) {
    std::error_code error;
    if (!std::filesystem::is_regular_file(file, error)) return "";
    std::ifstream lines(file);
    for (std::string line; std::getline(lines, line);) {
      line.erase(0, line.find_first_not_of(" \t"));
      const std::size_t start = line.find('"');
      if (line.rfind(name, 0) != 0 || start == std::string::npos || line.rfind('"') != start + 41) continue;
      std::string key = line.substr(start + 1, 40);
      std::array<std::uint8_t, 32> bytes{};
      if (key.find_first_not_of(z85) == std::string::npos && zmq_z85_decode(bytes.data(), key.c_str()))
        return key;
    }
    return "";
  }

  static constexpr const char* z85 =
      "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#";

  std::filesystem::path authorized_;
  std::string secret_;
  std::set<std::string> clients_;
};

}  // namespace zmqvec::detail
