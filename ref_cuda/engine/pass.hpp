#pragma once

#include "ref_cpu/model/engine.hpp"
#include "ref_cuda/engine/caches.hpp"
#include "ref_cuda/engine/device_ops.hpp"
#include "ref_cuda/fusion/fusion.hpp"

namespace step5::cuda {

/// Some of the model's graph. Its last node is its result.
struct Program {
  explicit Program(ModelGraph slice)
      : graph(std::move(slice)),
        untapped(plan_launches(graph, std::vector<Wanted>(graph.size()))) {}

  ModelGraph graph;
  std::vector<Launch> untapped;  ///< kept, so that a decode step plans nothing
};

/// What the passes of one sequence work with.
struct PassContext {
  const Model& model;
  DeviceOps& ops;
  Caches& caches;
  TapSink& sink;
  const Rows& images;
};

/// Queues a program for the rows of `input`. It waits for the device only to show the sink a tap,
/// or to learn which experts to fetch.
Tensor run_pass(const Program& program, const PassContext& context, const Tensor& input);
/// The same for one that reads several values from outside, as slice_of() numbers them. Its rows
/// are those of the last.
Tensor run_pass(const Program& program, const PassContext& context, std::span<const Tensor> inputs);

}  // namespace step5::cuda
