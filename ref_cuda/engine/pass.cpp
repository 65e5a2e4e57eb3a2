#include "ref_cuda/engine/pass.hpp"

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/model/host_engine.hpp"

namespace step5::cuda {
namespace {

/// Steps are taken in order, and the sink sees them in order. A step that fuses may compute later
/// ones ahead of their turn, or leave its work to its only reader.
class Pass {
 public:
  Pass(const Program& program, const PassContext& context, const Tensor& input)
      : steps_(program),
        c_(context),
        ops_(context.ops),
        places_(input.places),
        values_(program.size()) {
    values_[0] = input;
  }

  Tensor run() {
    int oldest_held = 0;
    for (int i = 1; i < std::ssize(steps_); ++i) {
      if (!steps_[i].op) {
        look_back(i);
        continue;
      }
      ops_.watch().enter(steps_[i].tap);
      if (!values_[i]) {
        std::visit([&](const auto& op) { naming(i, [&] { compute(i, op); }); }, *steps_[i].op);
      }
      show(i);
      for (; steps_[i].supersedes_earlier && oldest_held < i; ++oldest_held) {
        values_[oldest_held].reset();
      }
    }
    return value(static_cast<int>(steps_.size()) - 1);
  }

 private:
  const Tensor& value(int step) const { return values_[step].value(); }
  const Tensor& input(int step, int which = 0) const { return value(steps_[step].inputs[which]); }

  /// The step's first reader, if its op is of this kind.
  template <class AnyOp>
  const AnyOp* next_op(int step) const {
    return steps_[step].readers.empty() ? nullptr : steps_[next(step)].as<AnyOp>();
  }
  int next(int step) const { return steps_[step].readers.front(); }

  Positions wanted(int step, const Places& places) const {
    const TapId tap = steps_[step].tap;
    return c_.sink.may_want(tap) ? c_.sink.wanted_among(tap, places.on_host()) : Positions{};
  }
  bool is_wanted(int step) const { return !wanted(step, places_).empty(); }

  void show(int step) {
    if (!values_[step]) return;
    const Positions rows = wanted(step, value(step).places);
    if (rows.empty()) return;
    ops_.watch().raise(c_.model.name);  // the sink sees nothing that the CPU would not have reached
    c_.sink.take(steps_[step].tap,
                 download(ops_.stream(), select(ops_.stream(), value(step), rows)));
  }

  /// An error names the step at fault, which need not be the one that fuses it.
  template <class Work>
  void naming(int step, Work work) {
    const int outer = std::exchange(blamed_, step);
    try {
      work();
    } catch (const InputError& error) {
      if (outer != 0) throw;
      throw InputError("{}: {}: {}", c_.model.name, steps_[blamed_].tap.name(), error.what());
    }
    blamed_ = outer;
  }

  void look_back(int step) {
    if (!values_[step]) c_.caches.append(steps_[step], input(step));
    values_[step] = c_.caches.read(steps_[step], places_.size());
  }

  /// Memory for a step's result: the end of its history, if it has one, which spares a copy.
  const Tensor& place(int step, Index width) {
    for (const int reader : steps_[step].readers) {
      if (steps_[reader].op) continue;
      values_[step] = values_[reader] = c_.caches.reserve(steps_[reader], places_, width);
    }
    if (!values_[step]) values_[step] = allocate(ops_.stream(), places_, width, DType::bf16);
    return value(step);
  }

  template <class AnyOp>
  void compute_alone(int step, const AnyOp& op) {
    std::vector<const Tensor*> inputs;
    for (const int source : steps_[step].inputs) inputs.push_back(&value(source));
    const auto apply = [&](const auto&... arguments) -> decltype(ops_(arguments...)) {
      return ops_(arguments...);
    };
    values_[step] = spread(apply, op, inputs);
  }

  template <class AnyOp>
  void compute(int step, const AnyOp& op) {
    compute_alone(step, op);
  }

  /// All projections of one input go together.
  void compute(int step, const Linear& /*op*/) {
    std::vector<kernels::Projection> projections;
    std::vector<std::pair<int, Tensor>> unscaled;
    for (const int sibling : steps_[steps_[step].inputs[0]].readers) {
      const auto* scaled = steps_[sibling].as<ScaledLinear>();
      const Linear* linear = scaled != nullptr ? &scaled->linear : steps_[sibling].as<Linear>();
      if (linear == nullptr) continue;
      naming(sibling, [&] {
        const kernels::Matrices weights = ops_.weights().matrix(linear->weight);
        const Tensor& y = place(sibling, weights.outputs);
        projections.push_back({weights, y.bf16()});
        if (scaled != nullptr) unscaled.emplace_back(sibling, y);
      });
    }
    ops_.project(input(step), projections);
    for (const auto& [sibling, y] : unscaled) {
      values_[sibling] = ops_.scaled(y, steps_[sibling].as<ScaledLinear>()->scale);
    }
  }

  /// So do the heads of all those projections.
  void compute(int step, const NormRope& /*op*/) {
    std::vector<DeviceOps::PreparedNorm> norms;
    for (int i = step; i < std::ssize(steps_) && steps_[i].tap.layer == steps_[step].tap.layer;
         ++i) {
      const auto prepare = [&](const auto* op) {
        if (op == nullptr || values_[i] || !values_[steps_[i].inputs[0]]) return;
        naming(i, [&] { norms.push_back(ops_.prepare(*op, input(i), place(i, input(i).width))); });
      };
      prepare(steps_[i].as<NormRope>());
      prepare(steps_[i].as<LayerNormRope>());
    }
    ops_.norm_rope(norms, places_.size());
  }

  /// The scores of a long context are too many to hold, so only the wanted rows are kept.
  void compute(int step, const RegionScores& op) {
    const Positions rows = wanted(step, places_);
    if (std::ssize(rows) == places_.size()) return compute_alone(step, op);
    values_[next(step)] = ops_.choose(op, input(step, 0), input(step, 1), input(step, 2));
    if (rows.empty()) return;
    values_[step] = ops_(op, select(ops_.stream(), input(step, 0), rows),
                         select(ops_.stream(), input(step, 1), rows), input(step, 2));
  }

  void compute(int step, const SlidingAttention& op) {
    if (is_wanted(step)) return compute_alone(step, op);
    values_[next(step)] =
        ops_.gated(op, input(step, 0), input(step, 1), input(step, 2), input(next(step), 1));
  }

  void compute(int step, const SparseAttention& op) {
    if (is_wanted(step)) return compute_alone(step, op);
    values_[next(step)] = ops_.gated(op, input(step, 0), input(step, 1), input(step, 2),
                                     input(step, 3), input(next(step), 1));
  }

  void compute(int step, const TopExperts& op) {
    std::tie(values_[step], values_[next(step)]) =
        ops_.route(op, next_op<RouterWeights>(step)->scale, input(step));
  }

  /// Gate and up go together.
  void compute(int step, const ExpertLinear& op) {
    const ExpertLinear* twin = steps_[step + 1].as<ExpertLinear>();
    if (twin == nullptr || steps_[step + 1].inputs != steps_[step].inputs) {
      return compute_alone(step, op);
    }
    if (const auto both = ops_.paired(op, *twin, input(step, 0), input(step, 1))) {
      std::tie(values_[step], values_[step + 1]) = *both;
    } else {
      compute_alone(step, op);
    }
  }

  /// The routed sum and ffn_out are left to the addition that makes the residual.
  void compute(int step, const RoutedSum& op) {
    if (is_wanted(step) || is_wanted(next(step))) compute_alone(step, op);
  }

  void compute(int step, const Add& /*op*/) {
    const auto [left, right] = std::pair(steps_[step].inputs[0], steps_[step].inputs[1]);
    if (!values_[left]) return;
    DeviceOps::Sum sum{&value(left)};
    if (values_[right]) {
      sum.update = &value(right);
    } else {
      const int routed = steps_[right].inputs[0];
      sum = {&value(left), &input(right, 1), &input(routed, 0), &input(routed, 1)};
    }

    const auto* final_norm = next_op<FinalNorm>(step);
    const RmsNorm* norm = final_norm != nullptr ? &final_norm->norm : next_op<RmsNorm>(step);
    if (norm == nullptr) {
      values_[step] = ops_.add(sum, {}).first;
      return;
    }
    kernels::RowNorm prepared{};
    naming(next(step), [&] { prepared = ops_.prepare(*norm, final_norm != nullptr); });
    std::tie(values_[step], values_[next(step)]) = ops_.add(sum, prepared);
  }

  const Program& steps_;
  const PassContext& c_;
  DeviceOps& ops_;
  Places places_;
  std::vector<std::optional<Tensor>> values_;  // empty if not computed, or no longer needed
  int blamed_ = 0;
};

}  // namespace

Tensor run_pass(const Program& program, const PassContext& context, const Tensor& input) {
  return Pass(program, context, input).run();
}

}  // namespace step5::cuda
