// The text layer's lines of the benchmark.
#pragma once

#include <string>
#include <vector>

#include "ref_cpu/base/index.hpp"

namespace step5::text {

struct Throughput {
  std::string task;
  double megabytes_per_second;  ///< on one thread, by CPU time
};

/// Encodes the suites' texts, then encodes and parses runs of one character at a tenth of `bytes`
/// and at `bytes`, where equal rates mean linear time. The name is as for open_tokenizer().
std::vector<Throughput> measure_speed(const std::string& tokenizer_name, Index bytes = 10'000'000);

}  // namespace step5::text
