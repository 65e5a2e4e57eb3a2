#include "ref_cpu/base/clones.hpp"
#include "ref_cpu/base/parallel.hpp"
#include "ref_cpu/formats/math.hpp"
#include "ref_cpu/scalar/indexer.hpp"
#include "ref_cpu/vector/cpu.hpp"

namespace step5::cpu {
namespace {

/// `keys` and `z` are [tokens, width]. The inner loops run across the dimensions.
STEP5_CLONES void summarize(const float* keys, const float* z, Index tokens, std::span<float> y) {
  const Index width = std::ssize(y);
  std::vector<float> tops(z, z + width);
  for (Index t = 1; t < tokens; ++t) {
    for (Index d = 0; d < width; ++d) tops[d] = maximum(tops[d], z[t * width + d]);
  }
  const float top = std::accumulate(tops.begin(), tops.end(), -infinity(), maximum);

  std::vector<float> totals(width);
  for (Index t = 0; t < tokens; ++t) {
    for (Index d = 0; d < width; ++d) {
      const float e = exponential(z[t * width + d] - top);
      y[d] = fmaf(e, keys[t * width + d], y[d]);
      totals[d] += e;
    }
  }
  for (Index d = 0; d < width; ++d) y[d] = summary_of(y[d], totals[d]);
}

}  // namespace

Rows VectorOps::operator()(const Summarize& op, const Rows& keys, const Rows& z) const {
  Rows y(scalar::complete_regions(keys.positions(), op.region), keys.width());
  parallel_for(y.size(), [&](Index row) {
    const Index first = y.position(row) * op.region;
    summarize(keys.at(first).data(), z.at(first).data(), op.region, y[row]);
  });
  return y;
}

}  // namespace step5::cpu
