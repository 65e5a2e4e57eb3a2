#pragma once

#include <functional>
#include <memory>

#include "ref_cpu/model/engine.hpp"
#include "ref_cpu/model/ops.hpp"

namespace step5 {

using Inputs = std::vector<const Rows*>;

/// Computes any op on rows in host memory.
using Evaluator = std::function<Rows(const Op& op, const Inputs& inputs)>;

/// An engine that keeps values and caches in host memory. Layers are its outermost loop, so only
/// one layer's weights are in use at a time.
std::unique_ptr<Engine> make_host_engine(const Model& model, Evaluator evaluate);

/// Calls apply(op, inputs...) with the inputs spread out, for an `apply` that takes only the
/// right number of them.
template <class Apply, class AnyOp, class Input>
auto spread(const Apply& apply, const AnyOp& op, const std::vector<const Input*>& in) {
  if constexpr (requires { apply(op, *in[0]); }) {
    return apply(op, *in.at(0));
  } else if constexpr (requires { apply(op, *in[0], *in[1]); }) {
    return apply(op, *in.at(0), *in.at(1));
  } else if constexpr (requires { apply(op, *in[0], *in[1], *in[2]); }) {
    return apply(op, *in.at(0), *in.at(1), *in.at(2));
  } else {
    return apply(op, *in.at(0), *in.at(1), *in.at(2), *in.at(3));
  }
}

}  // namespace step5
