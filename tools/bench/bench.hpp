// Speeds, each beside a peer. Bits are checked before anything is timed.
#pragma once

#include <cmath>
#include <functional>
#include <string>
#include <vector>

namespace step5::bench {

struct Measurement {
  std::string work;
  std::string unit;  ///< a rate if it has "/s"; otherwise a time
  double ours = 0;
  std::string peer;
  double peers = 0;    ///< NaN if the peer was skipped
  double floor = NAN;  ///< the time that the bytes or the operations take at the ceilings
  // A line may have one target. Missing it is no failure.
  double least_speedup = NAN;  ///< our speed over the peer's
  double most_time = NAN;
  double least_rate = NAN;

  double speedup() const { return unit.find("/s") != unit.npos ? ours / peers : peers / ours; }
};

constexpr int repeats = 9;

double median(std::vector<double> values);

/// The median, over `count` runs, of the seconds that `timed` takes. `prepare` runs before each.
double median_seconds(int count, const std::function<void()>& timed,
                      const std::function<void()>& prepare = {});

/// Where a peer's script says why it stopped.
std::string last_line_of(std::string_view log);

/// Products on one core, beside Eigen's FP32 in the same run.
std::vector<Measurement> cpu_products();

/// Converting experts in memory on one core, with error reports and without files.
std::vector<Measurement> conversion();

/// Encoding beside Hugging Face tokenizers, if `python` has it; and encoding and parsing of long
/// runs.
std::vector<Measurement> text_layer(const std::string& tokenizer_name, const std::string& python);

/// A check of layer outputs that passes and one that fails, beside recording the same tokens.
std::vector<Measurement> checking_on_cpu();
std::vector<Measurement> checking_on_gpu();

/// Decode steps of the whole geometry in NVFP4 within 23 GiB, beside the link to the host. It
/// writes 11 GB to the temporary folder, and takes two minutes.
std::vector<Measurement> expert_streaming();

}  // namespace step5::bench
