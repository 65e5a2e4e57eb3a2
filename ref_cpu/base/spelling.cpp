#include "ref_cpu/base/spelling.hpp"

#include <algorithm>
#include <numeric>

namespace step5 {
namespace {

constexpr std::size_t letters_compared = 100;

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> cost(b.size() + 1);
  std::iota(cost.begin(), cost.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = cost[0]++;
    for (std::size_t j = 1; j < cost.size(); ++j) {
      const std::size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = cost[j];
      cost[j] = std::min({replaced, cost[j] + 1, cost[j - 1] + 1});
    }
  }
  return cost.back();
}

}  // namespace

std::string nearest_spelling(std::string_view word, const std::vector<std::string>& candidates) {
  return std::ranges::min(candidates, {}, [&](const std::string& candidate) {
    return edit_distance(word.substr(0, letters_compared), candidate);
  });
}

}  // namespace step5
