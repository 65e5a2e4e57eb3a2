// The `cpu` back end: the scalar reference's bits, from vector instructions and threads.
#pragma once

#include "ref_cpu/model/host_engine.hpp"
#include "ref_cpu/vector/product.hpp"

namespace step5::cpu {

/// The ops where the time goes. The others are the scalar ones, spread over threads.
struct VectorOps {
  const PanelKernel& kernel;

  // linear.cpp
  Rows operator()(const Linear& op, const Rows& x) const;
  Rows operator()(const ScaledLinear& op, const Rows& x) const;
  Rows operator()(const BiasedLinear& op, const Rows& x) const;
  Rows operator()(const RouterLogits& op, const Rows& x) const;
  Rows operator()(const ExpertLinear& op, const Rows& x, const Rows& ids) const;

  // summaries.cpp
  Rows operator()(const Summarize& op, const Rows& keys, const Rows& z) const;

  // attention.cpp
  Rows operator()(const RegionScores& op, const Rows& q, const Rows& weights,
                  const Rows& summaries) const;
  Rows operator()(const SlidingAttention& op, const Rows& q, const Rows& keys,
                  const Rows& values) const;
  Rows operator()(const SparseAttention& op, const Rows& q, const Rows& keys, const Rows& values,
                  const Rows& regions) const;
  Rows operator()(const TileAttention& op, const Rows& q, const Rows& keys,
                  const Rows& values) const;
};

Evaluator evaluator(const PanelKernel& kernel = default_kernel());

}  // namespace step5::cpu
