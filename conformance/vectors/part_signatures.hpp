// The ops of the prediction stages and of the vision tower.
#pragma once

#include "conformance/vectors/task.hpp"

namespace step5::vectors {

Task norm_concat_task(Operands& in);
Task positions_task(Operands& in);
Task layer_norm_task(Operands& in);
Task biased_linear_task(Operands& in);
Task grid_rope_task(Operands& in);
Task tile_attention_task(Operands& in);
Task layer_scale_task(Operands& in);
Task quick_gelu_task(Operands& in);
Task downsample_task(Operands& in);

}  // namespace step5::vectors
