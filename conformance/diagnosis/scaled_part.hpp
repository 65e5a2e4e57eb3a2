// Finds the one part of an op's result that the port has scaled or lost.
#pragma once

#include "conformance/diagnosis/errors.hpp"
#include "conformance/report/report.hpp"

namespace step5 {

struct ScaledPart {
  std::string name;
  std::optional<Index> index;
  Lean lean;  ///< along the part, so 0 for a correct port and −1 for one that lacks it
  bool is_of_inputs = false;

  Measurement measurement() const {
    return {name, index, 1, 1 + lean.multiple, lean.standard_error};
  }
};

/// The whole result, a head, an expert, a range of columns, an addend, or a range of a matmul's
/// inputs: whichever explains the most. Empty if the error leans along none for certain.
std::optional<ScaledPart> scaled_part(const Errors& errors);

}  // namespace step5
