// What the device tests share. The program exits with status 77, a skip, when there is no GPU.
#pragma once

#include <catch2/catch.hpp>
#include <map>

#include "fixtures/fixtures.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cuda/cuda.hpp"

namespace step5::testing {

inline constexpr std::array<cuda::Dot16, 2> both_modes{cuda::Dot16::probed, cuda::Dot16::emulated};

inline const char* name_of(cuda::Dot16 mode) {
  return mode == cuda::Dot16::probed ? "probed" : "emulated";
}

enum class Nans { fail, must_match };

/// Empty when the positions, the width and every bit are the same.
std::string difference(const Rows& got, const Rows& expected, Nans nans = Nans::fail);

/// Bell-shaped values, rounded to `type`.
Rows drawn(std::string_view name, Positions positions, Index width, DType type = DType::bf16);

/// Checks the op in both modes against the cpu back end, and returns that one's result.
Rows check_op(const Op& op, const Inputs& inputs, Nans nans = Nans::fail);

/// The message of the InputError that `action` throws, or nothing.
std::string refusal(const std::function<void()>& action);

SafetensorsFile vendor_golden(const std::string& name);

/// A generated weight that belongs to no model.
Weight loose_weight(const std::string& name, DType type, Shape shape);

/// Another source's tensors, with some of them changed as they are read.
class EditedWeights : public WeightSource {
 public:
  using Edit = std::function<float(Index element, float value)>;

  EditedWeights(const WeightSource& base, std::map<std::string, Edit> edits)
      : base_(base), edits_(std::move(edits)) {}

  bool contains(const std::string& name) const override { return base_.contains(name); }
  void require(const TensorSpec& spec) const override { base_.require(spec); }
  Matrix read(const TensorSpec& spec, Index first_row, Index rows) const override;

 private:
  const WeightSource& base_;
  std::map<std::string, Edit> edits_;
};

}  // namespace step5::testing
