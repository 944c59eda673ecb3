// Messages as bytes (protocol sections 1, 2 and 7.1).
//
// Decoding trusts nothing: it allocates only for bytes that arrived and for values within the limits.
#pragma once

#include <msgpack.hpp>
#include <optional>
#include <zmq.hpp>

#include "zmqvec/value.hpp"

namespace zmqvec {

/// A header, then its raw frames.
using Frames = std::vector<zmq::message_t>;

constexpr std::size_t max_message_bytes = std::size_t{1} << 28;
constexpr std::size_t max_frames = 1024;
constexpr std::size_t max_depth = 64;
constexpr std::size_t max_values = std::size_t{1} << 20;

/// What a client asked of a batch's replies.
struct ReplyFormat {
  bool frames = false;
  std::size_t max_bytes = max_message_bytes;
};

namespace detail {

enum ExtensionCode : std::int8_t { array_code = 1, framed_code = 2, scalar_code = 3, tuple_code = 4 };

inline bool is_utf8(std::string_view text) {
  for (std::size_t i = 0; i < text.size();) {
    const auto lead = static_cast<unsigned char>(text[i++]);
    if (lead < 0x80) continue;
    if (lead < 0xc2 || lead > 0xf4) return false;
    const int tail = lead < 0xe0 ? 1 : (lead < 0xf0 ? 2 : 3);
    std::uint32_t point = lead & (0x3fU >> tail);
    for (int read = 0; read < tail; ++read, ++i) {
      if (i == text.size() || (text[i] & 0xc0) != 0x80) return false;
      point = point << 6 | (text[i] & 0x3f);
    }
    const bool overlong = (tail == 2 && point < 0x800) || (tail == 3 && point < 0x10000);
    if (overlong || point > 0x10ffff || (point >= 0xd800 && point < 0xe000)) return false;
  }
  return true;
}

/// Counts a message's containers against the limits, and throws `code` past them.
struct Budget {
  const char* code;
  std::size_t depth = 0;
  std::size_t values = 0;

  void enter(std::size_t size) {
    values += size;
    if (++depth > max_depth) throw Error(code, "nested deeper than " + std::to_string(max_depth) + " levels");
    if (values > max_values) throw Error(code, "more than " + std::to_string(max_values) + " values");
  }
  void leave() { --depth; }
};

/// Builds one `Value` from msgpack's events. A tuple's payload gets a parser of its own.
class Parser : public msgpack::null_visitor {
 public:
  Parser(const Frames& frames, std::vector<bool>& used, Budget& budget)
      : frames_(frames), used_(used), budget_(budget) {}

  /// Nothing, unless `bytes` are exactly one msgpack value.
  std::optional<Value> parse(std::string_view bytes) {
    std::size_t offset = 0;
    const bool whole = msgpack::parse(bytes.data(), bytes.size(), offset, *this) && offset == bytes.size();
    return whole ? std::optional(std::move(result_)) : std::nullopt;
  }

  /// After a failure, the outermost map's entries that were read in full.
  Map salvage() {
    if (open_.empty()) return result_.get<Map>() ? *result_.get<Map>() : Map();
    Map map = std::move(open_.front().entries);
    map.keys.resize(open_.front().is_map ? map.values.size() : 0);
    return map;
  }

  bool visit_nil() { return add({}); }
  bool visit_boolean(bool value) { return add(value); }
  bool visit_positive_integer(std::uint64_t value) { return add(value); }
  bool visit_negative_integer(std::int64_t value) { return add(value); }
  bool visit_float32(float value) { return add(value); }
  bool visit_float64(double value) { return add(value); }
  bool visit_bin(const char* data, std::uint32_t size) { return add(Binary{std::string(data, data + size)}); }
  bool start_array(std::uint32_t size) { return start(size, false); }
  bool start_map(std::uint32_t size) { return start(size, true); }
  bool end_array() { return end(); }
  bool end_map() { return end(); }

  bool visit_str(const char* data, std::uint32_t size) {
    std::string text(data, data + size);
    return is_utf8(text) && add(std::move(text));
  }

  bool visit_ext(const char* data, std::uint32_t size) {
    const auto code = static_cast<std::int8_t>(data[0]);
    const std::string_view payload(data + 1, size - 1);
    if (code == tuple_code) return add(tuple(payload));
    if (code < array_code || code > scalar_code) return add(Undecoded{"extension " + std::to_string(code)});
    try {
      return code == scalar_code ? add(Scalar{array(code, payload)}) : add(array(code, payload));
    } catch (const std::invalid_argument& error) {
      return add(Undecoded{error.what()});
    }
  }

 private:
  struct Container {
    bool is_map;
    Map entries;  // A list uses only the values.
  };

  bool add(Value value) {
    if (open_.empty()) {
      result_ = std::move(value);
      return true;
    }
    Map& entries = open_.back().entries;
    const bool is_key = open_.back().is_map && entries.keys.size() == entries.values.size();
    (is_key ? entries.keys : entries.values).push_back(std::move(value));
    return true;
  }

  bool start(std::uint32_t size, bool is_map) {
    budget_.enter(size);
    open_.push_back({is_map, {}});
    return true;
  }

  bool end() {
    budget_.leave();
    Container done = std::move(open_.back());
    open_.pop_back();
    return done.is_map ? add(std::move(done.entries)) : add(std::move(done.entries.values));
  }

  Value tuple(std::string_view payload) {
    // The first byte is checked because only a list counts as depth, which is what bounds this recursion.
    const int first = payload.empty() ? 0 : static_cast<unsigned char>(payload[0]);
    if ((first & 0xf0) != 0x90 && first != 0xdc && first != 0xdd)
      return Undecoded{"a tuple that holds no list"};
    const std::size_t depth = budget_.depth;
    std::optional<Value> list = Parser(frames_, used_, budget_).parse(payload);
    budget_.depth = depth;
    if (!list) return Undecoded{"a tuple that is not valid msgpack"};
    return Tuple{std::move(*list->get<List>())};
  }

  template <class T>
  static T take(std::string_view& bytes) {
    if (bytes.size() < sizeof(T)) throw std::invalid_argument("an array whose head is cut short");
    T number;
    std::memcpy(&number, bytes.data(), sizeof(T));
    bytes.remove_prefix(sizeof(T));
    return number;
  }

  Array array(std::int8_t code, std::string_view bytes) {
    const DType dtype{take<char>(bytes), take<std::uint8_t>(bytes)};
    if (dtype.name().empty()) throw std::invalid_argument("an array of an unknown dtype");
    Shape shape(code == scalar_code ? 0 : take<std::uint8_t>(bytes));
    if (shape.size() > 32) throw std::invalid_argument("an array of more than 32 dimensions");
    for (std::uint32_t& size : shape) size = take<std::uint32_t>(bytes);
    if (code == framed_code) bytes = frame(bytes);
    if (bytes.size() != byte_size(dtype, shape)) {
      throw std::invalid_argument(describe(dtype, shape) + " with " + std::to_string(bytes.size()) +
                                  " bytes");
    }
    if (dtype.kind == 'b' && bytes.find_first_not_of(std::string_view("\0\1", 2)) != std::string_view::npos) {
      throw std::invalid_argument("a bool that is neither 0 nor 1");
    }
    return {dtype, std::move(shape), {bytes.begin(), bytes.end()}};
  }

  std::string_view frame(std::string_view bytes) {
    const std::size_t index = std::size_t{take<std::uint32_t>(bytes)} + 1;
    if (take<std::uint8_t>(bytes) != 0) throw std::invalid_argument("a compressed frame");
    if (!bytes.empty()) throw std::invalid_argument("an array with both a frame and data");
    if (index >= frames_.size() || frames_[index].empty() || used_[index]) {
      throw std::invalid_argument("an array whose frame is missing, empty or taken");
    }
    used_[index] = true;
    return frames_[index].to_string_view();
  }

  const Frames& frames_;
  std::vector<bool>& used_;
  Budget& budget_;
  std::vector<Container> open_;
  Value result_;
};

/// Writes values to `header`, and large arrays to `frames` unless that is null.
class Writer {
 public:
  Writer(msgpack::sbuffer& header, Frames* frames, Budget& budget)
      : packer_(header), frames_(frames), budget_(budget) {}

  void operator()(std::monostate /*nil*/) { packer_.pack_nil(); }
  void operator()(bool value) { packer_.pack(value); }
  void operator()(std::int64_t value) { packer_.pack_int64(value); }
  void operator()(std::uint64_t value) { packer_.pack_uint64(value); }
  void operator()(const Undecoded& value) { throw Error("bad_request", "cannot send " + value.reason); }

  void operator()(double value) {
    // By hand, because msgpack's own `pack_double` writes 1.0 as an integer.
    std::uint64_t bits = 0;
    std::memcpy(&bits, &value, sizeof bits);
    bits = __builtin_bswap64(bits);
    std::string bytes = "\xcb";
    put(bytes, bits);
    raw(bytes);
  }

  void operator()(std::string text) {
    if (!is_utf8(text)) {  // One bad byte would make the whole reply unreadable.
      std::replace_if(
          text.begin(), text.end(), [](char byte) { return (byte & 0x80) != 0; }, '?');
    }
    packer_.pack_str(fitting(text.size()));
    raw(text);
  }

  void operator()(const Binary& binary) {
    packer_.pack_bin(fitting(binary.bytes.size()));
    raw(binary.bytes);
  }

  void operator()(const List& list) {
    budget_.enter(list.size());
    packer_.pack_array(fitting(list.size()));
    for (const Value& item : list) item.visit(*this);
    budget_.leave();
  }

  void operator()(const Map& map) {
    budget_.enter(map.keys.size());
    packer_.pack_map(fitting(map.keys.size()));
    for (std::size_t i = 0; i < map.keys.size(); ++i) {
      map.keys[i].visit(*this);
      map.values[i].visit(*this);
    }
    budget_.leave();
  }

  void operator()(const Tuple& tuple) {
    msgpack::sbuffer payload(64);
    Writer(payload, frames_, budget_)(tuple.items);
    extension(tuple_code, {}, {payload.data(), payload.size()});
  }

  void operator()(const Scalar& scalar) {
    const Array& array = scalar.array;
    const std::string head{array.dtype.kind, static_cast<char>(array.dtype.size)};
    extension(scalar_code, head, {array.data.data(), array.data.size()});
  }

  void operator()(const Array& array) {
    constexpr std::size_t frame_from = std::size_t{1}
                                       << 16;  // Below this, one more frame costs more than a copy.
    std::string head{array.dtype.kind, static_cast<char>(array.dtype.size),
                     static_cast<char>(array.shape.size())};
    for (const std::uint32_t size : array.shape) put(head, size);
    if (!frames_ || array.data.size() < frame_from || frames_->size() > max_frames) {
      extension(array_code, head, {array.data.data(), array.data.size()});
      return;
    }
    put(head, static_cast<std::uint32_t>(frames_->size() - 1));
    put(head, std::uint8_t{0});
    frames_->emplace_back(array.data.data(), fitting(array.data.size()));
    extension(framed_code, head, {});
  }

 private:
  template <class T>
  static void put(std::string& bytes, T number) {
    bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
  }

  static std::uint32_t fitting(std::size_t size) {
    if (size > max_message_bytes)
      throw Error("too_large", "one value has " + std::to_string(size) + " bytes");
    return static_cast<std::uint32_t>(size);
  }

  void raw(std::string_view bytes) {
    if (!bytes.empty()) packer_.pack_bin_body(bytes.data(), fitting(bytes.size()));
  }

  void extension(std::int8_t code, std::string_view head, std::string_view data) {
    packer_.pack_ext(fitting(head.size() + data.size()), code);
    raw(head);
    raw(data);
  }

  msgpack::packer<msgpack::sbuffer> packer_;
  Frames* frames_;
  Budget& budget_;
};

inline void require_size(const Frames& frames, std::size_t limit, const char* code) {
  std::size_t total = 0;
  for (const zmq::message_t& frame : frames) total += frame.size();
  if (total > limit) {
    throw Error(code,
                "the message has " + std::to_string(total) + " bytes; the limit is " + std::to_string(limit));
  }
}

}  // namespace detail

/// Reads a message into `header`. Throws `bad_message`, and then `header` has the entries that could be read.
inline void decode(const Frames& frames, Map& header) {
  if (frames.empty() || frames[0].empty()) throw Error("bad_message", "the message has no header");
  std::vector<bool> used(frames.size());
  detail::Budget budget{"bad_message"};
  detail::Parser parser(frames, used, budget);
  try {
    std::optional<Value> value = parser.parse(frames[0].to_string_view());
    if (!value || !value->get<Map>()) throw Error("bad_message", "the header is not one msgpack map");
    header = std::move(*value->get<Map>());
  } catch (const Error&) {
    header = parser.salvage();
    throw;
  }
  if (frames.size() - 1 > max_frames)
    throw Error("bad_message", "more than " + std::to_string(max_frames) + " frames");
  detail::require_size(frames, max_message_bytes, "bad_message");
}

/// Throws `too_large` if the message would pass a limit.
inline Frames encode(const Map& header, ReplyFormat format = {}) {
  Frames frames(1);
  msgpack::sbuffer bytes;
  detail::Budget budget{"too_large"};
  detail::Writer(bytes, format.frames ? &frames : nullptr, budget)(header);
  frames[0].rebuild(bytes.data(), bytes.size());
  detail::require_size(frames, format.max_bytes, "too_large");
  return frames;
}

}  // namespace zmqvec
