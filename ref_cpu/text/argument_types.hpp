#pragma once

#include <map>
#include <set>

#include "ref_cpu/text/value.hpp"

namespace step5::text {

/// The model writes every argument as bare text. The tool's JSON Schema says what the text means.
class ArgumentTypes {
 public:
  explicit ArgumentTypes(const std::vector<Value>& tools);

  /// Never fails: text that fits no declared type and is not JSON stays a string.
  Value convert(const std::string& function, const std::string& key, std::string_view text) const;

 private:
  std::map<std::pair<std::string, std::string>, std::set<Value::Kind>> kinds_;
};

}  // namespace step5::text
