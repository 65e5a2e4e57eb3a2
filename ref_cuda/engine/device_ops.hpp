// Every op of ref_cpu/model/ops.hpp on device tensors. A call queues kernels and does not wait.
#pragma once

#include "ref_cpu/model/ops.hpp"
#include "ref_cuda/engine/score_watch.hpp"
#include "ref_cuda/kernels/attention/attention.hpp"
#include "ref_cuda/kernels/kernels.hpp"
#include "ref_cuda/memory/rotations.hpp"
#include "ref_cuda/memory/weights.hpp"

namespace step5::cuda {

/// Histories must be consecutive and hold all that the op looks back on, and ids must be in range.
/// The layer sees to that in the engine, and the evaluator checks it.
class DeviceOps {
 public:
  explicit DeviceOps(bool emulated) : stream_(emulated) {}
  DeviceOps(const DeviceOps&) = delete;
  DeviceOps& operator=(const DeviceOps&) = delete;

  const Stream& stream() const { return stream_; }
  ResidentWeights& weights() { return weights_; }
  ScoreWatch& watch() { return watch_; }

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

  // indexer_ops.cpp
  Tensor operator()(const Summarize& op, const Tensor& keys, const Tensor& z);
  Tensor operator()(const RegionScores& op, const Tensor& q, const Tensor& weights,
                    const Tensor& summaries);
  Tensor operator()(const SelectRegions& op, const Tensor& scores);
  /// SelectRegions of RegionScores, with only a bounded tile of the scores in memory at a time.
  Tensor choose(const RegionScores& op, const Tensor& q, const Tensor& weights,
                const Tensor& summaries, Index tile_bytes = Index{256} << 20);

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
  Tensor norm_rope(kernels::Norm norm, Rope rope, const Tensor& x);
  Tensor attend(kernels::Attention attention, const Tensor& q, const Tensor& keys,
                const Tensor& values, const Tensor* gates);

  Stream stream_;  // first, so that it outlives all memory
  ResidentWeights weights_{stream_};
  Rotations rotations_{stream_};
  ScoreWatch watch_{stream_};
};

/// Kernels check no bounds, so shapes are checked before each launch.
void require_shape(const Tensor& x, Index rows, Index width);

}  // namespace step5::cuda
