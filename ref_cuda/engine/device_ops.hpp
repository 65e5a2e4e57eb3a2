// The ops of ref_cpu/model/ops.hpp on device tensors. A call queues kernels and does not wait.
#pragma once

#include "ref_cpu/model/ops.hpp"
#include "ref_cuda/engine/host_share.hpp"
#include "ref_cuda/engine/score_watch.hpp"
#include "ref_cuda/kernels/attention/attention.hpp"
#include "ref_cuda/kernels/indexer/indexer.hpp"
#include "ref_cuda/kernels/kernels.hpp"
#include "ref_cuda/memory/expert_cache.hpp"
#include "ref_cuda/memory/rotations.hpp"
#include "ref_cuda/memory/weights.hpp"

namespace step5::cuda {

/// Histories must be consecutive and hold all that the op looks back on, and ids must be in range.
/// The layer sees to that in the engine, and the evaluator checks it.
class DeviceOps {
 public:
  explicit DeviceOps(bool emulated, Index budget = INT64_MAX) : stream_(emulated, budget) {}
  DeviceOps(const DeviceOps&) = delete;
  DeviceOps& operator=(const DeviceOps&) = delete;

  const Stream& stream() const { return stream_; }
  ResidentWeights& weights() { return weights_; }
  ScoreWatch& watch() { return watch_; }
  const ExpertTraffic& traffic() const { return traffic_; }

  Index misses_on_host() const { return host_share_.multiplied(); }

  /// From now on the experts of these stacks come through a cache, and no others may be used.
  void stream_experts(std::span<const ExpertStack> stacks, CacheLimits limits, Transfer transfer);
  void resize_expert_cache(CacheLimits limits);
  /// Drops all weights, and the cache.
  void unload();

  // row_ops.cpp
  Tensor operator()(const Embed& op, const Tensor& tokens);
  Tensor operator()(const RmsNorm& op, const Tensor& x);
  Tensor operator()(const FinalNorm& op, const Tensor& x);
  Tensor operator()(const NormRope& op, const Tensor& x);
  Tensor operator()(const LayerNormRope& op, const Tensor& x);
  Tensor operator()(const Linear& op, const Tensor& x);
  Tensor operator()(const ScaledLinear& op, const Tensor& x);
  Tensor operator()(const HeadGate& op, const Tensor& heads, const Tensor& gates);
  Tensor operator()(const Add& op, const Tensor& a, const Tensor& b);
  Tensor operator()(const SwiGlu& op, const Tensor& gate, const Tensor& up);

  /// For an op without a kernel. It waits for the device, and the cpu back end does the work.
  Tensor on_host(const Op& op, std::span<const Tensor* const> inputs, DType result_type);

  // The same in parts, which the engine puts together.
  void project(const Tensor& x, std::span<kernels::Projection> projections);
  Tensor scaled(const Tensor& x, float scale);

  struct PreparedNorm {
    kernels::HeadNorm norm;
    Memory rotations;
  };
  PreparedNorm prepare(const NormRope& op, const Tensor& x, const Tensor& y);
  PreparedNorm prepare(const LayerNormRope& op, const Tensor& x, const Tensor& y);
  void norm_rope(std::span<const PreparedNorm> norms, Index rows);

  /// residual + update, or residual + (RoutedSum + update).
  struct Sum {
    const Tensor* residual;
    const Tensor* update;
    const Tensor* expert_outputs;
    const Tensor* expert_weights;
  };
  kernels::RowNorm prepare(const RmsNorm& op, bool round_input);
  /// The sum, and its norm if there is one.
  std::pair<Tensor, Tensor> add(const Sum& sum, kernels::RowNorm norm);

  /// Writes image rows over the embeddings of their tokens.
  void splice(const Rows& images, const Embed& op, const Tensor& embedded);

  // tower_ops.cpp
  Tensor operator()(const Join& op, const Tensor& a, const Tensor& b);
  Tensor operator()(const Columns& op, const Tensor& x);
  Tensor operator()(const Windows& op, const Tensor& x);
  Tensor operator()(const BiasedLinear& op, const Tensor& x);
  Tensor operator()(const AddPositions& op, const Tensor& x);
  Tensor operator()(const GridRope& op, const Tensor& x);
  Tensor operator()(const TileAttention& op, const Tensor& q, const Tensor& keys,
                    const Tensor& values);
  Tensor operator()(const LayerScale& op, const Tensor& x);
  Tensor operator()(const NarrowAdd& op, const Tensor& a, const Tensor& b);
  Tensor operator()(const QuickGelu& op, const Tensor& x);

  // indexer_ops.cpp
  Tensor operator()(const Summarize& op, const Tensor& keys, const Tensor& z);
  Tensor operator()(const RegionScores& op, const Tensor& q, const Tensor& weights,
                    const Tensor& summaries);
  Tensor operator()(const SelectRegions& op, const Tensor& scores);
  /// SelectRegions of RegionScores, with only a bounded tile of the scores in memory at a time.
  Tensor choose(const RegionScores& op, const Tensor& q, const Tensor& weights,
                const Tensor& summaries, Index tile_bytes = kernels::score_tile_bytes);

  // attention_ops.cpp
  Tensor operator()(const SlidingAttention& op, const Tensor& q, const Tensor& keys,
                    const Tensor& values);
  Tensor operator()(const SparseAttention& op, const Tensor& q, const Tensor& keys,
                    const Tensor& values, const Tensor& regions);
  /// Attention and the HeadGate after it, at once.
  Tensor gated(const SlidingAttention& op, const Tensor& q, const Tensor& keys,
               const Tensor& values, const Tensor& gates);
  Tensor gated(const SparseAttention& op, const Tensor& q, const Tensor& keys, const Tensor& values,
               const Tensor& regions, const Tensor& gates);

  // expert_ops.cpp
  Tensor operator()(const RouterLogits& op, const Tensor& x);
  Tensor operator()(const TopExperts& op, const Tensor& logits);
  Tensor operator()(const RouterWeights& op, const Tensor& logits, const Tensor& ids);
  Tensor operator()(const ExpertLinear& op, const Tensor& x, const Tensor& ids);
  Tensor operator()(const RoutedSum& op, const Tensor& outputs, const Tensor& weights);
  /// TopExperts and RouterWeights.
  std::pair<Tensor, Tensor> route(const TopExperts& op, float scale, const Tensor& logits);
  /// Two projections of the same input; nothing if they cannot go together.
  std::optional<std::pair<Tensor, Tensor>> paired(const ExpertLinear& first,
                                                  const ExpertLinear& second, const Tensor& x,
                                                  const Tensor& ids);
  /// The experts' outputs, some of them from the host; nothing unless it is one row and they are
  /// streamed in NVFP4.
  std::optional<Tensor> shared_with_host(const cpu::ExpertMlp& mlp, const Tensor& x,
                                         const Tensor& ids);

 private:
  const Queue& queue() const { return stream_.queue(); }

  /// Uninitialised, at the positions of `x`.
  Tensor result_for(const Tensor& x, Index width, DType type = DType::bf16) const {
    return allocate(stream_, x.places, width, type);
  }

  /// A BF16 tensor as rows of `width`, which may be parts of its own.
  PaddedRows operand(const Tensor& x, Index width) const {
    return stream_.padded(x.typed(DType::bf16), x.elements() / width, width * sizeof(Bf16));
  }

  Tensor rms_norm(const RmsNorm& op, const Tensor& x, bool round_input);
  PreparedNorm prepare(kernels::HeadNorm norm, Rope rope, const Tensor& x, const Tensor& y);
  template <class AnyNormRope>
  Tensor norm_rope_alone(const AnyNormRope& op, const Tensor& x);
  void multiply_experts(const ExpertStack& stack, const Tensor& x, const Tensor& ids,
                        std::span<const kernels::Projection> projections);
  const std::vector<int>& experts_among(const Tensor& ids);
  Tensor attend(kernels::Attention attention, const Tensor& q, const Tensor& keys,
                const Tensor& values, const Tensor* gates);

  Stream stream_;  // first, so that it outlives all memory
  ResidentWeights weights_{stream_};
  Rotations rotations_{stream_};
  ScoreWatch watch_{stream_};
  ExpertTraffic traffic_;
  StagingRing staging_{stream_};  // before the cache, whose copies read it
  std::optional<ExpertCache> expert_cache_;

  HostShare host_share_{stream_};
  Memory known_ids_;  // the last that the host has read
  std::vector<int> known_experts_;
  Memory ids_on_host_;
  Index ids_capacity_ = 0;
};

template <class AnyOp>
constexpr bool has_kernel = std::is_invocable_v<DeviceOps&, AnyOp, Tensor> ||
                            std::is_invocable_v<DeviceOps&, AnyOp, Tensor, Tensor> ||
                            std::is_invocable_v<DeviceOps&, AnyOp, Tensor, Tensor, Tensor> ||
                            std::is_invocable_v<DeviceOps&, AnyOp, Tensor, Tensor, Tensor, Tensor>;

/// Kernels check no bounds, so shapes are checked before each launch.
void require_shape(const Tensor& x, Index rows, Index width);

}  // namespace step5::cuda
