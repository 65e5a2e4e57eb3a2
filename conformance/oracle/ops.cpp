#include "conformance/oracle/ops.hpp"

#include "conformance/oracle/uncertain.hpp"
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/scalar/rope.hpp"

namespace step5::oracle {
namespace {

struct Translation {
  Index tokens;

  /// The oracle does the rounding itself, since it follows the port's working type.
  template <class AnOp>
  static AnOp with_stored_weight(AnOp op) {
    if (std::exchange(op.weight.narrowed, false)) op.weights = bf16;
    return op;
  }

  static ops::Norm rotating(ops::Norm norm, Rope rope) {
    norm.bias.narrowed = false;
    norm.rope = rope;
    norm.frequencies = RopeTable(rope).frequencies();
    return with_stored_weight(norm);
  }

  AnyOp operator()(const auto& plain) const { return plain; }
  AnyOp operator()(const RmsNorm& op) const { return ops::Norm{op.weight, op.eps}; }
  AnyOp operator()(const FinalNorm& op) const {
    return ops::Norm{.weight = op.norm.weight, .eps = op.norm.eps, .input = bf16};
  }
  AnyOp operator()(const NormRope& op) const {
    return rotating({op.norm.weight, op.norm.eps}, op.rope);
  }
  AnyOp operator()(const LayerNormRope& op) const {
    return rotating({.weight = op.weight,
                     .eps = op.eps,
                     .bias = op.bias,
                     .weight_offset = 0,
                     .subtracts_mean = true,
                     .divides_by_deviation = true},
                    op.rope);
  }
  AnyOp operator()(const Linear& op) const { return ops::Linear{op.weight}; }
  AnyOp operator()(const ScaledLinear& op) const {
    return with_stored_weight(ops::Linear{op.linear.weight, op.scale});
  }
  AnyOp operator()(const RouterLogits& op) const { return ops::Linear{op.weight}; }
  AnyOp operator()(const ExpertLinear& op) const { return ops::ExpertLinear{op.stack}; }
  AnyOp operator()(const Summarize& op) const { return ops::Summarize{op.region}; }
  AnyOp operator()(const RegionScores& op) const {
    return ops::RegionScores{op.indexer, tokens / op.indexer.region};
  }
  AnyOp operator()(const SelectRegions& op) const {
    return ops::SelectRegions{op.indexer, ceil_div(tokens, op.indexer.region)};
  }
  AnyOp operator()(const SlidingAttention& op) const { return ops::Attention{op.heads, op.window}; }
  AnyOp operator()(const SparseAttention& op) const {
    return ops::Attention{op.heads, {}, op.region};
  }
  AnyOp operator()(const HeadGate& /*op*/) const { return ops::HeadGate{}; }
  AnyOp operator()(const Add& /*op*/) const { return ops::Add{}; }
  AnyOp operator()(const SwiGlu& op) const { return ops::SwiGlu{op.limit}; }
  AnyOp operator()(const TopExperts& op) const { return ops::TopExperts{{op.bias}, op.slots}; }
  AnyOp operator()(const RouterWeights& op) const {
    return ops::RouterWeights{{op.bias}, op.scale};
  }
  AnyOp operator()(const RoutedSum& /*op*/) const { return ops::RoutedSum{}; }
  AnyOp operator()(const BiasedLinear& op) const {
    ops::Linear product{op.weight};
    product.bias = op.bias;
    return product;
  }
  AnyOp operator()(const AddPositions& op) const {
    return ops::AddPositions{op.table, op.table_grid, op.grid};
  }
  AnyOp operator()(const GridRope& op) const {
    return ops::GridRope{op.grid, RopeTable({op.dim / 2, op.theta}).frequencies()};
  }
  AnyOp operator()(const TileAttention& op) const {
    return ops::Attention{.heads = op.heads, .patches = op.patches};
  }
  AnyOp operator()(const NarrowAdd& /*op*/) const { return ops::Add{}; }
  AnyOp operator()(const QuickGelu& /*op*/) const { return ops::QuickGelu{}; }
};

/// In units of fp32_error. A frequency is theta^−t. Rounding t costs t · ln theta ulps; the power
/// and the reciprocal are allowed ten more.
double frequency_error(float frequency) { return 10 + std::abs(std::log(frequency)); }

/// The union of the ranges [first, end) that ascending positions give.
template <class RangeOf>
Positions cover(const Positions& positions, RangeOf range_of) {
  Positions covered;
  for (const Index position : positions) {
    const auto [first, end] = range_of(position);
    for (Index row = covered.empty() ? first : std::max(first, covered.back() + 1); row < end;
         ++row) {
      covered.push_back(row);
    }
  }
  return covered;
}

}  // namespace

std::vector<float> ScaleGrid::stored_row(const Matrix& matrix, Index row) const {
  std::vector<float> values = matrix.row(row);
  for (std::size_t i = 0; swaps_pairs && i < values.size(); i += 2)
    std::swap(values[i], values[i + 1]);
  return values;
}

ScaleGrid Nvfp4Reading::scales_of(const Weight& weight, Index matrix, Format scaled) const {
  const float g = weight.global_scale(matrix);
  return {
      .scales = {inverts_global_scale ? 1 / g : g}, .scaled = scaled, .swaps_pairs = swaps_nibbles};
}

ScaleGrid ScaleEdit::operator()(ScaleGrid grid, Index matrix) const {
  if (id == 0) return grid;
  for (float& scale : grid.scales) scale = changed(scale, matrix);
  return grid;
}

bool ops::ExpertLinear::has_fp8_inputs(const Recipe& recipe) const {
  return input_coding(recipe) == fp8_blocks;
}

Coding ops::ExpertLinear::input_coding(const Recipe& recipe) const {
  if (input) return *input;
  return stack.is_fp8() && quantizes_input && recipe.actual(e4m3) == e4m3 ? fp8_blocks : Coding{};
}

ScaleGrid ops::ExpertLinear::scales_of(Index expert) const {
  if (!stack.is_fp8())
    return scale_edit(reading.scales_of(stack.values, expert, dequantized), expert);
  const Index rows = stack.scales.spec.shape[1];
  const Index columns = stack.scales.spec.shape[2];
  std::vector<float> stored = scale_edit({stack.scales_of(expert)}, expert).scales;
  if (scale_power != 1) {
    for (float& scale : stored) scale = static_cast<float>(std::pow(scale, scale_power));
  }
  if (scale_order == ScaleOrder::indexed_by_column) return {stored, 1, rows, dequantized};
  ScaleGrid grid{stored, columns, 1, dequantized};
  for (Index i = 0; scale_order == ScaleOrder::listed_by_column && i < rows * columns; ++i) {
    grid.scales[i] = stored[i % rows * columns + i / rows];
  }
  return grid;
}

// Iterating adds the constant's rounding and the product's, once for each step.
double ops::Norm::angle_error(Index j) const {
  return frequency_error(frequencies[j]) + static_cast<double>(iterates_angles ? j : 0);
}

float ops::GridRope::angle(Index patch, Index pair) const {
  const bool is_by_column = (pair < std::ssize(frequencies)) != swaps_axes;
  const Index coordinate = is_by_column ? patch % grid : patch / grid;
  return static_cast<float>(coordinate) * coordinate_scale * frequencies[pair % frequencies.size()];
}

double ops::GridRope::angle_error(Index pair) const {
  const float frequency = frequencies[pair % frequencies.size()];
  return frequency == 1 && coordinate_scale == 1 ? 0 : frequency_error(frequency) * fp32_error;
}

Coding with_stored_scale(Coding coding, const Weight& weight, Index matrix) {
  if (coding.stored_scale == StoredScale::none) return coding;
  TensorSpec spec = nvfp4_tensors(weight.spec).global_scales;
  spec.name = weight.spec.name.substr(0, weight.spec.name.rfind('.')) + ".input_scale";
  if (!weight.source->contains(spec.name))
    throw InputError("tensor {} is missing, expected it since the profile names it", spec.name);
  weight.source->require(spec);
  const std::vector<float> scales = weight.source->read(spec, 0, 1).floats();
  const bool is_own = std::exchange(coding.stored_scale, StoredScale::none) == StoredScale::own;
  coding.global_scale = is_own ? scales.at(matrix) : std::ranges::max(scales);
  if (std::isnormal(*coding.global_scale) && *coding.global_scale > 0) return coding;
  throw InputError("tensor {} has {}, expected a positive scale", spec.name, *coding.global_scale);
}

std::vector<float> ops::Attention::scales() const {
  return head_scales ? head_scales.floats() : std::vector(heads.count, attention_scale(heads.dim));
}

Recipe recipe_of(const Op& op, Tap tap, Index tokens) {
  // Only the model's own inputs are rounded as they are moved.
  const bool rounds = !is_move(tap) || tap == Tap::next_embed || tap == Tap::vision_patches;
  return {std::visit(Translation{tokens}, op), rounds ? format_of(type_of(tap)) : f32};
}

Positions rows_needed(const Recipe& recipe, Index input, const Positions& positions) {
  using Range = std::pair<Index, Index>;
  if (const auto* op = std::get_if<ops::Attention>(&recipe.op); op && (input == 1 || input == 2)) {
    return cover(positions, [&](Index p) { return Range(op->earliest(p), op->latest(p) + 1); });
  }
  if (const auto* op = std::get_if<Embed>(&recipe.op)) return shifted(positions, op->ahead);
  if (const auto* op = std::get_if<Windows>(&recipe.op)) {
    std::set<Index> sources;
    for (const Index window : positions) {
      for (Index cell = 0; cell < Windows::cells; ++cell) sources.insert(op->source(window, cell));
    }
    return {sources.lower_bound(0), sources.end()};
  }
  if (const auto* op = std::get_if<ops::Summarize>(&recipe.op)) {
    return cover(positions, [&](Index r) { return Range(r * op->region, (r + 1) * op->region); });
  }
  if (const auto* op = std::get_if<ops::RegionScores>(&recipe.op); op && input == 2) {
    return cover(positions, [&](Index p) { return Range(0, p / op->indexer.region); });
  }
  return positions;
}

}  // namespace step5::oracle
