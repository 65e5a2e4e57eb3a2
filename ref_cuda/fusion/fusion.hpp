// Decides which ops share a kernel. It looks only at their types and wiring, and needs no GPU.
#pragma once

#include "ref_cpu/model/graph.hpp"

namespace step5::cuda {

/// How many of a node's rows in this pass must be shown to the sink.
enum class Wanted { none, some, all };

struct Launch {
  enum class Kind {
    single,           ///< any one op
    projections,      ///< Linear and ScaledLinear ops of one input
    head_norms,       ///< NormRope and LayerNormRope ops
    selection,        ///< RegionScores, SelectRegions; only the wanted scores are kept
    gated_attention,  ///< either attention, HeadGate
    routing,          ///< TopExperts, RouterWeights
    expert_pair,      ///< two ExpertLinear ops of the same inputs
    expert_mlp,       ///< such a pair, SwiGlu, ExpertLinear
    sum,              ///< [RoutedSum, Add,] Add [, RmsNorm or FinalNorm]
  };

  Kind kind = Kind::single;
  std::vector<NodeId> nodes;  ///< ascending
  NodeId turn = 0;            ///< it is queued when the pass reaches this node
};

/// Each node is in one launch, and they come in the order of their turns. A wanted node has its
/// result by its own turn. `wanted` has an entry for each node.
std::vector<Launch> plan_launches(const ModelGraph& graph, std::span<const Wanted> wanted);

}  // namespace step5::cuda
