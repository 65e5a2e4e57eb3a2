// How one rerun does its arithmetic. A seeded one takes each freedom that docs/bounds.md grants a
// conformant port, at the size that the oracle allows for it.
#pragma once

#include "conformance/noise/workbench.hpp"

namespace step5::noise {

struct Manner {
  std::uint32_t seed = 0;  ///< 0 for no noise
  /// Multiplies FP32's own errors, so that every rounding that could go either way does in some
  /// run.
  float boost = 1;
  /// A relative error in every result, which stands for precisions that were not declared.
  float roughness = 0;
  /// Leaves out every rounding and coding, so that a small change has a small effect.
  bool is_smooth = false;
};

/// One op of one rerun.
struct Step {
  const oracle::Recipe* recipe;
  Tap tap;
  Manner manner;
  std::uint32_t key = 0;  ///< of its noise; 0 for none
  Positions positions;
  std::vector<Value> inputs;
  bool feeds_choice = false;  ///< region scores that are not themselves judged

  Value result;
  bool lacks_weight = false;  ///< some rows of the result are NaN for that reason

  /// In the format really used where the specification says `specified`.
  fp32::Rounding rounding(oracle::Format specified) const;

  /// A few FP32 operations.
  fp32::Shake last_bits() const;
  /// A sum of `count` products, whose inputs have this coding.
  fp32::Shake summation(Index count, const oracle::Coding& input = {},
                        oracle::AllReduce reduce = {}) const;
  /// For the indexer's roundings to E4M3. One large element that goes the other way can outweigh
  /// all other noise, so a boosted rerun sends over those that are within a few BF16 steps of doing
  /// so.
  fp32::Shake before_e4m3() const;
  /// Attention's weights, which a port may round relative to any running maximum.
  fp32::Shake attention_weights(oracle::Format type) const;
  std::vector<float> frequencies(const oracle::ops::Norm& op) const;
  Positions rope_positions(const oracle::ops::Norm& op) const;
  /// For each patch, its cosines and then its sines.
  Rows turns(const oracle::ops::GridRope& op) const;
  /// `shake`, with the roughness too.
  fp32::Shake roughened(fp32::Shake shake) const;
};

}  // namespace step5::noise
