#include "ref_cuda/engine/pass.hpp"

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/model/host_engine.hpp"

namespace step5::cuda {
namespace {

/// The sink sees the nodes in order, though a launch may compute some ahead of their turn.
class Pass {
 public:
  Pass(const ModelGraph& graph, const PassContext& context, std::span<const Tensor> inputs)
      : graph_(graph),
        c_(context),
        ops_(context.ops),
        places_(inputs.back().places),
        inputs_(inputs),
        values_(graph.size()),
        histories_(graph.size()) {}

  Tensor run(const std::vector<Launch>& untapped) {
    const std::vector<Wanted> wanted = wanted_nodes();
    const bool is_tapped = std::ranges::max(wanted) != Wanted::none;
    const std::vector<Launch> tapped =
        is_tapped ? plan_launches(graph_, wanted) : std::vector<Launch>();
    std::span<const Launch> launches = is_tapped ? tapped : untapped;

    NodeId oldest_held = 0;
    NodeId last_reader = 0;  // of the input, and of the nodes before this one
    for (NodeId node = 0; node < std::ssize(graph_); ++node) {
      if (graph_[node].inputs.front() < 0) last_reader = node;
    }
    for (NodeId node = 0; node < std::ssize(graph_); ++node) {
      ops_.watch().enter(graph_[node].id);
      if (!launches.empty() && launches.front().turn == node) {
        naming(node, [&] { queue(launches.front()); });
        launches = launches.subspan(1);
      }
      show(node);
      keep_history(node);
      for (; last_reader <= node && oldest_held < node; ++oldest_held) {
        values_[oldest_held].reset();
        histories_[oldest_held].reset();
      }
      const std::vector<NodeId>& readers = graph_[node].readers;
      if (!readers.empty()) last_reader = std::max(last_reader, readers.back());
    }
    return values_.back().value();
  }

 private:
  const Tensor& input(NodeId node, Index which = 0) const {
    const NodeId source = graph_[node].inputs[which];
    if (source < 0) return inputs_[-1 - source];
    return (graph_[node].reaches[which] ? histories_ : values_)[source].value();
  }

  Positions wanted_rows(NodeId node, const Places& places) const {
    const TapId tap = graph_[node].id;
    return c_.sink.may_want(tap) ? c_.sink.wanted_among(tap, places.on_host()) : Positions{};
  }

  std::vector<Wanted> wanted_nodes() const {
    std::vector<Wanted> wanted(graph_.size());
    for (NodeId node = 0; node < std::ssize(graph_); ++node) {
      // Rows that stand for regions are never fused away.
      if (graph_[node].row.tokens_per_row != 1) continue;
      const Index rows = std::ssize(wanted_rows(node, places_));
      wanted[node] = rows == 0 ? Wanted::none : rows < places_.size() ? Wanted::some : Wanted::all;
    }
    return wanted;
  }

  void show(NodeId node) {
    if (!values_[node]) return;
    const Positions rows = wanted_rows(node, values_[node]->places);
    if (rows.empty()) return;
    ops_.watch().raise(c_.model.name);  // the sink sees nothing that the CPU would not have reached
    c_.sink.take(graph_[node].id,
                 download(ops_.stream(), select(ops_.stream(), *values_[node], rows)));
  }

  /// An error names the node at fault, which need not be the first of its launch.
  template <class Work>
  void naming(NodeId node, Work work) {
    const std::optional<NodeId> outer = std::exchange(blamed_, node);
    try {
      work();
    } catch (const InputError& error) {
      if (outer) throw;
      throw InputError("{}: {}: {}", c_.model.name, graph_[*blamed_].id.name(), error.what());
    }
    blamed_ = outer;
  }

  /// Empty unless a later op looks back on the node.
  std::optional<CachedTap> cached(NodeId node) const {
    for (const NodeId reader : graph_[node].readers) {
      const std::vector<NodeId>& inputs = graph_[reader].inputs;
      const auto& reach = graph_[reader].reaches[std::ranges::find(inputs, node) - inputs.begin()];
      if (reach) return CachedTap{graph_[node].id, *reach, graph_[node].row.tokens_per_row};
    }
    return {};
  }

  void keep_history(NodeId node) {
    const std::optional<CachedTap> tap = cached(node);
    if (!tap) return;
    if (!histories_[node]) c_.caches.append(*tap, values_[node].value());
    histories_[node] = c_.caches.read(*tap, places_.size());
  }

  /// Memory for a node's result: the end of its history, if it has one, which spares a copy.
  const Tensor& place(NodeId node) {
    const Index width = graph_[node].row.width();
    if (const std::optional<CachedTap> tap = cached(node)) {
      values_[node] = histories_[node] = c_.caches.reserve(*tap, places_, width);
    }
    if (!values_[node])
      values_[node] = allocate(ops_.stream(), input(node).places, width, DType::bf16);
    return *values_[node];
  }

  void queue(const Launch& launch) {
    const std::vector<NodeId>& nodes = launch.nodes;
    switch (launch.kind) {
      case Launch::Kind::single:
        return compute_alone(nodes[0]);
      case Launch::Kind::projections:
        return project(nodes);
      case Launch::Kind::head_norms:
        return norm_heads(nodes);
      case Launch::Kind::selection:
        return select_regions(nodes[0], nodes[1]);
      case Launch::Kind::gated_attention:
        return attend(nodes[0], nodes[1]);
      case Launch::Kind::routing:
        return route(nodes[0], nodes[1]);
      case Launch::Kind::expert_pair:
        return multiply_experts(nodes[0], nodes[1]);
      case Launch::Kind::expert_mlp:
        return run_experts(nodes[0], nodes[1], nodes[2], nodes[3]);
      case Launch::Kind::sum:
        return add(launch.turn, nodes);
    }
  }

  void compute_alone(NodeId node) {
    std::vector<const Tensor*> inputs(graph_[node].inputs.size());
    for (Index i = 0; i < std::ssize(inputs); ++i) inputs[i] = &input(node, i);
    const auto apply = [&](const auto&... arguments) -> decltype(ops_(arguments...)) {
      return ops_(arguments...);
    };
    const auto compute = [&]<class AnyOp>(const AnyOp& op) {
      if constexpr (has_kernel<AnyOp>) {
        return spread(apply, op, inputs);
      } else {
        return ops_.on_host(op, inputs, graph_[node].row.type);
      }
    };
    values_[node] = std::visit(compute, graph_[node].op);
    if (const auto* embed = graph_[node].as<Embed>())
      ops_.splice(c_.images, *embed, *values_[node]);
  }

  void project(const std::vector<NodeId>& nodes) {
    std::vector<kernels::Projection> projections;
    for (const NodeId node : nodes) {
      const auto* scaled = graph_[node].as<ScaledLinear>();
      const Linear* linear = scaled != nullptr ? &scaled->linear : graph_[node].as<Linear>();
      naming(node, [&] {
        projections.push_back({ops_.weights().matrix(linear->weight), place(node).bf16()});
      });
    }
    ops_.project(input(nodes[0]), projections);
    for (const NodeId node : nodes) {
      if (const auto* scaled = graph_[node].as<ScaledLinear>()) {
        values_[node] = ops_.scaled(*values_[node], scaled->scale);
      }
    }
  }

  void norm_heads(const std::vector<NodeId>& nodes) {
    std::vector<DeviceOps::PreparedNorm> norms;
    for (const NodeId node : nodes) {
      const auto prepare = [&](const auto* op) {
        if (op == nullptr) return;
        naming(node, [&] { norms.push_back(ops_.prepare(*op, input(node), place(node))); });
      };
      prepare(graph_[node].as<NormRope>());
      prepare(graph_[node].as<LayerNormRope>());
    }
    ops_.norm_rope(norms, places_.size());
  }

  /// The scores of a long context are too many to hold.
  void select_regions(NodeId scores, NodeId regions) {
    const RegionScores& op = *graph_[scores].as<RegionScores>();
    values_[regions] = ops_.choose(op, input(scores, 0), input(scores, 1), input(scores, 2));
    const Positions rows = wanted_rows(scores, places_);
    if (rows.empty()) return;
    values_[scores] = ops_(op, select(ops_.stream(), input(scores, 0), rows),
                           select(ops_.stream(), input(scores, 1), rows), input(scores, 2));
  }

  void attend(NodeId heads, NodeId gate) {
    const auto in = [&](Index which) -> const Tensor& { return input(heads, which); };
    if (const auto* sparse = graph_[heads].as<SparseAttention>()) {
      values_[gate] = ops_.gated(*sparse, in(0), in(1), in(2), in(3), input(gate, 1));
    } else {
      values_[gate] =
          ops_.gated(*graph_[heads].as<SlidingAttention>(), in(0), in(1), in(2), input(gate, 1));
    }
  }

  void route(NodeId ids, NodeId weights) {
    std::tie(values_[ids], values_[weights]) = ops_.route(
        *graph_[ids].as<TopExperts>(), graph_[weights].as<RouterWeights>()->scale, input(ids));
  }

  void multiply_experts(NodeId first, NodeId second) {
    const auto both =
        ops_.paired(*graph_[first].as<ExpertLinear>(), *graph_[second].as<ExpertLinear>(),
                    input(first), input(first, 1));
    if (both) {
      std::tie(values_[first], values_[second]) = *both;
      return;
    }
    compute_alone(first);
    naming(second, [&] { compute_alone(second); });
  }

  void run_experts(NodeId gate, NodeId up, NodeId act, NodeId down) {
    const auto stack = [&](NodeId node) -> const ExpertStack& {
      return graph_[node].as<ExpertLinear>()->stack;
    };
    values_[down] =
        ops_.shared_with_host({stack(gate), stack(up), *graph_[act].as<SwiGlu>(), stack(down)},
                              input(gate), input(gate, 1));
    if (values_[down]) return;
    multiply_experts(gate, up);
    naming(act, [&] { compute_alone(act); });
    naming(down, [&] { compute_alone(down); });
  }

  void add(NodeId total, const std::vector<NodeId>& nodes) {
    const DeviceOps::Sum sum = nodes[0] == total
                                   ? DeviceOps::Sum{&input(total), &input(total, 1)}
                                   : DeviceOps::Sum{&input(total), &input(nodes[1], 1),
                                                    &input(nodes[0]), &input(nodes[0], 1)};
    const NodeId normed = nodes.back();
    if (normed == total) {
      values_[total] = ops_.add(sum, {}).first;
      return;
    }
    const auto* final_norm = graph_[normed].as<FinalNorm>();
    const RmsNorm& norm = final_norm != nullptr ? final_norm->norm : *graph_[normed].as<RmsNorm>();
    kernels::RowNorm prepared{};
    naming(normed, [&] { prepared = ops_.prepare(norm, final_norm != nullptr); });
    std::tie(values_[total], values_[normed]) = ops_.add(sum, prepared);
  }

  const ModelGraph& graph_;
  const PassContext& c_;
  DeviceOps& ops_;
  Places places_;
  std::span<const Tensor> inputs_;
  // Empty if not computed, or no longer needed.
  std::vector<std::optional<Tensor>> values_;
  std::vector<std::optional<Tensor>> histories_;
  std::optional<NodeId> blamed_;
};

}  // namespace

Tensor run_pass(const Program& program, const PassContext& context, const Tensor& input) {
  return run_pass(program, context, {&input, 1});
}

Tensor run_pass(const Program& program, const PassContext& context,
                std::span<const Tensor> inputs) {
  return Pass(program.graph, context, inputs).run(program.untapped);
}

}  // namespace step5::cuda
