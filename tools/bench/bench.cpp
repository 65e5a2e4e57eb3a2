#include "tools/bench/bench.hpp"

#include <algorithm>
#include <chrono>

#include "ref_cpu/checkpoint/safetensors.hpp"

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

std::string last_line_of(std::string_view log) {
  log = log.substr(0, log.find_last_not_of('\n') + 1);
  return printable(log.substr(log.rfind('\n') + 1));
}

}  // namespace step5::bench
