// The cases of the prediction stages and of the vision tower.
#include <cmath>

#include "conformance/vectors/cases/blueprint.hpp"

namespace step5::vectors {
namespace {

/// From zero, past the size at which eps takes over, to one whose square overflows F16.
const std::vector<float> norm_sizes{0, 1e-4F, 3e-3F, 1, 3e2F, 1e8F};

const TowerConfig& tower_in(const Draft& d) { return d.config.parts.tower; }

void norm_concat(Draft& d, Index rows) {
  d.set("eps", d.config.eps);
  for (const char* name : {"embed_weight", "hidden_weight"})
    d.draw(name, DType::f32, {d.config.hidden}, 0.25);
  d.draw("embeds", DType::bf16, {rows, d.config.hidden}, 0.02);
  d.draw("hidden", DType::f32, {rows, d.config.hidden}, 4);
}

/// The corners, a step along each axis, and some others.
Index some_patches(Draft& d, Index grid) {
  const Index count = grid * grid;
  const Positions corners{0, 1, grid - 1, grid, count - grid, count - 1};
  return std::ssize(d.positions(united(corners, d.some_of(position_range(0, count), 10))));
}

void positions_of(Draft& d, Index grid) {
  const TowerConfig& tower = tower_in(d);
  d.set("grid", static_cast<double>(grid));
  d.set("table_grid", static_cast<double>(tower.overview_grid));
  d.draw_fixed("table", DType::bf16, {tower.overview_grid * tower.overview_grid, tower.width}, 0.5);
  d.draw("x", DType::bf16, {some_patches(d, grid), tower.width});
}

Rows& tower_norm(Draft& d, double mean = 0) {
  d.set("eps", tower_in(d).eps);
  d.draw("weight", DType::bf16, {tower_in(d).width}, 0.25, 1);
  d.draw("bias", DType::bf16, {tower_in(d).width}, 0.125);
  return d.draw("x", DType::bf16, {std::ssize(norm_sizes), tower_in(d).width}, 1, mean);
}

void affine(Draft& d, Index outputs, Index inputs, double bias = 0.125) {
  d.draw_fixed("weight", DType::bf16, {outputs, inputs}, 1 / std::sqrt(inputs));
  d.draw("bias", DType::bf16, {outputs}, bias);
}

void biased_product(Draft& d, Index outputs, Index inputs, double bias = 0.125) {
  affine(d, outputs, inputs, bias);
  d.draw("x", DType::bf16, {5, inputs});
}

Shape heads_of(const Draft& d, Index rows) {
  return {rows, tower_in(d).heads, tower_in(d).width / tower_in(d).heads};
}

void grid_rope(Draft& d, Index grid) {
  d.set("grid", static_cast<double>(grid));
  d.set("rope_theta", tower_in(d).theta);
  d.draw("x", DType::bf16, heads_of(d, some_patches(d, grid)));
}

/// Every other query is aimed at the first or the last key, so that losing one of those shows.
void tile_attention(Draft& d, Index grid) {
  Rows& q = d.draw("q", DType::bf16, heads_of(d, some_patches(d, grid)), 1.5);
  const Rows& keys = d.draw("keys", DType::bf16, heads_of(d, grid * grid));
  d.draw_fixed("values", DType::bf16, heads_of(d, grid * grid), 1);
  for (Index row = 0; row < q.size(); row += 2)
    std::ranges::copy(keys[row % 4 == 0 ? keys.size() - 1 : 0], q[row].begin());
}

Rows& gelu_inputs(Draft& d) { return d.draw("x", DType::bf16, {3, tower_in(d).mlp_width}, 2); }

/// The grid is small and the outputs few, since the weights take many megabytes.
void downsample(Draft& d) {
  constexpr Index grid = 6;
  d.set("grid", grid);
  affine(d, 128, tower_in(d).width * 9);
  d.draw("x", DType::bf16, {grid * grid, tower_in(d).width});
}

}  // namespace

Blueprints part_blueprints() {
  // clang-format off
  return {
    {"mtp-norm-concat", "typical", "embeddings and rows of the residual", [](Draft& d) { norm_concat(d, 5); }},
    {"mtp-norm-concat", "magnitudes", "rows of zeros, near eps, and huge", [](Draft& d) {
       norm_concat(d, std::ssize(norm_sizes));
       scale_rows(d["embeds"], {norm_sizes.rbegin(), norm_sizes.rend()});
       scale_rows(d["hidden"], norm_sizes); }},

    {"vision-positions", "overview", "the table as it is", [](Draft& d) { positions_of(d, tower_in(d).overview_grid); }},
    {"vision-positions", "crop", "the table, resampled", [](Draft& d) { positions_of(d, tower_in(d).crop_grid); }},
    {"vision-layer-norm", "offset", "a mean far above the deviation", [](Draft& d) { tower_norm(d, 6); }},
    {"vision-layer-norm", "magnitudes", "rows of zeros, near eps, and huge", [](Draft& d) {
       scale_rows(tower_norm(d), norm_sizes); }},
    {"vision-linear", "typical", "the projection of q, k and v", [](Draft& d) {
       biased_product(d, 3 * tower_in(d).width, tower_in(d).width); }},
    {"vision-linear", "large-bias", "the MLP's output, with a bias that outweighs the sum", [](Draft& d) {
       biased_product(d, tower_in(d).width, tower_in(d).mlp_width, 8); }},
    {"vision-rope", "overview", "the corners and other patches", [](Draft& d) { grid_rope(d, tower_in(d).overview_grid); }},
    {"vision-rope", "crop", "a crop, whose coordinates are not stretched", [](Draft& d) { grid_rope(d, tower_in(d).crop_grid); }},
    {"vision-attention", "overview", "keys that fill no whole block of 64", [](Draft& d) {
       tile_attention(d, tower_in(d).overview_grid); }},
    {"vision-attention", "crop", "a crop's keys", [](Draft& d) { tile_attention(d, tower_in(d).crop_grid); }},
    {"vision-scale", "typical", "a factor for each column", [](Draft& d) {
       d.draw("gamma", DType::bf16, {tower_in(d).width}, 0.125, 0.5);
       d.draw("x", DType::bf16, {5, tower_in(d).width}); }},
    {"vision-gelu", "typical", "the MLP's width", [](Draft& d) { gelu_inputs(d); }},
    {"vision-gelu", "saturated", "zeros, and arguments whose exponential overflows", [](Draft& d) {
       cycle(gelu_inputs(d).values(), {0, -0.0F, 1e-3F, -7, 7, -12, 12, -53, 53, -1e4F, 1e4F}); }},
    {"vision-downsample", "typical", "windows at the padded edges and inside", downsample},
  };
  // clang-format on
}

}  // namespace step5::vectors
