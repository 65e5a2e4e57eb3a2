#include "conformance/profile/freedoms.hpp"

namespace step5 {

bool Freedoms::apply(oracle::Recipe& recipe, TapId id) const {
  if (auto* rope = std::get_if<oracle::ops::GridRope>(&recipe.op); rope && keeps_fp32_angles) {
    rope->angles = oracle::f32;
    return true;
  }
  if (auto* product = std::get_if<oracle::ops::Linear>(&recipe.op);
      product && product->bias && rounds_before_bias) {
    product->before_bias = oracle::bf16;
    return true;
  }
  const auto offset = stage_offsets.find(id.mtp().value_or(-1));
  if (offset == stage_offsets.end() || (id.tap != Tap::q_rope && id.tap != Tap::k_rope))
    return false;
  auto& norm = std::get<oracle::ops::Norm>(recipe.op);
  norm.position_offset = offset->second.value_or(0);
  norm.hides_offset = !offset->second;
  return true;
}

}  // namespace step5
