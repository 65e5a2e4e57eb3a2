#include "ref_cpu/base/json_size.hpp"

#include <algorithm>
#include <vector>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/limits.hpp"

namespace step5 {
namespace {

struct JsonSize {
  Index values = 1;  // an empty list or object counts twice
  Index keys = 0;
  Index most_keys = 0;  // in one object
};

/// Counts punctuation. Syntax and depth are left to the parser.
JsonSize size_of_json(std::string_view text) {
  JsonSize size;
  std::vector<Index> keys_of_open{0};
  for (std::size_t at = 0; at < text.size() && size.values <= limits::json_values; ++at) {
    switch (text[at]) {
      case '"':
        while (++at < text.size() && text[at] != '"') at += text[at] == '\\' ? 1 : 0;
        break;
      case '{':
        if (std::ssize(keys_of_open) > limits::text_json_depth) return size;
        keys_of_open.push_back(0);
        [[fallthrough]];
      case '[':
      case ',':
        ++size.values;
        break;
      case ':':
        ++size.keys;
        size.most_keys = std::max(size.most_keys, ++keys_of_open.back());
        break;
      case '}':
        if (keys_of_open.size() > 1) keys_of_open.pop_back();
        break;
      default:
        break;
    }
  }
  return size;
}

}  // namespace

std::string exceeded_json_limit(std::string_view text, Index most_keys) {
  if (std::ssize(text) <= std::min(most_keys, limits::json_values)) return "";
  const JsonSize size = size_of_json(text);
  if (size.most_keys > most_keys) {
    return fmt::format("at most {} tensors or other keys in one object", most_keys);
  }
  return size.values > limits::json_values ? fmt::format("at most {} values", limits::json_values)
                                           : "";
}

void require_few_keys(std::string_view text, std::string_view origin) {
  const Index keys = size_of_json(text).keys;
  if (keys <= limits::ordered_keys) return;
  throw InputError("{}: has {} keys, expected at most {}", origin, keys, limits::ordered_keys);
}

}  // namespace step5
