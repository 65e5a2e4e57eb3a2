// The model's ops on an FP32 machine, as their recipes describe them.
#pragma once

#include "conformance/noise/manner.hpp"

namespace step5::noise {

/// The same node in several reruns, which thus read its weights once. It must be no choice.
void take_steps(Workbench& bench, std::span<Step> steps);

/// Each head's share of a product: the result has a part for each.
Value product_by_head(Workbench& bench, const Step& step, Index heads);

/// An expert's score before the bias.
std::vector<float> affinities_of(const oracle::RouterScoring& scoring,
                                 std::span<const float> logits);

// Shared by the files that implement them.

/// Applies the noise and the op's last rounding to a result from Workbench::blank().
void settle(Workbench& bench, Step& step, fp32::Shake shake, Index part_width);
/// Quantises each part of the rows, if the coding and the manner call for it.
Value coded(Workbench& bench, const Step& step, const oracle::Coding& coding, const Value& x,
            Index part_width);

void multiply_steps(Workbench& bench, std::span<Step> steps);
void attend(Workbench& bench, Step& step, const oracle::ops::Attention& op);
void score_regions(Workbench& bench, Step& step, const oracle::ops::RegionScores& op);

}  // namespace step5::noise
