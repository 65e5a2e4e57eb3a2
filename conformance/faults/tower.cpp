#include "conformance/faults/edits.hpp"
#include "conformance/faults/parts.hpp"

namespace step5 {
namespace {

using namespace fault_edits;

/// The fault outweighs the angles' rounding, which is then not told apart before it is found.
std::vector<Variant> rotations_in_fp32() {
  const Taps ropes{vision_q_rope, vision_k_rope};
  const Edit products = set(&ops::GridRope::products, f32);
  const Edit whole = both(set(&ops::GridRope::table, f32), products);
  std::vector<Variant> variants{{ropes, whole}, {ropes, products}};
  for (const Edit& edit : {whole, products}) {
    for (const oracle::Format& angles : {f32, bf16})
      variants.push_back({ropes, both(edit, set(&ops::GridRope::angles, angles))});
  }
  return variants;
}

/// A wrong rotation hides how the angles and the products were rounded, so each way is a form of
/// it.
std::vector<Variant> in_any_precision(const Edit& edit) {
  const Taps ropes{vision_q_rope, vision_k_rope};
  std::vector<Variant> variants{{ropes, edit}};
  for (const auto& [angles, rest] : {std::pair(f32, f32), {f32, bf16}, {bf16, bf16}}) {
    variants.push_back(
        {ropes, [edit, angles = angles, rest = rest](Recipe& recipe, const Site& site) {
           auto& op = std::get<ops::GridRope>(recipe.op);
           op.angles = angles;
           op.table = op.products = rest;
           return edit(recipe, site);
         }});
  }
  return variants;
}

bool stretch_coordinates(Recipe& recipe, const Site& site) {
  auto& op = std::get<ops::GridRope>(recipe.op);
  op.coordinate_scale =
      static_cast<float>(site.model.config.parts.tower.overview_grid) / static_cast<float>(op.grid);
  return op.coordinate_scale != 1;
}

Edit resampling(ops::AddPositions::Resampling way) {
  return [=](Recipe& recipe, const Site& /*site*/) {
    auto& op = std::get<ops::AddPositions>(recipe.op);
    op.resampling = way;
    return way == ops::AddPositions::Resampling::none ? op.grid < op.table_grid
                                                      : op.grid != op.table_grid;
  };
}

/// A convolution's input should be [channel, cell], and is [cell, channel].
bool put_channels_last(Recipe& recipe, const Site& site) {
  const Index inputs = std::get<ops::Linear>(recipe.op).weight.spec.columns();
  const Index channels =
      site.id.tap == vision_patch_embed ? TowerConfig::channels : inputs / Windows::cells;
  recipe.row_edits.push_back({0, [=](Index /*position*/, Index column) {
                                return RowEdit::Source{column % channels * (inputs / channels) +
                                                       column / channels};
                              }});
  return true;
}

bool leave_unscaled(Recipe& recipe, const Site& /*site*/) {
  recipe.op = Columns{0, std::get<LayerScale>(recipe.op).weight.spec.shape};
  return true;
}

bool drop_bias(Recipe& recipe, const Site& /*site*/) {
  std::get<ops::Linear>(recipe.op).bias = {};
  return true;
}

std::vector<Variant> as_rms_norms(const Taps& norms) {
  const Edit rms =
      both(set(&ops::Norm::subtracts_mean, false), set(&ops::Norm::divides_by_deviation, false));
  return {{norms, rms},
          {norms, both(rms, change<ops::Norm>([](ops::Norm& op, const Site&) { op.bias = {}; }))}};
}

}  // namespace

std::vector<Fault> tower_faults() {
  using Resampling = ops::AddPositions::Resampling;
  using Curve = ops::QuickGelu::Curve;
  constexpr Verdict wrong = Verdict::wrong;
  constexpr Verdict approximate = Verdict::approximate;
  const Taps norms{vision_pre_norm, vision_attn_norm, vision_ffn_norm};
  const Taps ropes{vision_q_rope, vision_k_rope};
  const Taps scales{vision_attn_scaled, vision_mlp_scaled};

  // clang-format off
  return {
    {"vision-patch-order", wrong, "flattened a patch with its channels last",
     "A patch's pixels go channel, row, column, as conv1's weights do.",
     {{{vision_patch_embed}, put_channels_last}}},
    {"vision-positions-corner", wrong, "took a crop's positions from the top left of the table",
     "Resample the whole table to the crop's grid.", {{{vision_positioned}, resampling(Resampling::none)}}},
    {"vision-positions-aligned", wrong, "resampled the position table with its corners aligned",
     "Resample bilinearly with align_corners=False.", {{{vision_positioned}, resampling(Resampling::by_corners)}}},
    {"vision-norm-plus-one", wrong, "scaled a LayerNorm by w + 1",
     "Unlike the text model's, the tower's norm weights are plain.", over({norms}, set(&ops::Norm::weight_offset, 1))},
    {"vision-norm-rms", wrong, "did not subtract the mean in the tower's norms",
     "They are LayerNorms, with a weight and a bias.", as_rms_norms(norms)},
    {"vision-bias-missing", wrong, "left out a bias of the tower",
     "Every product has one, except conv1 and the projector.",
     over({{vision_qkv, vision_attn_out, vision_mlp_up, vision_mlp_out, vision_down1, vision_down2},
           {vision_qkv}, {vision_attn_out}, {vision_mlp_up}, {vision_mlp_out}, {vision_down1, vision_down2}}, drop_bias)},
    {"vision-axes-swapped", wrong, "exchanged the two axes of the tower's RoPE",
     "The first half of a head turns by the patch's column, and the second by its row.",
     in_any_precision(set(&ops::GridRope::swaps_axes, true))},
    {"vision-rope-halves", wrong, "rotated dimension j with j + 48 in the tower",
     "Unlike the text model, the tower rotates the pairs (2j, 2j + 1).",
     in_any_precision(set(&ops::GridRope::adjacent_pairs, false))},
    {"vision-rope-stretched", wrong, "stretched a crop's coordinates to the overview's grid",
     "A crop's rows and columns count 0, 1, 2 and so on.", in_any_precision(stretch_coordinates)},
    {"vision-rope-fp32", approximate, "rotated in FP32 in the tower",
     "Round the cosine, the sine and each product to BF16, or accept `approximate`.",
     rotations_in_fp32()},
    {"vision-causal", wrong, "masked later patches",
     "Every patch attends to its whole tile.", {{{vision_attn_heads}, set(&ops::Attention::patches, 0)}}},
    {"vision-scale-missing", wrong, "left out the layer scales",
     "Multiply by ls_1.gamma and ls_2.gamma before adding to the residual.",
     over({scales, {vision_attn_scaled}, {vision_mlp_scaled}}, leave_unscaled)},
    {"vision-scale-fused", approximate, "did not round between the layer scale and the residual's sum",
     "Round the scaled value to BF16, then add, or accept `approximate`.", over({scales}, output_in(f32))},
    {"vision-residual-fp32", approximate, "kept the tower's residual in FP32",
     "Unlike the text model's, it is BF16.", over({{vision_attn_residual, vision_out}}, output_in(f32))},
    {"vision-gelu", wrong, "used GELU in place of quick GELU",
     "The activation is x · sigmoid(1.702 · x).",
     {{{vision_mlp_act}, set(&ops::QuickGelu::curve, Curve::erf)},
      {{vision_mlp_act}, set(&ops::QuickGelu::curve, Curve::tanh)}}},
    {"vision-gelu-fused", approximate, "did not round inside quick GELU",
     "Round 1.702 · x and its sigmoid to BF16, or accept `approximate`.",
     {{{vision_mlp_act}, set(&ops::QuickGelu::steps, f32)}}},
    {"vision-window-order", wrong, "flattened a convolution's window with its channels last",
     "The downsamplers' weights go channel, row, column.",
     over({{vision_down1, vision_down2}}, put_channels_last)},
    {"vision-padding", wrong, "padded the downsamplers at the bottom and right",
     "Pad each side with one row of zeros, so that the first window is centred on the first patch.",
     over({{vision_windows1, vision_windows2}}, set(&Windows::padding, 0))},
  };
  // clang-format on
}

}  // namespace step5
