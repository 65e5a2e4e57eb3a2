// Speeds, each beside a peer. Bits are checked before anything is timed.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace step5::bench {

struct Measurement {
  std::string work;
  std::string unit;
  double ours = 0;
  std::string peer;
  double peers = 0;
};

/// The median, over `count` runs, of the seconds that `timed` takes. `prepare` runs before each.
double median_seconds(int count, const std::function<void()>& timed,
                      const std::function<void()>& prepare = {});

/// Products on one core, beside Eigen's FP32 in the same run.
std::vector<Measurement> cpu_products();

/// Converting experts in memory on one core, with error reports and without files.
std::vector<Measurement> conversion();

/// Encoding beside Hugging Face tokenizers, if `python` has it; and encoding and parsing of long
/// runs.
std::vector<Measurement> text_layer(const std::string& tokenizer_name, const std::string& python);

/// The `wide` fixture on the GPU, beside the vendor reference's recorded times.
std::vector<Measurement> cuda_model();

}  // namespace step5::bench
