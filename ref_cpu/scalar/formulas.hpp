// The formulas that involve no loop over a row. The device compiles them too.
#pragma once

#include "ref_cpu/formats/math.hpp"

namespace step5 {

/// A norm's sums have a warp's shape: element i goes to lane i mod 32, each lane accumulates in
/// ascending order, and the lanes are folded in halves (l with l + 16, then l + 8, …).
constexpr int norm_lanes = 32;

STEP5_HOST_DEVICE inline float inverse_root(float x) { return 1.0F / sqrtf(x); }

STEP5_HOST_DEVICE inline float swiglu(float gate, float up, float limit) {
  return bf(minimum(gate * sigmoid(gate), limit) * clamp(up, -limit, limit));
}

STEP5_HOST_DEVICE inline float gate_head(float head, float gate) {
  return bf(head * bf(sigmoid(gate)));
}

constexpr float quick_gelu_slope = 1.702F;

STEP5_HOST_DEVICE inline float quick_gelu(float x) {
  return bf(x * bf(sigmoid(bf(quick_gelu_slope * x))));
}

/// Where one of a tile's rows or columns lies in a table of another size: between two entries.
struct Between {
  STEP5_HOST_DEVICE Between(Index index, Index tile_side, Index table_side) {
    const float stretch = static_cast<float>(table_side) / static_cast<float>(tile_side);
    const float place = maximum(stretch * (static_cast<float>(index) + 0.5F) - 0.5F, 0.0F);
    low = static_cast<Index>(place);
    high = low + 1 < table_side ? low + 1 : low;
    share = place - static_cast<float>(low);
  }

  STEP5_HOST_DEVICE float operator()(float at_low, float at_high) const {
    return (1.0F - share) * at_low + share * at_high;
  }

  Index low;
  Index high;
  float share;
};

/// One element of the tower's position table, resampled bilinearly. `column` starts at that element
/// of the table's first row.
STEP5_HOST_DEVICE inline float position_value(const float* column, Index width, Index table_side,
                                              const Between& y, const Between& x) {
  const float* upper = column + y.low * table_side * width;
  const float* lower = column + y.high * table_side * width;
  return bf(y(x(upper[x.low * width], upper[x.high * width]),
              x(lower[x.low * width], lower[x.high * width])));
}

/// The BF16 cosine and sine of one RoPE angle.
struct Rotation {
  float cosine;
  float sine;
};

/// The products are exact in FP32, so fusing them would change nothing.
STEP5_HOST_DEVICE inline void rotate(float& a, float& b, Rotation by) {
  const float first = bf(a * by.cosine - b * by.sine);
  b = bf(a * by.sine + b * by.cosine);
  a = first;
}

/// The tower's way: each product is rounded too.
STEP5_HOST_DEVICE inline void rotate_narrowly(float& a, float& b, Rotation by) {
  const float first = bf(bf(a * by.cosine) - bf(b * by.sine));
  b = bf(bf(b * by.cosine) + bf(a * by.sine));
  a = first;
}

/// One dimension of a region's summary, from Σ e·k and Σ e. It is rounded twice.
STEP5_HOST_DEVICE inline float summary_of(float weighted, float total) {
  return fp8(bf(weighted / maximum(total, 1e-20F)));
}

/// Adds one indexer head's query · summary to a region's score.
STEP5_HOST_DEVICE inline float add_head_score(float score, float match, float head_weight) {
  return fmaf(maximum(match, 0.0F), head_weight, score);
}

/// Orders as the score does, with −0 equal to +0.
STEP5_HOST_DEVICE inline std::uint32_t radix_key(float score) {
  return score < 0 ? ~bits_of(score) : bits_of(score) | 0x80000000;
}

// Attention works through its keys in segments of 128 slots, each with its own maximum.

constexpr Index segment_slots = 128;

/// A segment's Σe has the shape of a tensor-core accumulator: slots 8j + 2l and 8j + 2l + 1 go to
/// lane l in ascending order, and the sum is (lane 0 + lane 1) + (lane 2 + lane 3).
constexpr int softmax_lanes = 4;
STEP5_HOST_DEVICE constexpr int softmax_lane(Index slot) { return static_cast<int>(slot % 8 / 2); }

STEP5_HOST_DEVICE inline float attention_scale(Index head_dim) {
  return static_cast<float>(1 / sqrt(static_cast<double>(head_dim)));
}

/// Brings the running sums and the next segment's sums to a common maximum, and adds them. Before
/// the first segment the maximum is −infinity and the sums are +0.
struct Merge {
  STEP5_HOST_DEVICE Merge(float running_top, float segment_top)
      : top(maximum(running_top, segment_top)),
        running_factor(exponential(running_top - top)),
        segment_factor(exponential(segment_top - top)) {}

  STEP5_HOST_DEVICE float operator()(float running, float segment) const {
    return fmaf(segment, segment_factor, running * running_factor);
  }

  float top;
  float running_factor;
  float segment_factor;
};

}  // namespace step5
