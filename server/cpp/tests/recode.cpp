// Runs the codec for the byte vectors' test. Each line of input is a message: its frames in hex, with spaces
// between. Each line of output is JSON: the decoded header and its bytes when encoded again, or an error.
#include <iomanip>
#include <iostream>
#include <sstream>
#include <zmqvec/codec.hpp>

namespace {

using zmqvec::Value;

std::string to_hex(std::string_view bytes) {
  std::ostringstream text;
  for (const char byte : bytes) text << std::hex << std::setw(2) << std::setfill('0') << (byte & 0xff);
  return '"' + text.str() + '"';
}

std::string from_hex(const std::string& text) {
  std::string bytes;
  for (std::size_t i = 0; i < text.size(); i += 2)
    bytes += static_cast<char>(std::stoi(text.substr(i, 2), nullptr, 16));
  return bytes;
}

std::string show(const Value& value);

std::string show_all(const zmqvec::List& items) {
  std::string text;
  for (const Value& item : items) text += (text.empty() ? "" : ",") + show(item);
  return "[" + text + "]";
}

std::string show_array(const zmqvec::Array& array) {
  return '"' + describe(array.dtype, array.shape) + "\"," + to_hex({array.data.data(), array.data.size()});
}

/// A JSON list: the type, then the contents.
std::string show(const Value& value) {
  std::ostringstream out;
  if (value.is_nil()) out << R"("nil")";
  if (const auto* flag = value.get<bool>()) out << R"("bool",)" << std::boolalpha << *flag;
  if (const auto* number = value.get<std::int64_t>()) out << R"("int",)" << *number;
  if (const auto* number = value.get<std::uint64_t>()) out << R"("int",)" << *number;
  if (const auto* number = value.get<double>())
    out << R"("float",)" << to_hex({reinterpret_cast<const char*>(number), 8});
  if (const auto* text = value.get<std::string>()) out << R"("str",)" << to_hex(*text);
  if (const auto* binary = value.get<zmqvec::Binary>()) out << R"("bin",)" << to_hex(binary->bytes);
  if (const auto* list = value.get<zmqvec::List>()) out << R"("list",)" << show_all(*list);
  if (const auto* tuple = value.get<zmqvec::Tuple>()) out << R"("tuple",)" << show_all(tuple->items);
  if (const auto* map = value.get<zmqvec::Map>())
    out << R"("map",)" << show_all(map->keys) << ',' << show_all(map->values);
  if (const auto* array = value.get<zmqvec::Array>()) out << R"("array",)" << show_array(*array);
  if (const auto* scalar = value.get<zmqvec::Scalar>()) out << R"("scalar",)" << show_array(scalar->array);
  return "[" + out.str() + "]";
}

}  // namespace

int main() {
  for (std::string line; std::getline(std::cin, line);) {
    zmqvec::Frames frames;
    std::istringstream words(line);
    for (std::string word; words >> word;) frames.emplace_back(from_hex(word));
    try {
      zmqvec::Map header;
      zmqvec::decode(frames, header);
      Value(header).require_decoded("the header");
      const std::string encoded = to_hex(zmqvec::encode(header)[0].to_string_view());
      std::cout << R"({"header":)" << show(header) << R"(,"encoded":)" << encoded << "}\n";
    } catch (const zmqvec::Error& error) {
      std::cout << R"({"error":")" << error.code << "\"}\n";
    }
  }
}
