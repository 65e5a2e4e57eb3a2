// Sharing out a budget of device memory among weights, caches and the values of a pass.
#pragma once

#include "ref_cpu/checkpoint/model.hpp"
#include "ref_cuda/cuda.hpp"

namespace step5::cuda {

struct MemoryPlan {
  Residence weights = Residence::all;
  Index pass_rows = 0;      ///< longer passes are split
  Index slot_bytes = 0;     ///< for the expert cache, unless all weights are resident
  Index cache_bytes = 0;    ///< keys and values move to the host when they outgrow this
  Index waiting_bytes = 0;  ///< the same for residuals that wait for the next layer
};

/// The plan for a sequence that starts with `tokens` tokens. With `whole` it has no more, and no
/// layer is visited twice.
MemoryPlan plan_memory(const Model& model, const MemoryOptions& options, Index budget, Index tokens,
                       bool whole);

/// The keys and values of the full-attention layers, or of one of them, with their room to grow.
Index growing_cache_bytes(const Config& config, Index tokens, bool one_layer);

/// The routed experts of layers `first` to `end`.
std::vector<ExpertStack> stacks_of(const Model& model, Index first, Index end);

}  // namespace step5::cuda
