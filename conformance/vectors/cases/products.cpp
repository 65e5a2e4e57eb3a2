#include <cmath>

#include "conformance/vectors/cases/blueprint.hpp"
#include "ref_cpu/formats/numbers.hpp"
#include "ref_cpu/formats/nvfp4.hpp"

namespace step5::vectors {
namespace {

void embedding(Draft& d) {
  const Index last = d.config.vocabulary - 1;
  const std::vector<Index> tokens{
      last, 0, last / 2, std::min<Index>(65536, last), last, d.below(last + 1)};
  const std::set<Index> used(tokens.begin(), tokens.end());
  d.list("tokens", {std::ssize(tokens)}, tokens);
  d.draw("table", DType::bf16, {std::ssize(used), d.config.hidden}, 0.02);
  d.scatter("table", {used.begin(), used.end()}, last + 1);
}

Rows& product(Draft& d, Index rows, Index outputs, Index inputs) {
  d.draw("weight", DType::bf16, {outputs, inputs}, 1 / std::sqrt(inputs));
  return d.draw("x", DType::bf16, {rows, inputs});
}

/// The second half of each sum undoes the first, but for every 16th term.
void cancelling_product(Draft& d, Index outputs) {
  Rows& x = product(d, 3, outputs, d.config.hidden);
  const Index half = x.width() / 2;
  for (Index k = 0; k < half; ++k) {
    const float size = k % 16 == 0 ? 0x1p-6F : 8;
    for (Index row = 0; row < x.size(); ++row) x[row][half + k] = x[row][k] *= size;
    for (Index n = 0; k % 16 != 0 && n < outputs; ++n)
      d["weight"][n][half + k] = -d["weight"][n][k];
  }
}

Index kv_width(const Draft& d) { return d.config.heads.groups * d.config.heads.dim; }

void set_head_scale(Draft& d) {
  d.set("scale", static_cast<float>(1 / std::sqrt(d.config.indexer.heads.per_group())));
}

Index whole_blocks(Index inputs) { return ceil_div(inputs, nvfp4_block) * nvfp4_block; }

/// `shape` is that of the weights, which two codes in a byte make half as wide.
void draw_nvfp4(Draft& d, Shape shape, Index matrices) {
  const Index inputs = whole_blocks(shape.back());
  shape.back() = inputs / 2;
  d.draw_bytes("weight", shape);
  shape.back() = inputs / nvfp4_block;
  for (float& scale : d.draw("weight_scale", DType::e4m3, shape, 100).values())
    scale = std::abs(scale);
  const double size = 1 / std::sqrt(inputs) / 300;
  for (float& scale : d.draw("weight_scale_2", DType::f32, {matrices}, size / 2, size).values())
    scale = std::abs(scale);
}

void nvfp4_product(Draft& d, Index rows, Index outputs, Index inputs) {
  draw_nvfp4(d, {outputs, inputs}, 1);
  d.draw("x", DType::bf16, {rows, whole_blocks(inputs)});
}

enum class StackFormat { fp8, bf16, nvfp4 };

struct StackPlan {
  StackFormat format = StackFormat::fp8;
  bool down = false;  ///< each slot has its own input
  Index rows = 3;
  bool all_slots = false;  ///< otherwise real sizes get two, since each expert takes megabytes
};

Rows& expert_product(Draft& d, const StackPlan& plan) {
  const Config& c = d.config;
  const Index outputs = plan.down ? c.hidden : c.expert_width;
  const Index width = plan.down ? c.expert_width : c.hidden;
  const Index inputs = plan.format == StackFormat::nvfp4 ? whole_blocks(width) : width;
  const Index slots = d.is_small || plan.all_slots ? c.slots : std::min<Index>(2, c.slots);
  const Index spare = d.is_small ? 2 : 0;
  // In the release the last expert starts past 2^31 elements.
  Positions experts = d.some_of(position_range(0, c.experts - 1), slots - 1 + spare);
  experts.push_back(c.experts - 1);

  std::vector<Index> ids;
  for (Index row = 0; row < plan.rows; ++row) {
    std::ranges::copy(d.shuffled(d.some_of(experts, slots)), std::back_inserter(ids));
  }
  d.list("ids", {plan.rows, slots}, ids);

  const Index count = std::ssize(experts);
  const double size = 1 / std::sqrt(inputs);
  constexpr double code_size = 96;
  if (plan.format == StackFormat::nvfp4) {
    draw_nvfp4(d, {count, outputs, inputs}, c.experts);
    d.scatter("weight_scale", experts, c.experts);
  } else if (plan.format == StackFormat::fp8) {
    d.draw_fixed("weight", DType::e4m3, {count, outputs, inputs}, code_size);
    d.draw("scales", DType::f32, {count, ceil_div(outputs, fp8_block), ceil_div(inputs, fp8_block)},
           size / code_size / 4, size / code_size);
    d.scatter("scales", experts, c.experts);
  } else {
    d.draw_fixed("weight", DType::bf16, {count, outputs, inputs}, size);
  }
  d.scatter("weight", experts, c.experts);
  return d.draw("x", DType::bf16,
                plan.down ? Shape{plan.rows, slots, inputs} : Shape{plan.rows, inputs});
}

void uneven_blocks(Draft& d) {
  Rows& x = expert_product(d, {.rows = 4});
  const std::vector<float> sizes{1, 0, 1e3F, 1e-3F};
  for (Index k = 0; k < x.width(); ++k) x[0][k] *= sizes[k / fp8_block % sizes.size()];
  std::ranges::fill(x[1], 0.0F);
  for (Index k = fp8_block - 1; k < x.width(); k += fp8_block) x[2][k] = -300;
  for (float& value : x[3]) value *= 1e-12F;
}

}  // namespace

Blueprints product_blueprints() {
  // clang-format off
  return {
    {"embed", "typical", "the first and last tokens, a repeated one, and one past 16 bits", embedding},

    {"linear", "decode", "one row, into the keys' width", [](Draft& d) { product(d, 1, kv_width(d), d.config.hidden); }},
    {"linear", "batch", "a number of rows that fills no tile", [](Draft& d) { product(d, 67, kv_width(d), d.config.hidden); }},
    {"linear", "narrow", "as few outputs as there are heads", [](Draft& d) { product(d, 9, d.config.heads.count, d.config.hidden); }},
    {"linear", "long-sums", "the model's longest sums, with every term positive", [](Draft& d) {
       Rows& x = product(d, 3, 128, std::max(d.config.dense_width, d.config.heads.count * d.config.heads.dim));
       for (Rows* factor : {&x, &d["weight"]}) {
         for (float& value : factor->values()) value = std::abs(value);
       } }},
    {"linear", "cancellation", "ill-conditioned sums: large terms cancel, and small ones remain", [](Draft& d) {
       cancelling_product(d, 128); }},
    {"linear", "magnitudes", "rows of zeros, and rows beyond the range of F16", [](Draft& d) {
       scale_rows(product(d, 4, 128, d.config.hidden), {0, 1e-9F, 1, 1e6F}); }},

    {"scaled-linear", "typical", "the indexer's head weights", [](Draft& d) {
       set_head_scale(d);
       product(d, 33, d.config.indexer.heads.count, d.config.hidden); }},
    {"scaled-linear", "inexact-scale", "a scale that is no power of two, so it must follow the rounding", [](Draft& d) {
       d.set("scale", 0.3F);
       product(d, 33, d.config.indexer.heads.count, d.config.hidden); }},

    {"router-logits", "typical", "sums that stay in FP32", [](Draft& d) { product(d, 9, d.config.experts, d.config.hidden); }},
    {"router-logits", "cancellation", "ill-conditioned sums: large terms cancel, and small ones remain", [](Draft& d) {
       cancelling_product(d, d.config.experts); }},

    {"expert-linear", "fp8-up", "one input for all slots; at real size, an expert past 2^31 elements", [](Draft& d) {
       expert_product(d, {.all_slots = true}); }},
    {"expert-linear", "fp8-down", "an input for each slot", [](Draft& d) { expert_product(d, {.down = true}); }},
    {"expert-linear", "fp8-blocks", "input blocks of zeros, with an outlier, and below the scale's floor", uneven_blocks},
    {"expert-linear", "crowded", "more rows for one expert than a small tile holds", [](Draft& d) {
       expert_product(d, {.rows = 35}); }},
    {"expert-linear", "bf16", "a stack that is not quantised", [](Draft& d) { expert_product(d, {StackFormat::bf16}); }},

    {"nvfp4-linear", "decode", "one row, with every code in both halves of a byte", [](Draft& d) {
       nvfp4_product(d, 1, kv_width(d), d.config.hidden); }},
    {"nvfp4-linear", "edges", "rows, outputs and blocks of 16 that fill no tile", [](Draft& d) {
       nvfp4_product(d, 67, 130, d.config.hidden + nvfp4_block); }},
    {"nvfp4-linear", "scale-range", "block scales that are zero, subnormal in E4M3, and 448", [](Draft& d) {
       nvfp4_product(d, 3, 128, d.config.hidden);
       scale_rows(d["weight_scale"], {0, 5e-5F, 1, 1e3F}); }},

    {"nvfp4-expert-linear", "up", "one input for all slots, and a global scale for each expert", [](Draft& d) {
       expert_product(d, {StackFormat::nvfp4}); }},
    {"nvfp4-expert-linear", "down", "an input for each slot", [](Draft& d) {
       expert_product(d, {.format = StackFormat::nvfp4, .down = true}); }},
  };
  // clang-format on
}

}  // namespace step5::vectors
