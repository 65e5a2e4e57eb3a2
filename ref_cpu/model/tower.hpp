// The vision tower on one tile, for the executors that layer.hpp describes. Every value is BF16,
// the residual too. The model must be one from tower_of().
#pragma once

#include "ref_cpu/checkpoint/model.hpp"
#include "ref_cpu/model/ops.hpp"
#include "ref_cpu/model/taps.hpp"

namespace step5 {

inline LayerNormRope layer_norm(const Affine& w, float eps) { return {w.weight, w.bias, eps, {}}; }
inline BiasedLinear biased(const Affine& w) { return {w.weight, w.bias}; }

/// `pixels` has a row for each patch, in the order channel, row, column.
template <class Executor, class Value>
Value run_patches(Executor& run, const Model& model, const Value& pixels) {
  const Config& c = model.config;
  const TowerConfig& tower = c.parts.tower;
  const TowerWeights& w = model.tower;

  Value x = run(Tap::vision_patches, Columns{0, {tower.patch_values()}}, pixels);
  x = run(Tap::vision_patch_embed, Linear{w.patch_embed}, x);
  x = run(Tap::vision_positioned, AddPositions{w.positions, tower.overview_grid, c.grid}, x);
  return run(Tap::vision_pre_norm, layer_norm(w.pre_norm, c.eps), x);
}

template <class Executor, class Value>
Value tile_attention(Executor& run, const Config& c, const BlockWeights& w, const Value& x) {
  const GridRope rope{c.heads.dim, c.grid, c.parts.tower.theta};
  const auto third = [&](Index i) { return Columns{i * c.hidden, {c.heads.count, c.heads.dim}}; };

  Value qkv = run(Tap::vision_qkv, biased(w.qkv), x);
  Value q = run(Tap::vision_q_rope, rope, run(Tap::vision_q, third(0), qkv));
  Value k = run(Tap::vision_k_rope, rope, run(Tap::vision_k, third(1), qkv));
  Value v = run(Tap::vision_v, third(2), qkv);

  const auto& keys = run.history(Tap::vision_k_rope, k, Reach::everything());
  const auto& values = run.history(Tap::vision_v, v, Reach::everything());
  Value heads =
      run(Tap::vision_attn_heads, TileAttention{c.heads, c.grid * c.grid}, q, keys, values);
  return run(Tap::vision_attn_out, biased(w.attn_out), heads);
}

template <class Executor, class Value>
Value run_block(Executor& run, const Model& model, Index index, const Value& r) {
  const Config& c = model.config;
  const BlockWeights& w = model.tower.blocks[index];

  Value x = run(Tap::vision_attn_norm, layer_norm(w.attn_norm, c.eps), r);
  x = run(Tap::vision_attn_scaled, LayerScale{w.attn_scale}, tile_attention(run, c, w, x));
  Value attended = run(Tap::vision_attn_residual, NarrowAdd{}, r, x);

  x = run(Tap::vision_ffn_norm, layer_norm(w.ffn_norm, c.eps), attended);
  x = run(Tap::vision_mlp_up, biased(w.up), x);
  x = run(Tap::vision_mlp_act, QuickGelu{}, x);
  x = run(Tap::vision_mlp_out, biased(w.down), x);
  x = run(Tap::vision_mlp_scaled, LayerScale{w.mlp_scale}, x);
  return run(Tap::vision_out, NarrowAdd{}, attended, x);
}

/// Two convolutions and the projector. There is no norm before them, and no activation between.
template <class Executor, class Value>
Value run_projector(Executor& run, const Model& model, const Value& r) {
  const Index grid = model.config.grid;
  const TowerWeights& w = model.tower;

  const auto& fine = run.history(Tap::vision_out, r, Reach::everything());
  Value x = run(Tap::vision_down1, biased(w.down1), run(Tap::vision_windows1, Windows{grid}, fine));
  const auto& half = run.history(Tap::vision_down1, x, Reach::everything());
  x = run(Tap::vision_down2, biased(w.down2), run(Tap::vision_windows2, Windows{grid / 2}, half));
  return run(Tap::vision_image_rows, Linear{w.projector}, x);
}

}  // namespace step5
