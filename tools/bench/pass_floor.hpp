#pragma once

#include "ref_cpu/checkpoint/model.hpp"
#include "ref_cuda/timings.hpp"

namespace step5::bench {

/// The fewest seconds for a pass over `rows` tokens from position `first` on, and one row of
/// logits. It is the sum of the floors of every product, with the weights and the caches as their
/// only bytes, and with tokens spread over as many experts as they can reach.
double pass_floor(const Model& model, const cuda::Ceilings& ceilings, Index first, Index rows);

}  // namespace step5::bench
