// Which key sits in which slot, and the softmax over segments of slots.
#pragma once

#include <array>

#include "ref_cpu/model/rows.hpp"
#include "ref_cpu/scalar/formulas.hpp"

namespace step5::scalar {

/// The position of the key in each slot. A masked slot adds zeros.
using Segment = std::array<Index, segment_slots>;
constexpr Index masked = -1;

/// On a sliding layer a key's slot is its position. Empty segments are left out.
std::vector<Segment> window_segments(Index position, Index window);

/// On a full layer a key's slot is its place among the tokens of the listed regions.
std::vector<Segment> region_segments(Index position, std::span<const float> regions, Index region);

/// One segment's softmax, before the division.
struct SegmentWeights {
  SegmentWeights(const Segment& segment, std::span<const float> dots, float scale);

  float top = -infinity();                     ///< the largest score
  float total = 0.0F;                          ///< Σ e
  std::array<float, segment_slots> weights{};  ///< bf(e)
};

/// One head's result, gathered segment by segment in ascending order.
class RunningSoftmax {
 public:
  explicit RunningSoftmax(Index dim) : weighted_(dim) {}

  /// `weighted` is the segment's Σ bf(e)·v.
  void add(const SegmentWeights& segment, std::span<const float> weighted);
  void finish(std::span<float> head) const;

 private:
  float top_ = -infinity();
  float total_ = 0.0F;
  std::vector<float> weighted_;
};

}  // namespace step5::scalar
