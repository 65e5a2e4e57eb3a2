#pragma once

#include "ref_cpu/model/engine.hpp"
#include "ref_cuda/engine/caches.hpp"
#include "ref_cuda/engine/device_ops.hpp"

namespace step5::cuda {

/// What the passes of one sequence work with.
struct PassContext {
  const Model& model;
  DeviceOps& ops;
  Caches& caches;
  TapSink& sink;
};

/// Queues a program for the rows of `input`, fusing ops where no wanted tap is lost by it. It waits
/// for the device only to show the sink a tap, or to learn which experts to fetch.
Tensor run_pass(const Program& program, const PassContext& context, const Tensor& input);

}  // namespace step5::cuda
