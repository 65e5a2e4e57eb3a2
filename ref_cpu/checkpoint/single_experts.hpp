// Checkpoints that store each expert on its own, as ModelOpt writes them for SGLang.
#pragma once

#include "ref_cpu/checkpoint/weight.hpp"

namespace step5 {

/// Gives "….moe.gate_proj.X" as the stack of every "….moe.experts.E.gate_proj.X", where there is no
/// such stack already.
std::shared_ptr<const WeightSource> with_experts_stacked(
    std::shared_ptr<const WeightSource> weights);

}  // namespace step5
