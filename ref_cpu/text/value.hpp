// JSON as Python holds it. The chat template and the vendor's parser run in Python, so the order of
// keys, every digit of a long integer and the difference between 1 and 1.0 all reach the prompt.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ref_cpu/text/utf8.hpp"

namespace step5::text {

struct Value {
  enum class Kind { null, boolean, integer, real, string, array, object };

  Kind kind = Kind::null;
  std::string text;               ///< a string's content, or the JSON of a boolean or a number
  std::vector<Value> items;       ///< of an array or an object
  std::vector<std::string> keys;  ///< of an object, one for each item

  static Value boolean(bool value) { return {Kind::boolean, value ? "true" : "false"}; }
  static Value integer(Index value) { return {Kind::integer, std::to_string(value)}; }
  /// `value` must be finite.
  static Value real(double value);
  static Value string(std::string_view content) { return {Kind::string, std::string(content)}; }
  static Value array() { return {Kind::array}; }
  static Value object() { return {Kind::object}; }

  /// Null for a missing key, and for a value that is not an object.
  const Value* find(std::string_view key) const;
  /// Appends to an object.
  Value& add(std::string_view key, Value item);
  /// Leaves each key of an object its first place and its last value. Returns a repeated key.
  std::optional<std::string> merge_repeated_keys();

  bool operator==(const Value&) const = default;
};

/// One line, as json.dumps(value, ensure_ascii=False) writes it.
std::string to_json(const Value& value);
/// `text` as a JSON string.
std::string quote(std::string_view text);
/// The first `bytes` of `text` or a few less, with "..." if that is not all.
std::string abridge(std::string_view text, std::size_t bytes = 60);

/// Bad UTF-8, bad syntax, a repeated key and absurd nesting are InputErrors.
Value read_json(std::string_view text, const Origin& origin);
/// Empty unless `text` is JSON. The last value of a repeated key wins.
std::optional<Value> try_read_json(std::string_view text);

/// A value inside an input. Each accessor fails with the origin, the path and what was expected.
class Field {
 public:
  Field(const Value& value, std::string origin, std::string path = "")
      : value_(&value), origin_(std::move(origin)), path_(std::move(path)) {}

  const Value& value() const { return *value_; }
  bool is(Value::Kind kind) const { return value_->kind == kind; }
  /// Such as "chat.json: messages[2].content".
  std::string place() const;

  /// False for a missing key and for null.
  bool has(std::string_view key) const;
  /// False for a missing key and for null; otherwise the key must hold a boolean.
  bool flag(std::string_view key) const;
  Field operator[](std::string_view key) const;
  /// An item of an array or of an object.
  Field item(std::size_t position) const;

  const Value& object() const;
  std::vector<Field> list() const;
  const std::string& string() const;
  Index integer(Index least, Index most) const;

  [[noreturn]] void fail(std::string_view expected) const;

 private:
  std::string path_to(std::string_view key) const;

  const Value* value_;
  std::string origin_;
  std::string path_;
};

}  // namespace step5::text
