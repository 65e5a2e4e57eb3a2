#include "conformance/vectors/part_signatures.hpp"

namespace step5::vectors {
namespace {

constexpr Index widest_grid = 256;

/// Reads `grid`, and the patches of that grid that are given.
Index read_patches(Operands& in) {
  const Index grid = in.count("grid", 1, widest_grid);
  const Index last = in.read_positions().back();
  if (last >= grid * grid)
    in.fail("input positions holds {}, expected 0 to {}", last, grid * grid - 1);
  return grid;
}

BiasedLinear read_affine(Operands& in, Index inputs) {
  const Weight weight = in.weight("weight", DType::bf16, {any_length, inputs});
  return {weight, in.weight("bias", DType::bf16, {weight.spec.rows()})};
}

}  // namespace

Task norm_concat_task(Operands& in) {
  const Rows embeds = in.rows("embeds", DType::bf16, {any_length});
  const Shape row{embeds.width()};
  const float eps = in.positive("eps");
  return {{{RmsNorm{in.weight("embed_weight", DType::f32, row), eps}, Tap::embed_norm, {0}},
           {FinalNorm{{in.weight("hidden_weight", DType::f32, row), eps}}, Tap::hidden_norm, {1}},
           {Join{row[0]}, Tap::joined, {2, 3}}},
          {embeds, in.rows("hidden", DType::f32, row)},
          {2 * row[0]}};
}

Task positions_task(Operands& in) {
  const Index table_grid = in.count("table_grid", 1, widest_grid);
  const Weight table = in.weight("table", DType::bf16, {table_grid * table_grid, any_length});
  const AddPositions op{table, table_grid, read_patches(in)};
  const Shape row{table.spec.columns()};
  return {{{op, Tap::vision_positioned}}, {in.rows("x", DType::bf16, row)}, row};
}

Task layer_norm_task(Operands& in) {
  const Rows x = in.rows("x", DType::bf16, {any_length});
  const Shape row{x.width()};
  const LayerNormRope op{in.weight("weight", DType::bf16, row),
                         in.weight("bias", DType::bf16, row),
                         in.positive("eps"),
                         {}};
  return {{{op, Tap::vision_attn_norm}}, {x}, row};
}

Task biased_linear_task(Operands& in) {
  const Rows x = in.rows("x", DType::bf16, {any_length});
  const BiasedLinear op = read_affine(in, x.width());
  return {{{op, Tap::vision_qkv}}, {x}, {op.weight.spec.rows()}};
}

Task grid_rope_task(Operands& in) {
  const Shape x = in.shape("x", DType::bf16, {any_length, any_length, any_length});
  if (x[2] % 4 != 0) in.fail("input x has heads of {}, expected a multiple of 4", x[2]);
  const GridRope op{x[2], read_patches(in), in.positive("rope_theta")};
  return {{{op, Tap::vision_q_rope}}, {in.rows("x", DType::bf16, {x[1], x[2]})}, {x[1], x[2]}};
}

Task tile_attention_task(Operands& in) {
  const Shape keys = in.shape("keys", DType::bf16, {any_length, any_length, any_length});
  const Index last = in.read_positions().back();
  if (last >= keys[0]) in.fail("input positions holds {}, expected 0 to {}", last, keys[0] - 1);
  const Shape row{keys[1], keys[2]};
  return {{{TileAttention{{keys[1], keys[1], keys[2]}, keys[0]}, Tap::vision_attn_heads}},
          {in.rows("q", DType::bf16, row), in.table("keys", DType::bf16, keys),
           in.table("values", DType::bf16, keys)},
          row};
}

Task layer_scale_task(Operands& in) {
  const Rows x = in.rows("x", DType::bf16, {any_length});
  const Shape row{x.width()};
  return {{{LayerScale{in.weight("gamma", DType::bf16, row)}, Tap::vision_attn_scaled}}, {x}, row};
}

Task quick_gelu_task(Operands& in) {
  const Rows x = in.rows("x", DType::bf16, {any_length});
  return {{{QuickGelu{}, Tap::vision_mlp_act}}, {x}, {x.width()}};
}

Task downsample_task(Operands& in) {
  const Index grid = in.count("grid", 2, widest_grid);
  if (grid % 2 != 0) in.fail("setting grid is {}, expected an even number", grid);
  const Rows x = in.table("x", DType::bf16, {grid * grid, any_length});
  const BiasedLinear op = read_affine(in, x.width() * Windows::cells);
  return {{{Windows{grid}, Tap::vision_windows1}, {op, Tap::vision_down1}},
          {x},
          {op.weight.spec.rows()}};
}

}  // namespace step5::vectors
