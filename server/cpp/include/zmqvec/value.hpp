// Any value that a message can hold (protocol section 2), and the error that a bad one raises.
#pragma once

#include <cmath>
#include <string_view>
#include <variant>

#include "zmqvec/array.hpp"

namespace zmqvec {

/// A failed request. `code` is one of protocol section 6.
struct Error : std::runtime_error {
  Error(const char* code, const std::string& message) : std::runtime_error(message), code(code) {}
  const char* code;
};

/// A peer's text, cut to a length that suits an error message.
inline std::string quote(std::string_view text) { return "'" + std::string(text.substr(0, 80)) + "'"; }

class Value;
using List = std::vector<Value>;

struct Binary {
  std::string bytes;
};

struct Tuple {
  List items;
};

/// A number that keeps its dtype: an array with no dimensions.
struct Scalar {
  Array array;
};

/// An extension that is malformed or that this library does not read. It is an error only when used.
struct Undecoded {
  std::string reason;
};

/// Entries in the order in which they were added.
struct Map {
  List keys;
  List values;

  Map() = default;
  Map(std::initializer_list<std::pair<std::string, Value>> entries);

  /// The value of `key`, or nil if there is none.
  const Value& operator[](std::string_view key) const;
  void set(std::string_view key, Value value);
  bool empty() const;
};

class Value {
 public:
  Value() = default;
  Value(const char* text) : data_(std::string(text)) {}
  Value(std::string text) : data_(std::move(text)) {}
  Value(Binary binary) : data_(std::move(binary)) {}
  Value(List list) : data_(std::move(list)) {}
  Value(Tuple tuple) : data_(std::move(tuple)) {}
  Value(Map map) : data_(std::move(map)) {}
  Value(Array array) : data_(std::move(array)) {}
  Value(Scalar scalar) : data_(std::move(scalar)) {}
  Value(Undecoded undecoded) : data_(std::move(undecoded)) {}

  /// An integer is held as `std::int64_t` if it is negative, and as `std::uint64_t` if not.
  template <class T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0>
  Value(T number) {
    if constexpr (std::is_same_v<T, bool>) {
      data_.emplace<bool>(number);
    } else if constexpr (std::is_floating_point_v<T>) {
      data_.emplace<double>(number);
    } else if (std::is_unsigned_v<T> || static_cast<std::int64_t>(number) >= 0) {
      data_.emplace<std::uint64_t>(number);
    } else {
      data_.emplace<std::int64_t>(number);
    }
  }

  template <class T>
  static Value list_of(const std::vector<T>& items) {
    return List(items.begin(), items.end());
  }

  bool is_nil() const { return data_.index() == 0; }

  /// The value if it is held as a `T`, or else null.
  template <class T>
  const T* get() const {
    return std::get_if<T>(&data_);
  }

  template <class T>
  T* get() {
    return std::get_if<T>(&data_);
  }

  template <class Visitor>
  void visit(Visitor&& visitor) const {
    std::visit(std::forward<Visitor>(visitor), data_);
  }

  // Each of these throws `bad_request` for another type. `name` says in the message which value it was.

  const std::string& as_string(std::string_view name) const { return as<std::string>(name, "a string"); }
  const Map& as_map(std::string_view name) const { return as<Map>(name, "a map"); }
  const Array& as_array(std::string_view name) const { return as<Array>(name, "an array"); }
  bool as_bool(std::string_view name) const { return plain().as<bool>(name, "a boolean"); }

  const List& as_list(std::string_view name) const {
    const auto* tuple = get<Tuple>();
    return tuple ? tuple->items : as<List>(name, "a list");
  }

  const List& as_list(std::string_view name, std::size_t size) const {
    const List& list = as_list(name);
    if (list.size() != size) refuse(name, "a list of " + std::to_string(size));
    return list;
  }

  std::uint64_t as_unsigned(std::string_view name, std::uint64_t low = 0,
                            std::uint64_t high = UINT64_MAX) const {
    const Value value = plain();
    const auto* number = value.get<std::uint64_t>();
    if (!number || *number < low || *number > high) {
      refuse(name, "an integer from " + std::to_string(low) + " to " + std::to_string(high));
    }
    return *number;
  }

  double as_number(std::string_view name) const {
    const Value value = plain();
    if (const auto* number = value.get<std::uint64_t>()) return static_cast<double>(*number);
    if (const auto* number = value.get<std::int64_t>()) return static_cast<double>(*number);
    return value.as<double>(name, "a number");
  }

  /// Throws `bad_request` if anything inside is `Undecoded`.
  void require_decoded(std::string_view name) const {
    if (get<Undecoded>()) refuse(name, "made of values that this worker reads");
    if (const auto* map = get<Map>()) {
      for (const Value& key : map->keys) key.require_decoded(name);
      for (const Value& value : map->values) value.require_decoded(name);
    } else if (get<List>() || get<Tuple>()) {
      for (const Value& item : as_list(name)) item.require_decoded(name);
    }
  }

  [[noreturn]] void refuse(std::string_view name, const std::string& expected) const {
    throw Error("bad_request", std::string(name) + " must be " + expected + ", got " + summary());
  }

 private:
  template <class T>
  const T& as(std::string_view name, const char* expected) const {
    const T* value = get<T>();
    if (!value) refuse(name, expected);
    return *value;
  }

  /// A scalar as the plain number that it holds; anything else as it is.
  Value plain() const {
    const auto* scalar = get<Scalar>();
    if (!scalar || scalar->array.dtype.kind == 'c') return *this;
    const Array& array = scalar->array;
    const DType dtype = array.dtype;
    if (dtype == DType::of<float>()) return array.items<float>()[0];
    if (dtype == DType::of<double>()) return array.items<double>()[0];
    std::uint64_t bits = 0;
    std::memcpy(&bits, array.data.data(), dtype.size);
    if (dtype.kind == 'b') return bits != 0;
    if (dtype.kind == 'u') return bits;
    if (dtype.kind == 'f') return half(static_cast<int>(bits));
    const std::uint64_t sign = std::uint64_t{1} << (dtype.size * 8 - 1);
    return static_cast<std::int64_t>((bits ^ sign) - sign);
  }

  static double half(int bits) {
    const int exponent = (bits >> 10) & 31;
    const int fraction = bits & 1023;
    double size = exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(fraction + 1024, exponent - 25);
    if (exponent == 31) size = fraction == 0 ? HUGE_VAL : std::nan("");
    return bits >> 15 == 0 ? size : -size;
  }

  std::string summary() const {
    if (const auto* flag = get<bool>()) return *flag ? "true" : "false";
    if (const auto* number = get<std::int64_t>()) return std::to_string(*number);
    if (const auto* number = get<std::uint64_t>()) return std::to_string(*number);
    if (const auto* number = get<double>()) return std::to_string(*number);
    if (const auto* text = get<std::string>()) return quote(*text);
    if (const auto* binary = get<Binary>()) return std::to_string(binary->bytes.size()) + " bytes";
    if (const auto* list = get<List>()) return "a list of " + std::to_string(list->size());
    if (const auto* tuple = get<Tuple>()) return "a tuple of " + std::to_string(tuple->items.size());
    if (const auto* map = get<Map>()) return "a map of " + std::to_string(map->keys.size());
    if (const auto* array = get<Array>()) return describe(array->dtype, array->shape);
    if (const auto* scalar = get<Scalar>()) return "a scalar of " + scalar->array.dtype.name();
    if (const auto* undecoded = get<Undecoded>()) return undecoded->reason;
    return "nothing";
  }

  std::variant<std::monostate, bool, std::int64_t, std::uint64_t, double, std::string, Binary, List, Tuple,
               Map, Array, Scalar, Undecoded>
      data_;
};

inline Map::Map(std::initializer_list<std::pair<std::string, Value>> entries) {
  for (const auto& [key, value] : entries) set(key, value);
}

inline const Value& Map::operator[](std::string_view key) const {
  static const Value nil;
  for (std::size_t i = keys.size(); i-- > 0;) {  // Of repeated keys the last counts, as in Python.
    const auto* text = keys[i].get<std::string>();
    if (text && *text == key) return values[i];
  }
  return nil;
}

inline void Map::set(std::string_view key, Value value) {
  for (std::size_t i = keys.size(); i-- > 0;) {
    const auto* text = keys[i].get<std::string>();
    if (text && *text == key) {
      values[i] = std::move(value);
      return;
    }
  }
  keys.emplace_back(std::string(key));
  values.push_back(std::move(value));
}

inline bool Map::empty() const { return keys.empty(); }

}  // namespace zmqvec
