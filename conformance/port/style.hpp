// The freedoms that a conformant port has, as settings of a simulated one.
#pragma once

#include <string>

#include "conformance/oracle/format.hpp"
#include "fixtures/synthetic.hpp"

namespace step5::port {

enum class Summation {
  sequential,  ///< one FP32 accumulator
  lanes,       ///< 16 interleaved accumulators, as a CPU's vectors give
  split,       ///< four parts of K, added from the last
  truncating,  ///< eight products at a time, then truncated, as older tensor cores do
};

struct Style {
  Seed seed = 0;
  Summation summation = Summation::lanes;
  bool fp8_accumulator = false;  ///< Hopper's 13 bits, for FP8 experts and region scores
  bool divides_by_scale = false;
  Index attention_tile = 32;
  bool rounds_weights = true;  ///< attention's e, to BF16
  int rope_ulps = 0;           ///< each frequency is off by up to this
  bool reverses_slots = false;

  // Not freedoms: with others than these, a port is `approximate`.
  oracle::Format in_place_of_bf16 = oracle::bf16;
  oracle::Format in_place_of_e4m3 = oracle::e4m3;

  // The freedoms of the tower and of the prediction stages.
  bool keeps_fp32_angles = false;
  bool rounds_before_bias = false;
  bool shifts_stages = false;  ///< stage K adds K + 1 to its positions

  std::string describe() const;
};

/// A conformant style, with every setting drawn from the seed.
Style random_style(Seed seed);

}  // namespace step5::port
