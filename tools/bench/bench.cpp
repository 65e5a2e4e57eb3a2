#include "tools/bench/bench.hpp"

#include <algorithm>
#include <chrono>

namespace step5::bench {

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

double median_seconds(int count, const std::function<void()>& timed,
                      const std::function<void()>& prepare) {
  std::vector<double> seconds;
  for (int i = 0; i < count; ++i) {
    if (prepare) prepare();
    const auto start = std::chrono::steady_clock::now();
    timed();
    seconds.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return median(seconds);
}

}  // namespace step5::bench
