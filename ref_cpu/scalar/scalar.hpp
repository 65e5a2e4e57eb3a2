// The scalar reference: the specification in executable form. Plain loops, with every rounding a
// named call. ref_cpu/model/ops.hpp says what each op takes and gives.
#pragma once

#include "ref_cpu/model/host_engine.hpp"

namespace step5::scalar {

// norms.cpp
Rows apply(const RmsNorm& op, const Rows& x);
Rows apply(const FinalNorm& op, const Rows& x);
Rows apply(const NormRope& op, const Rows& x);
Rows apply(const LayerNormRope& op, const Rows& x);

// products.cpp
Rows apply(const Embed& op, const Rows& tokens);
Rows apply(const Linear& op, const Rows& x);
Rows apply(const ScaledLinear& op, const Rows& x);
Rows apply(const BiasedLinear& op, const Rows& x);
Rows apply(const RouterLogits& op, const Rows& x);
Rows apply(const ExpertLinear& op, const Rows& x, const Rows& ids);

// indexer.cpp
Rows apply(const Summarize& op, const Rows& keys, const Rows& z);
Rows apply(const RegionScores& op, const Rows& q, const Rows& weights, const Rows& summaries);
Rows apply(const SelectRegions& op, const Rows& scores);

// attention.cpp
Rows apply(const SlidingAttention& op, const Rows& q, const Rows& keys, const Rows& values);
Rows apply(const SparseAttention& op, const Rows& q, const Rows& keys, const Rows& values,
           const Rows& regions);
Rows apply(const TileAttention& op, const Rows& q, const Rows& keys, const Rows& values);

// routing.cpp
Rows apply(const TopExperts& op, const Rows& logits);
Rows apply(const RouterWeights& op, const Rows& logits, const Rows& ids);
Rows apply(const RoutedSum& op, const Rows& outputs, const Rows& weights);

// elementwise.cpp
Rows apply(const HeadGate& op, const Rows& heads, const Rows& gates);
Rows apply(const Add& op, const Rows& a, const Rows& b);
Rows apply(const SwiGlu& op, const Rows& gate, const Rows& up);
Rows apply(const LayerScale& op, const Rows& x);
Rows apply(const NarrowAdd& op, const Rows& a, const Rows& b);
Rows apply(const QuickGelu& op, const Rows& x);

// grid.cpp
Rows apply(const AddPositions& op, const Rows& x);
Rows apply(const GridRope& op, const Rows& x);

// moves.cpp
Rows apply(const Join& op, const Rows& a, const Rows& b);
Rows apply(const Columns& op, const Rows& x);
Rows apply(const Windows& op, const Rows& x);

/// Any of the above: the Evaluator of the `scalar` back end.
Rows evaluate(const Op& op, const Inputs& inputs);

}  // namespace step5::scalar
