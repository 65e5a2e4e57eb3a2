// Layers of ref_cpu/model/layer.hpp written down as a list, so that the engine can look ahead.
#pragma once

#include "ref_cpu/checkpoint/model.hpp"
#include "ref_cpu/model/ops.hpp"
#include "ref_cpu/model/taps.hpp"

namespace step5::cuda {

struct Step {
  TapId tap;
  std::optional<Op> op;  ///< empty for the program's input, and for a history
  Reach reach;           ///< of a history
  std::vector<int> inputs;
  std::vector<int> readers;
  /// No later step reads an earlier one.
  bool supersedes_earlier = false;

  /// Null if this step is something else.
  template <class AnyOp>
  const AnyOp* as() const {
    return op ? std::get_if<AnyOp>(&*op) : nullptr;
  }
};

/// Step 0 is the input, and the last step is the result.
using Program = std::vector<Step>;

/// Layers `first` to `end`. The embedding counts as −1, and the final norm as one past the last.
Program compile(const Model& model, Index first, Index end);

/// From the final norm to the logits.
Program compile_logits(const Model& model);

}  // namespace step5::cuda
