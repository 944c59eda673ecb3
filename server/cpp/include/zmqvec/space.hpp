// Spaces whose values have a fixed shape, and columns of those values (protocol section 3).
#pragma once

#include "zmqvec/value.hpp"

namespace zmqvec {

/// The factories throw `std::invalid_argument` for a space that Gymnasium would refuse.
class Space {
 public:
  /// A box with the same bounds everywhere.
  template <class T>
  static Space box(T low, T high, const Shape& shape) {
    return box_of<T>(Array::of<T>({low}, {}), Array::of<T>({high}, {}), shape);
  }

  /// A box of one dimension, with bounds for each item.
  template <class T>
  static Space box(const std::vector<T>& low, const std::vector<T>& high) {
    return box_of<T>(Array::of(low), Array::of(high), {static_cast<std::uint32_t>(low.size())});
  }

  /// Values are `std::int64_t`.
  static Space discrete(std::int64_t n, std::int64_t start = 0) {
    require(n > 0, "a Discrete space needs n > 0");
    Map description{{"type", "Discrete"}, {"n", n}};
    if (start != 0) description.set("start", start);
    return {std::move(description), DType::of<std::int64_t>(), {}};
  }

  /// Values are `std::int64_t`.
  static Space multi_discrete(const std::vector<std::int64_t>& nvec) {
    for (const std::int64_t n : nvec) require(n > 0, "a MultiDiscrete space needs every n > 0");
    const Array sizes = Array::of(nvec);
    return {{{"type", "MultiDiscrete"}, {"nvec", sizes}}, sizes.dtype, sizes.shape};
  }

  /// Values are `std::int8_t`.
  static Space multi_binary(std::uint32_t n) {
    require(n > 0, "a MultiBinary space needs n > 0");
    return {{{"type", "MultiBinary"}, {"n", n}}, DType::of<std::int8_t>(), {n}};
  }

  static Space tuple(const std::vector<Space>& spaces) {
    List descriptions;
    for (const Space& space : spaces) descriptions.emplace_back(space.description_);
    Space result(Kind::tuple, {{"type", "Tuple"}, {"spaces", descriptions}});
    result.parts_ = spaces;
    return result;
  }

  static Space dict(const std::vector<std::pair<std::string, Space>>& spaces) {
    Space result(Kind::dict, {{"type", "Dict"}});
    List pairs;
    for (const auto& [key, space] : spaces) {
      require(std::count(result.keys_.begin(), result.keys_.end(), key) == 0,
              "a Dict space's keys must differ");
      pairs.emplace_back(List{key, space.description_});
      result.keys_.push_back(key);
      result.parts_.push_back(space);
    }
    result.description_.set("spaces", pairs);
    return result;
  }

  const Map& description() const { return description_; }

 private:
  friend class Columns;
  friend class Row;
  enum class Kind { array, tuple, dict };

  Space(Kind kind, Map description) : kind_(kind), description_(std::move(description)) {}
  Space(Map description, DType dtype, Shape shape)
      : kind_(Kind::array), description_(std::move(description)), dtype_(dtype), shape_(std::move(shape)) {}

  static void require(bool holds, const char* message) {
    if (!holds) throw std::invalid_argument(message);
  }

  template <class T>
  static Space box_of(const Array& low, const Array& high, const Shape& shape) {
    require(low.shape == high.shape, "a Box needs as many low bounds as high bounds");
    require(shape.size() < 32, "a Box has at most 31 dimensions");
    for (std::size_t i = 0; i < low.items<T>().size(); ++i) {
      require(low.items<T>()[i] <= high.items<T>()[i], "a Box needs low <= high");
    }
    Map description{{"type", "Box"},
                    {"dtype", low.dtype.name()},
                    {"shape", Value::list_of(shape)},
                    {"low", low},
                    {"high", high}};
    return {std::move(description), low.dtype, shape};
  }

  Kind kind_;
  Map description_;
  DType dtype_{};
  Shape shape_;
  std::vector<std::string> keys_;
  std::vector<Space> parts_;
};

/// Some values of a space, as one array per leaf. The space must outlive them.
class Columns {
 public:
  /// Zeros.
  Columns(const Space& space, std::size_t rows) : Columns(space) {
    if (is_array()) array_ = Array::zeros(space.dtype_, shape_for(rows));
    for (const Space& part : space.parts_) parts_.emplace_back(part, rows);
  }

  /// A request's columns. Throws `bad_request` unless they fit the space exactly.
  Columns(const Space& space, std::size_t rows, const Value& value, const std::string& name)
      : Columns(space) {
    const std::size_t size = space.parts_.size();
    if (is_array()) {
      const auto* array = value.get<Array>();
      if (!array || array->dtype != space.dtype_ || array->shape != shape_for(rows)) {
        value.refuse(name, "the array " + describe(space.dtype_, shape_for(rows)));
      }
      array_ = *array;
    }
    for (std::size_t i = 0; i < size; ++i) {
      const bool is_dict = space.kind_ == Space::Kind::dict;
      const Value& part = is_dict ? value.as_map(name)[space.keys_[i]] : value.as_list(name, size)[i];
      const std::string index = is_dict ? quote(space.keys_[i]) : std::to_string(i);
      parts_.emplace_back(space.parts_[i], rows, part,
                          std::string(name).append("[").append(index).append("]"));
    }
  }

  std::size_t row_bytes() const {
    std::size_t total = row_bytes_;
    for (const Columns& part : parts_) total += part.row_bytes();
    return total;
  }

  /// These rows, as columns for a reply.
  Value gather(const std::vector<std::size_t>& rows) const {
    if (!is_array()) return combine(false, [&](const Columns& part) { return part.gather(rows); });
    Array result = Array::zeros(array_.dtype, shape_for(rows.size()));
    char* target = result.data.data();
    for (const std::size_t row : rows) target = std::copy_n(bytes_of(row), row_bytes_, target);
    return result;
  }

  /// One row, as a value of the space.
  Value value_of(std::size_t row) const {
    if (!is_array()) return combine(true, [&](const Columns& part) { return part.value_of(row); });
    Array array{array_.dtype, space_->shape_, {bytes_of(row), bytes_of(row + 1)}};
    if (space_->description_["type"].as_string("type") == "Discrete") return Scalar{std::move(array)};
    return array;
  }

 private:
  friend class Row;

  explicit Columns(const Space& space) : space_(&space), row_bytes_(byte_size(space.dtype_, space.shape_)) {}

  bool is_array() const { return space_->kind_ == Space::Kind::array; }
  const char* bytes_of(std::size_t row) const { return array_.data.data() + row * row_bytes_; }

  Shape shape_for(std::size_t rows) const {
    Shape shape = space_->shape_;
    shape.insert(shape.begin(), static_cast<std::uint32_t>(rows));
    return shape;
  }

  /// A map of what `convert` makes of each part, or for a Tuple space a list or tuple of that.
  template <class Convert>
  Value combine(bool as_tuple, const Convert& convert) const {
    Map map;
    for (const Columns& part : parts_) map.values.push_back(convert(part));
    if (space_->kind_ == Space::Kind::tuple) {
      return as_tuple ? Value(Tuple{std::move(map.values)}) : Value(std::move(map.values));
    }
    map.keys.assign(space_->keys_.begin(), space_->keys_.end());
    return map;
  }

  const Space* space_;
  std::size_t row_bytes_;
  Array array_;
  std::vector<Columns> parts_;
};

/// One env's action or observation. It is valid only during the call that it was passed to.
class Row {
 public:
  Row(Columns& columns, std::size_t row) : columns_(&columns), row_(row) {}

  /// The items of an array space, in row-major order. Throws unless `T` is the space's dtype.
  template <class T>
  Span<T> items() const {
    if (!columns_->is_array())
      throw std::invalid_argument("a Dict or Tuple has no items: pick a part with []");
    const std::size_t size = columns_->row_bytes_ / sizeof(T);
    return {columns_->array_.items<T>().begin() + row_ * size, size};
  }

  /// A part of a Tuple space.
  Row operator[](std::size_t index) const {
    if (index >= columns_->parts_.size())
      throw std::out_of_range("the space has no part " + std::to_string(index));
    return {columns_->parts_[index], row_};
  }

  /// A part of a Dict space.
  Row operator[](std::string_view key) const {
    const std::vector<std::string>& keys = columns_->space_->keys_;
    const auto found = std::find(keys.begin(), keys.end(), key);
    if (found == keys.end()) throw std::out_of_range("the space has no key " + quote(key));
    return (*this)[static_cast<std::size_t>(found - keys.begin())];
  }

 private:
  Columns* columns_;
  std::size_t row_;
};

}  // namespace zmqvec
