// Sharing out a budget of device memory among weights, caches and the values of a pass.
#pragma once

#include "ref_cpu/checkpoint/model.hpp"
#include "ref_cuda/cuda.hpp"

namespace step5::cuda {

struct MemoryPlan {
  Index tokens = 0;  ///< the longest sequence that it provides for
  Residence weights = Residence::all;
  bool caches_on_host = false;  ///< the full layers' keys and values
  Index pass_rows = 0;          ///< the most that go through a layer together
  Index working_bytes = 0;      ///< for the values of such a pass
  Index slot_bytes = 0;         ///< for the expert cache, unless all weights are resident
  Index waiting_bytes = 0;      ///< residuals that need more wait on the host for the next layer
};

/// With `whole`, the sequence will not grow past `tokens`, and no layer is visited twice.
MemoryPlan plan_memory(const Model& model, const MemoryOptions& options, Index budget, Index tokens,
                       bool whole);

/// The routed experts of layers `first` to `end`.
std::vector<ExpertStack> stacks_of(const Model& model, Index first, Index end);

}  // namespace step5::cuda
