// The sums of a simulated port, in FP32 and in orders that are not the project's own.
#pragma once

#include "conformance/oracle/ops.hpp"
#include "conformance/port/style.hpp"
#include "ref_cpu/model/host_engine.hpp"

namespace step5::port {

/// Each gives its result before the last rounding.
struct Kernels {
  const Style& style;
  const oracle::Recipe& recipe;

  Rows operator()(const oracle::ops::Linear& op, const Inputs& in) const;
  Rows operator()(const oracle::ops::ExpertLinear& op, const Inputs& in) const;
  Rows operator()(const oracle::ops::RegionScores& op, const Inputs& in) const;
  Rows operator()(const oracle::ops::Attention& op, const Inputs& in) const;

  /// One of those, between the recipe's edits of its inputs and of its result.
  template <class Known>
  Rows with_edits(const Known& op, Inputs in) const {
    std::vector<std::optional<Rows>> changed(in.size());
    for (Index i = 0; i < std::ssize(in); ++i) {
      if ((changed[i] = edited(recipe, i, *in[i]))) in[i] = &*changed[i];
    }
    const Rows result = (*this)(op, in);
    return edited(recipe, {}, result).value_or(result);
  }

 private:
  float round(float x, oracle::Format format) const;
  float dot(std::span<const float> a, std::span<const float> b) const;
  float reduced_dot(std::span<const float> a, std::span<const float> b,
                    oracle::AllReduce reduce) const;
  float fp8_dot(std::span<const float> a, std::span<const float> b) const;
  void attend(std::span<const float> query, float scale, oracle::Format format,
              const std::vector<std::span<const float>>& keys,
              const std::vector<std::span<const float>>& values, std::span<float> head) const;
};

}  // namespace step5::port
