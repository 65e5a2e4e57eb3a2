#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "ref_cpu/base/index.hpp"

namespace step5 {

using Json = nlohmann::json;
/// Keeps keys in the order they were added, for files that people read.
using OrderedJson = nlohmann::ordered_json;

/// Parses a JSON object. Bad syntax, a repeated key and absurd nesting are InputErrors that start
/// with `origin`.
Json parse_json_object(std::string_view text, std::string_view origin);

/// Indented text with a final newline. Bytes that are not UTF-8 are replaced.
std::string to_text(const OrderedJson& value);

/// A value inside a JSON file. Each accessor fails with the file, the key and what was expected.
class JsonField {
 public:
  JsonField(const Json& value, std::string origin, std::string key = "");

  /// False for a missing key and for null.
  bool has(const std::string& key) const;
  JsonField operator[](const std::string& key) const;
  JsonField operator[](Index position) const;

  const Json& value() const { return *value_; }
  const Json& object() const;
  Index list_size() const;
  Index integer(Index least, Index most) const;
  double number() const;
  bool boolean(std::string_view expected = "true or false") const;
  std::string string() const;

  [[noreturn]] void fail(std::string_view expected) const;

 private:
  const Json* value_;
  std::string origin_;
  std::string key_;
};

}  // namespace step5
