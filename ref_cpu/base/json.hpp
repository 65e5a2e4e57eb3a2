#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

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
  /// The place of this string among `words`. By default an error lists them as `expected`.
  Index one_of(const std::vector<std::string>& words, std::string_view expected = "") const;

  /// Names the nearest valid key, if this object has one that is not among `known`.
  void allow_keys(const std::vector<std::string>& known) const;
  /// Requires the keys `format` and `version` of one of the project's own files.
  void require_format(std::string_view format, Index version) const;

  [[noreturn]] void fail(std::string_view expected) const;

 private:
  std::string path_to(const std::string& key) const {
    return key_.empty() ? key : key_ + "." + key;
  }

  const Json* value_;
  std::string origin_;
  std::string key_;
};

}  // namespace step5
