#include "ref_cpu/text/value.hpp"

#include <charconv>
#include <unordered_map>

#include "ref_cpu/base/error.hpp"

namespace step5::text {
namespace {

using Kind = Value::Kind;

void write_string(std::string_view text, std::string& out) {
  constexpr std::string_view escaped = "\"\\\b\f\n\r\t";
  constexpr std::string_view letters = "\"\\bfnrt";
  out += '"';
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte >= 0x20 && c != '"' && c != '\\') {
      out += c;
    } else if (const std::size_t which = escaped.find(c); which != escaped.npos) {
      out += {'\\', letters[which]};
    } else {
      out += fmt::format("\\u{:04x}", byte);
    }
  }
  out += '"';
}

void write(const Value& value, std::string& out) {
  if (value.kind == Kind::string) return write_string(value.text, out);
  if (value.kind != Kind::array && value.kind != Kind::object) {
    out += value.kind == Kind::null ? "null" : value.text;
    return;
  }
  const bool is_object = value.kind == Kind::object;
  out += is_object ? '{' : '[';
  for (std::size_t i = 0; i < value.items.size(); ++i) {
    if (i > 0) out += ", ";
    if (is_object) out += quote(value.keys[i]) + ": ";
    write(value.items[i], out);
  }
  out += is_object ? '}' : ']';
}

}  // namespace

Value Value::real(double value) {
  // fmt picks the digits and the notation that Python picks, but leaves out a final ".0".
  std::string spelling = fmt::format("{}", value);
  if (spelling.find_first_of(".e") == spelling.npos) spelling += ".0";
  return {Kind::real, std::move(spelling)};
}

const Value* Value::find(std::string_view key) const {
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (keys[i] == key) return &items[i];
  }
  return nullptr;
}

Value& Value::add(std::string_view key, Value item) {
  keys.emplace_back(key);
  items.push_back(std::move(item));
  return *this;
}

std::optional<std::string> Value::merge_repeated_keys() {
  std::optional<std::string> repeated;
  std::unordered_map<std::string_view, std::size_t> places(keys.size());
  Value merged = object();
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (const auto [place, is_new] = places.try_emplace(keys[i], merged.items.size()); is_new) {
      merged.add(keys[i], std::move(items[i]));
    } else {
      merged.items[place->second] = std::move(items[i]);
      repeated = keys[i];
    }
  }
  *this = std::move(merged);
  return repeated;
}

std::string to_json(const Value& value) {
  std::string out;
  write(value, out);
  return out;
}

std::string quote(std::string_view text) {
  std::string out;
  write_string(text, out);
  return out;
}

std::string abridge(std::string_view text, std::size_t bytes) {
  if (text.size() <= bytes) return std::string(text);
  return std::string(text.substr(0, start_of_character(text, bytes))) + "...";
}

std::string Field::place() const {
  return fmt::format("{}: {}", origin_, path_.empty() ? "the top level" : path_);
}

bool Field::has(std::string_view key) const {
  const Value* found = object().find(key);
  return found != nullptr && found->kind != Kind::null;
}

bool Field::flag(std::string_view key) const {
  if (!has(key)) return false;
  const Field field = (*this)[key];
  if (!field.is(Kind::boolean)) field.fail("true or false");
  return field.value() == Value::boolean(true);
}

Field Field::operator[](std::string_view key) const {
  if (const Value* found = object().find(key)) return {*found, origin_, path_to(key)};
  throw InputError("{}: {} is missing, expected a value", origin_, path_to(key));
}

Field Field::item(std::size_t position) const {
  return {
      value_->items.at(position), origin_,
      is(Kind::object) ? path_to(value_->keys[position]) : fmt::format("{}[{}]", path_, position)};
}

const Value& Field::object() const {
  if (!is(Kind::object)) fail("an object");
  return *value_;
}

std::vector<Field> Field::list() const {
  if (!is(Kind::array)) fail("a list");
  std::vector<Field> fields;
  fields.reserve(value_->items.size());
  for (std::size_t i = 0; i < value_->items.size(); ++i) fields.push_back(item(i));
  return fields;
}

const std::string& Field::string() const {
  if (!is(Kind::string)) fail("a string");
  return value_->text;
}

Index Field::integer(Index least, Index most) const {
  const std::string_view digits = value_->text;
  Index number = 0;
  if (!is(Kind::integer) ||
      std::from_chars(digits.begin(), digits.end(), number).ec != std::errc() || number < least ||
      number > most) {
    fail(fmt::format("an integer from {} to {}", least, most));
  }
  return number;
}

void Field::fail(std::string_view expected) const {
  throw InputError("{} is {}, expected {}", place(), abridge(to_json(*value_)), expected);
}

std::string Field::path_to(std::string_view key) const {
  return fmt::format("{}{}{}", path_, path_.empty() ? "" : ".", key);
}

}  // namespace step5::text
