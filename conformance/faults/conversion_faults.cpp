#include "conformance/faults/catalogue.hpp"

namespace step5 {

const std::vector<Fault>& conversion_faults() {
  constexpr Verdict wrong = Verdict::wrong;
  // clang-format off
  static const std::vector<Fault> faults{
    {"weight-one-added", wrong, "has w + 1 where w belongs",
     "Norm weights are centred on zero. Add 1 exactly once, and dump them without it."},
    {"weight-one-missing", wrong, "has w − 1 where w belongs",
     "An engine that multiplies by the stored norm weight needs w + 1 in its file."},
    {"weight-narrowed", wrong, "cast a tensor that is never quantised to a narrower type",
     "Keep norm weights and the router's bias in F32, or accept the matching fault in a profile."},
    {"weight-zeroed", wrong, "has zeros in place of the tensor",
     "The converter or the loader has not filled it: check its name."},
    {"weight-exchanged", wrong, "has another tensor of the layer in this one's place",
     "Check the names, and the order of the parts in fused tensors such as gate and up."},
    {"weight-transposed", wrong, "has the matrix transposed",
     "Matrices are stored as [outputs, inputs]."},
    {"weight-rows-permuted", wrong, "has the matrix's rows in another order",
     "Do not permute rows for another RoPE layout, or undo that in the dump."},
    {"weight-scales-lost", wrong, "left out the weights' scales",
     "Multiply each block by weight_scale_inv, or by both of NVFP4's scales."},
    {"weight-scales-inverted", wrong, "divided by the weights' scales",
     "Despite its name, weight_scale_inv is multiplied."},
    {"weight-scales-transposed", wrong, "read the FP8 scale grid column by column",
     "The grid is [output block, input block]."},
    {"weight-experts-reordered", wrong, "has the experts in another order",
     "Sort experts by number, and not by name."},
  };
  // clang-format on
  return faults;
}

}  // namespace step5
