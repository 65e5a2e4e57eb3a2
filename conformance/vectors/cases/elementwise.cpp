#include "conformance/vectors/cases/blueprint.hpp"

namespace step5::vectors {
namespace {

/// exp(89) overflows FP32, and exp(12) F16.
const std::vector<float> steep_arguments{0, -0.0F, 1e-3F, -12, 12, -20, 20, -89, 89, -1e4F, 1e4F};

Rows& gates(Draft& d, Index rows) {
  const Heads& heads = d.config.heads;
  d.draw("heads", DType::bf16, {rows, heads.count, heads.dim});
  return d.draw("gates", DType::bf16, {rows, heads.count}, 2);
}

void addends(Draft& d, Index rows) {
  d.draw("a", DType::f32, {rows, d.config.hidden});
  d.draw("b", DType::f32, {rows, d.config.hidden});
}

void cancelling_addends(Draft& d) {
  addends(d, 3);
  scale_rows(d["b"], {0, 1e-3F, 1e-6F});
  for (Index i = 0; i < std::ssize(d["a"].values()); ++i) d["b"].values()[i] -= d["a"].values()[i];
}

float glu_inputs(Draft& d, Index rows, Index width) {
  const float limit = d.config.layers.front().swiglu_limit;
  d.set("limit", limit);
  d.draw("gate", DType::bf16, {rows, width}, 3);
  d.draw("up", DType::bf16, {rows, width}, 3);
  return limit;
}

/// Every pair of values at, just inside and just outside the limit. The last row keeps its `up`.
void glu_at_limits(Draft& d) {
  const float limit = glu_inputs(d, 2, d.config.dense_width);
  std::vector<float> edges;
  for (const float share : {0.98F, 0.995F, 1.0F, 1.005F, 1.02F, 3.0F}) {
    edges.insert(edges.end(), {share * limit, -share * limit});
  }
  cycle(d["gate"].values(), edges);
  cycle(d["up"][0], edges, std::ssize(edges));
}

}  // namespace

Blueprints elementwise_blueprints() {
  // clang-format off
  return {
    {"head-gate", "typical", "one gate for each head", [](Draft& d) { gates(d, 5); }},
    {"head-gate", "saturated", "gates whose exponential overflows", [](Draft& d) {
       cycle(gates(d, 3).values(), steep_arguments); }},

    {"add", "typical", "the residual and an update", [](Draft& d) { addends(d, 5); }},
    {"add", "cancellation", "addends that cancel, wholly or nearly", cancelling_addends},
    {"add", "magnitudes", "an update that BF16 would lose, and sums that overflow F16", [](Draft& d) {
       addends(d, 4);
       scale_rows(d["a"], {1, 1e3F, 1e6F, 0});
       scale_rows(d["b"], {1e-4F, 1, 1e6F, 1e-20F}); }},

    {"swiglu", "typical", "a dense layer's width", [](Draft& d) { glu_inputs(d, 5, d.config.dense_width); }},
    {"swiglu", "clamps", "gate and up on both sides of the limit", glu_at_limits},
    {"swiglu", "saturated", "zeros, and gates whose exponential overflows", [](Draft& d) {
       glu_inputs(d, 2, d.config.dense_width);
       cycle(d["gate"].values(), steep_arguments); }},
  };
  // clang-format on
}

}  // namespace step5::vectors
