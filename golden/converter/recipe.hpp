// Which tensors a recipe quantises.
#pragma once

#include "golden/converter/convert.hpp"
#include "ref_cpu/checkpoint/model.hpp"

namespace step5::converter {

/// A BF16 matrix, or a BF16 or FP8 stack of them.
struct Projection {
  Weight values;
  Weight fp8_scales;

  const std::string& name() const { return values.spec.name; }
  Index outputs() const { return values.spec.shape.end()[-2]; }
  Index matrices() const { return values.spec.rows() / outputs(); }
};

/// A projection to quantise.
struct Target {
  Projection own;
  Projection partner;  ///< gate for up and up for gate, which share global scales; else empty

  /// The tensors that are read.
  std::vector<TensorSpec> sources() const;
  /// The tensors that are written: codes, block scales, global scales and input scales.
  std::vector<TensorSpec> results() const;
};

/// An InputError if there is nothing to quantise, or if a width does not suit NVFP4.
std::vector<Target> targets_of(const Model& model, Recipe recipe);

/// Short globs that match every module in `kept` and none in `quantized`.
std::set<std::string> ignore_globs(const std::set<std::string>& kept,
                                   const std::set<std::string>& quantized);

}  // namespace step5::converter
