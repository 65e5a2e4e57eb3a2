#include "conformance/vectors/cases/blueprint.hpp"
#include "ref_cpu/formats/numbers.hpp"

namespace step5::vectors {
namespace {

/// From zero, past the size at which eps takes over, to one whose square overflows F16.
const std::vector<float> row_sizes{0, 1e-12F, 1e-4F, 3e-3F, 3e-2F, 1, 3e2F, 1e8F};

Rows& row_norm(Draft& d, Index rows) {
  d.set("eps", d.config.eps);
  d.draw("weight", DType::f32, {d.config.hidden}, 0.25);
  return d.draw("x", DType::f32, {rows, d.config.hidden});
}

Index rope_table(Draft& d, Rope rope, const Positions& positions) {
  d.set("rope_span", static_cast<double>(rope.span));
  d.set("rope_theta", rope.theta);
  return std::ssize(d.positions(positions));
}

Index place_for_rope(Draft& d, Rope rope, const Positions& positions) {
  d.set("eps", d.config.eps);
  return rope_table(d, rope, positions);
}

Rows& head_norm(Draft& d, Index heads, Index dim, Rope rope, const Positions& positions) {
  d.draw("weight", DType::f32, {dim}, 0.25, 0.5);
  return d.draw("x", DType::bf16, {place_for_rope(d, rope, positions), heads, dim});
}

Rope indexer_rope(const Draft& d) { return {d.config.indexer.rope_span, d.layer(true).rope.theta}; }

/// The indexer's norm weights are stored in F32, and rounded as they are loaded.
void keep_to_bf16(Rows& weights) {
  for (float& weight : weights.values()) weight = bf(weight);
}

Rows& query_norm(Draft& d, const Positions& positions) {
  const Heads& heads = d.config.indexer.region > 0 ? d.config.indexer.heads : d.config.heads;
  Rows& x = head_norm(d, heads.count, heads.dim, indexer_rope(d), positions);
  keep_to_bf16(d["weight"]);
  return x;
}

Rows& key_norm(Draft& d, const Positions& positions, double mean = 0) {
  const Index dim = d.config.indexer.heads.dim;
  keep_to_bf16(d.draw("weight", DType::f32, {dim}, 0.25, 1));
  keep_to_bf16(d.draw("bias", DType::f32, {dim}, 0.25));
  return d.draw("x", DType::bf16, {place_for_rope(d, indexer_rope(d), positions), dim}, 1, mean);
}

const Positions early_positions{0, 1, 2, 7, 23, 100, 255, 256};

/// Just past what BF16, F16 and 16-bit integers can count, and the last.
Positions late_positions(const Draft& d) {
  Positions late{257, 2049, 32769, 65537, 262145};
  std::erase_if(late, [&](Index position) { return position >= d.config.max_positions; });
  late.push_back(d.config.max_positions - 1);
  return late;
}

}  // namespace

Blueprints norm_blueprints() {
  // clang-format off
  Blueprints all{
    {"norm-rope", "sliding", "a sliding layer's queries", [](Draft& d) {
       head_norm(d, d.config.heads.count, d.config.heads.dim, d.layer(false).rope, early_positions); }},
    {"norm-rope", "full", "a full layer's keys, with its own span and theta", [](Draft& d) {
       head_norm(d, d.config.heads.groups, d.config.heads.dim, d.layer(true).rope, early_positions); }},
    {"norm-rope", "indexer", "the indexer's queries, rotated over a few dimensions", [](Draft& d) {
       query_norm(d, early_positions); }},
    {"norm-rope", "indexer-magnitudes", "the indexer's queries: zeros, near eps, and huge", [](Draft& d) {
       scale_rows(query_norm(d, early_positions), row_sizes); }},
    {"norm-rope", "indexer-long-positions", "the indexer's queries, late in a long context", [](Draft& d) {
       query_norm(d, late_positions(d)); }},
    {"norm-rope", "magnitudes", "heads of zeros, near eps, and huge", [](Draft& d) {
       scale_rows(head_norm(d, d.config.heads.groups, d.config.heads.dim, d.layer(false).rope, early_positions), row_sizes); }},
    {"norm-rope", "long-positions", "positions that a narrow type or a short table cannot hold", [](Draft& d) {
       head_norm(d, d.config.heads.groups, d.config.heads.dim, d.layer(true).rope, late_positions(d)); }},

    {"layer-norm-rope", "typical", "the indexer's keys", [](Draft& d) { key_norm(d, early_positions); }},
    {"layer-norm-rope", "offset", "a mean far above the deviation", [](Draft& d) { key_norm(d, early_positions, 6); }},
    {"layer-norm-rope", "magnitudes", "rows of zeros, near eps, and huge", [](Draft& d) {
       scale_rows(key_norm(d, early_positions), row_sizes); }},
    {"layer-norm-rope", "long-positions", "positions that a narrow type or a short table cannot hold", [](Draft& d) {
       key_norm(d, late_positions(d)); }},

    {"rope-table", "sliding", "a sliding layer's cosines and sines, early and late", [](Draft& d) {
       rope_table(d, d.layer(false).rope, united(early_positions, late_positions(d))); }},
    {"rope-table", "full", "a full layer's, with its own span and theta", [](Draft& d) {
       rope_table(d, d.layer(true).rope, united(early_positions, late_positions(d))); }},
    {"rope-table", "indexer", "the indexer's, over a few dimensions", [](Draft& d) {
       rope_table(d, indexer_rope(d), united(early_positions, late_positions(d))); }},
  };
  for (const char* op : {"rms-norm", "final-norm"}) {
    all.insert(all.end(), {
      {op, "typical", "rows of the residual", [](Draft& d) { row_norm(d, 5); }},
      {op, "magnitudes", "rows of zeros, near eps, and huge", [](Draft& d) {
         scale_rows(row_norm(d, std::ssize(row_sizes)), row_sizes); }},
      {op, "outliers", "one element dwarfs its row: the first, the last, or any", [](Draft& d) {
         Rows& x = row_norm(d, 3);
         x[0].front() = 3e4F;
         x[1].back() = -3e4F;
         x[2][d.below(x.width())] = 700; }},
      {op, "faint-weights", "weights near -1, so that w + 1 keeps few of their bits", [](Draft& d) {
         row_norm(d, 3);
         d.draw("weight", DType::f32, {d.config.hidden}, 0.01, -1); }},
    });
  }
  // clang-format on
  return all;
}

}  // namespace step5::vectors
