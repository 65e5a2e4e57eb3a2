// The operations that the model is made of, as plain descriptions. ref_cpu/scalar defines what
// they compute. Each comment gives the inputs, then the result.
#pragma once

#include <stdexcept>
#include <variant>

#include "ref_cpu/checkpoint/config.hpp"
#include "ref_cpu/checkpoint/weight.hpp"
#include "ref_cpu/model/positions.hpp"

namespace step5 {

/// token → its row of the table, or the image row that comes with it (see inputs.hpp)
struct Embed {
  Weight table;
  Index ahead = 0;  ///< the token at position p makes row p − ahead
};

/// Marks an op that release 0.1 lacked. A visitor written for that release has an overload for each
/// of its ops, and still compiles through this conversion. The text model never calls it. The
/// project's own visitors do without, since it would hide a missing overload.
#ifdef STEP5_OWN_SOURCES
#define STEP5_LATER_OP
#else
#define STEP5_LATER_OP \
  operator Embed() const { throw std::logic_error("this visitor is older than the op"); }
#endif

/// x → bf(norm(x)). The weight is centred on zero.
struct RmsNorm {
  Weight weight;
  float eps;
};

/// x → bf(norm(bf(x)))
struct FinalNorm {
  RmsNorm norm;
};

/// x → bf(W·x)
struct Linear {
  Weight weight;
};

/// x → bf(W·x) · scale
struct ScaledLinear {
  Linear linear;
  float scale;
};

/// heads → rope(bf(norm(head))) for each head
struct NormRope {
  RmsNorm norm;
  Rope rope;
};

/// x → rope(bf(layer_norm(x))). The weight is plain.
struct LayerNormRope {
  Weight weight;
  Weight bias;
  float eps;
  Rope rope;
};

/// history of keys, history of z → one E4M3 row for each complete region in them
struct Summarize {
  Index region;
};

/// queries, head weights, history of summaries → [group, region], zero for non-candidates
struct RegionScores {
  IndexerConfig indexer;
};

/// scores → [group, topk + 1]: the kept regions ascending, the query's own, then −1
struct SelectRegions {
  IndexerConfig indexer;
};

/// queries, history of keys, history of values → heads
struct SlidingAttention {
  Heads heads;
  Index window;
};

/// queries, history of keys, history of values, regions → heads
struct SparseAttention {
  Heads heads;
  Index region;
};

/// heads, one gate for each → bf(head · bf(sigmoid(gate)))
struct HeadGate {};

/// a, b → a + b in FP32
struct Add {};

/// gate, up → bf(min(silu(gate), limit) · clamp(up))
struct SwiGlu {
  float limit;
};

/// x → W·x in FP32, not rounded
struct RouterLogits {
  Weight weight;
};

/// logits → the ids of the best experts, highest first
struct TopExperts {
  Weight bias;
  Index slots;
};

/// logits, ids → each slot's weight
struct RouterWeights {
  Weight bias;
  float scale;
};

/// x (one for all slots, or one for each), ids → each slot's expert applied to it
struct ExpertLinear {
  ExpertStack stack;
};

/// each slot's output, each slot's weight → bf(Σ output · weight)
struct RoutedSum {};

/// a, b → [a, b]
struct Join {
  Index width;  ///< of each
  STEP5_LATER_OP
};

// The vision tower's. Row y · grid + x of a tile is the patch in grid row y and column x.

/// x → bf(x[first], x[first + 1], …)
struct Columns {
  Index first;
  Shape shape;
  STEP5_LATER_OP
};

/// x → bf(W·x + bias)
struct BiasedLinear {
  Weight weight;
  Weight bias;
  STEP5_LATER_OP
};

/// x → bf(x + bf(the patch's row of the table, which is resampled to the tile's grid))
struct AddPositions {
  Weight table;
  Index table_grid;
  Index grid;
  STEP5_LATER_OP
};

/// heads → each pair (2j, 2j + 1) rotated: by the patch's column in a head's first half, and by its
/// row in the second
struct GridRope {
  Index dim;
  Index grid;
  float theta;
  STEP5_LATER_OP
};

/// queries, all of the tile's keys, all of its values → heads. There is no mask.
struct TileAttention {
  Heads heads;
  Index patches;
  STEP5_LATER_OP
};

/// x → bf(x · gamma)
struct LayerScale {
  Weight weight;
  STEP5_LATER_OP
};

/// a, b → bf(a + b)
struct NarrowAdd {
  STEP5_LATER_OP
};

/// x → bf(x · bf(sigmoid(bf(1.702 · x))))
struct QuickGelu {
  STEP5_LATER_OP
};

/// the rows of a grid → [channel, 3, 3] around every second one along each axis, zero outside the
/// grid: the input of a convolution with stride 2. Each window whose centre is given gets a row.
struct Windows {
  Index grid;
  Index padding = 1;

  static constexpr Index cells = 9;

  /// The row of the input that is in one cell of a window, or −1.
  Index source(Index window, Index cell) const {
    const Index y = window / (grid / 2) * 2 + cell / 3 - padding;
    const Index x = window % (grid / 2) * 2 + cell % 3 - padding;
    return y >= 0 && y < grid && x >= 0 && x < grid ? y * grid + x : -1;
  }
  Positions centred_in(const Positions& rows) const;
  STEP5_LATER_OP
};

/// A new op has STEP5_LATER_OP, and goes at the end of this list. The checker takes these as they
/// are, and has versions of its own of the `Others`, in which a port's settings can differ.
template <class... Others>
using PlainOpsAnd = std::variant<Embed, Others..., Join, Columns, LayerScale, Windows>;

using Op =
    PlainOpsAnd<RmsNorm, FinalNorm, Linear, ScaledLinear, NormRope, LayerNormRope, Summarize,
                RegionScores, SelectRegions, SlidingAttention, SparseAttention, HeadGate, Add,
                SwiGlu, RouterLogits, TopExperts, RouterWeights, ExpertLinear, RoutedSum,
                BiasedLinear, AddPositions, GridRope, TileAttention, NarrowAdd, QuickGelu>;

/// How the rows of a result look.
struct RowLayout {
  Shape shape;
  DType type = DType::bf16;
  bool by_slot = false;  ///< the first axis follows `router_ids`
  Index tokens_per_row = 1;

  Index width() const;
};

/// The layout of each op's result. Most give BF16 rows that look like their first input's.
struct ResultLayout {
  const RowLayout& first;
  const RowLayout& last;
  Index tokens;

  template <class AnyOp>
  RowLayout operator()(const AnyOp& /*op*/) const {
    return {first.shape, DType::bf16, first.by_slot};
  }

  RowLayout operator()(const Embed& op) const { return {{op.table.spec.columns()}}; }
  RowLayout operator()(const Linear& op) const { return {{op.weight.spec.rows()}}; }
  RowLayout operator()(const ScaledLinear& op) const {
    return {{op.linear.weight.spec.rows()}, DType::f32};
  }
  RowLayout operator()(const NormRope& op) const {
    const Index dim = op.norm.weight.spec.columns();
    return {{first.width() / dim, dim}};
  }
  RowLayout operator()(const Summarize& op) const {
    return {.shape = first.shape, .type = DType::e4m3, .tokens_per_row = op.region};
  }
  RowLayout operator()(const RegionScores& op) const {
    return {{op.indexer.heads.groups, tokens / op.indexer.region}, DType::f32};
  }
  RowLayout operator()(const SelectRegions& op) const {
    return {{op.indexer.heads.groups, op.indexer.topk + 1}, DType::i32};
  }
  RowLayout operator()(const Add& /*op*/) const { return {first.shape, DType::f32}; }
  RowLayout operator()(const RouterLogits& op) const {
    return {{op.weight.spec.shape.front()}, DType::f32};
  }
  RowLayout operator()(const TopExperts& op) const { return {{op.slots}, DType::i32}; }
  RowLayout operator()(const RouterWeights& /*op*/) const { return {last.shape, DType::f32, true}; }
  RowLayout operator()(const ExpertLinear& op) const {
    return {{last.width(), op.stack.outputs()}, DType::bf16, true};
  }
  RowLayout operator()(const RoutedSum& /*op*/) const { return {{first.shape.back()}}; }
  RowLayout operator()(const Join& op) const { return {{2 * op.width}}; }
  RowLayout operator()(const Columns& op) const { return {op.shape}; }
  RowLayout operator()(const BiasedLinear& op) const { return {{op.weight.spec.rows()}}; }
  RowLayout operator()(const Windows& /*op*/) const {
    return {.shape = {first.width() * Windows::cells}, .tokens_per_row = 4};
  }
};

/// How far back an op looks, and so what a cache must keep.
struct Reach {
  enum class Kind { window, region, everything };

  Kind kind = Kind::everything;
  Index length = 0;

  static Reach window(Index tokens) { return {Kind::window, tokens}; }
  static Reach region(Index tokens) { return {Kind::region, tokens}; }
  static Reach everything() { return {}; }

  /// The earliest row needed at `position`.
  Index earliest(Index position) const {
    if (kind == Kind::region) return position / length * length;
    return kind == Kind::window && position >= length ? position - length + 1 : 0;
  }
};

}  // namespace step5
