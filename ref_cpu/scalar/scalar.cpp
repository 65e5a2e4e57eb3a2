#include "ref_cpu/scalar/scalar.hpp"

namespace step5::scalar {

Rows evaluate(const Op& op, const Inputs& inputs) {
  const auto call = [](const auto&... args) -> decltype(scalar::apply(args...)) {
    return scalar::apply(args...);
  };
  return std::visit([&](const auto& known) { return spread(call, known, inputs); }, op);
}

}  // namespace step5::scalar
