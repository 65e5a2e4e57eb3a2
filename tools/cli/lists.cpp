#include "tools/cli/lists.hpp"

#include <charconv>
#include <set>

#include "ref_cpu/base/error.hpp"

namespace step5 {

Index parse_count(std::string_view text, Index least, Index most, std::string_view option) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  while (text.ends_with(' ')) text.remove_suffix(1);
  Index value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error == std::errc() && end == text.end() && value >= least && value <= most) return value;
  throw InputError("{} has \"{}\", expected a whole number from {} to {}", option, text, least,
                   most);
}

Positions parse_list(std::string_view text, Index end, std::string_view option) {
  std::set<Index> entries;
  for (std::size_t at = 0; at <= text.size();) {
    const std::string_view item = text.substr(at, text.find(',', at) - at);
    const std::size_t dash = item.find('-', 1);
    const Index first = parse_count(item.substr(0, dash), 0, end - 1, option);
    const Index last =
        dash == item.npos ? first : parse_count(item.substr(dash + 1), first, end - 1, option);
    for (Index entry = first; entry <= last; ++entry) entries.insert(entry);
    at += item.size() + 1;
  }
  return {entries.begin(), entries.end()};
}

}  // namespace step5
