// Dtypes and n-dimensional arrays (protocol section 2.1).
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "arrays are copied to the wire as they are");

namespace zmqvec {

using Shape = std::vector<std::uint32_t>;

struct DType {
  char kind;
  std::uint8_t size;

  template <class T>
  static constexpr DType of() {
    static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8, "an item is a bool, integer, float or double");
    constexpr char integer = std::is_signed_v<T> ? 'i' : 'u';
    constexpr char number = std::is_floating_point_v<T> ? 'f' : integer;
    return {std::is_same_v<T, bool> ? 'b' : number, sizeof(T)};
  }

  /// NumPy's name, or an empty string if the protocol has no such dtype.
  std::string name() const {
    const bool word = size == 2 || size == 4 || size == 8;
    const std::string bits = std::to_string(size * 8);
    if (kind == 'b' && size == 1) return "bool";
    if (kind == 'i' && (word || size == 1)) return "int" + bits;
    if (kind == 'u' && (word || size == 1)) return "uint" + bits;
    if (kind == 'f' && word) return "float" + bits;
    if (kind == 'c' && (size == 8 || size == 16)) return "complex" + bits;
    return "";
  }

  bool operator==(DType other) const { return kind == other.kind && size == other.size; }
  bool operator!=(DType other) const { return !(*this == other); }
};

/// The size of an array's data. It saturates, so that no shape can wrap around to a small size.
inline std::size_t byte_size(DType dtype, const Shape& shape) {
  std::size_t total = dtype.size;
  for (const std::uint32_t size : shape) {
    if (__builtin_mul_overflow(total, size, &total)) total = std::numeric_limits<std::size_t>::max();
  }
  return total;
}

/// For messages: "float32[2, 4]".
inline std::string describe(DType dtype, const Shape& shape) {
  std::string sizes;
  for (const std::uint32_t size : shape) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
  return dtype.name() + "[" + sizes + "]";
}

/// Items that someone else owns. Indexing is checked.
template <class T>
class Span {
 public:
  Span(T* first, std::size_t size) : first_(first), size_(size) {}

  T& operator[](std::size_t index) const {
    if (index >= size_) {
      throw std::out_of_range("index " + std::to_string(index) + " in " + std::to_string(size_) + " items");
    }
    return first_[index];
  }
  std::size_t size() const { return size_; }
  T* begin() const { return first_; }
  T* end() const { return first_ + size_; }

 private:
  T* first_;
  std::size_t size_;
};

/// Row-major items. `data` always holds `byte_size(dtype, shape)` bytes.
struct Array {
  DType dtype = DType::of<std::uint8_t>();
  Shape shape = {0};
  std::vector<char> data;

  static Array zeros(DType dtype, const Shape& shape) {
    return {dtype, shape, std::vector<char>(byte_size(dtype, shape))};
  }

  template <class T>
  static Array zeros(const Shape& shape) {
    return zeros(DType::of<T>(), shape);
  }

  template <class T>
  static Array of(const std::vector<T>& items, const Shape& shape) {
    Array array = zeros<T>(shape);
    const Span<T> target = array.items<T>();
    if (target.size() != items.size()) {
      throw std::invalid_argument(std::to_string(items.size()) + " items do not fill " +
                                  describe(array.dtype, shape));
    }
    std::copy(items.begin(), items.end(), target.begin());
    return array;
  }

  template <class T>
  static Array of(const std::vector<T>& items) {
    return of(items, {static_cast<std::uint32_t>(items.size())});
  }

  /// All items. Throws unless `T` is the dtype.
  template <class T>
  Span<T> items() {
    require<T>();
    return {reinterpret_cast<T*>(data.data()), data.size() / sizeof(T)};
  }

  template <class T>
  Span<const T> items() const {
    require<T>();
    return {reinterpret_cast<const T*>(data.data()), data.size() / sizeof(T)};
  }

 private:
  template <class T>
  void require() const {
    if (dtype != DType::of<T>()) {
      throw std::invalid_argument("asked for " + DType::of<T>().name() + " items, but they are " +
                                  dtype.name());
    }
  }
};

}  // namespace zmqvec
