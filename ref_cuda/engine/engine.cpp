// The model of ref_cpu/model/layer.hpp, run by an executor whose values live on the device.
#include "ref_cpu/base/error.hpp"
#include "ref_cpu/model/layer.hpp"
#include "ref_cuda/engine/device.hpp"
#include "ref_cuda/engine/device_ops.hpp"

namespace step5::cuda {
namespace {

using Caches = std::map<TapId, History>;

/// Queues one layer's ops. It waits for the device only to show the sink a tap.
class DeviceExecutor {
 public:
  DeviceExecutor(const Model& model, Index layer, DeviceOps& ops, Caches& caches, TapSink& sink)
      : model_(model), layer_(layer), ops_(ops), caches_(caches), sink_(sink) {}

  template <class AnyOp, class... Values>
  Tensor operator()(Tap tap, const AnyOp& op, const Values&... inputs) {
    const TapId id{layer_, tap};
    ops_.watch().enter(id);
    Tensor result;
    try {
      result = ops_(op, inputs...);
    } catch (const InputError& error) {
      throw InputError("{}: {}: {}", model_.name, id.name(), error.what());
    }
    show(id, result);
    return result;
  }

  const Tensor& history(Tap tap, const Tensor& latest, Reach reach) {
    History& cache = caches_[{layer_, tap}];
    cache.append(ops_.stream(), latest, reach.earliest(latest.places.first()));
    return cache.rows();
  }

 private:
  void show(TapId id, const Tensor& value) {
    const Positions wanted = sink_.wanted_among(id, value.places.on_host());
    if (wanted.empty()) return;
    ops_.watch().raise(model_.name);  // the sink sees nothing that the CPU would not have reached
    sink_.take(id, download(ops_.stream(), select(ops_.stream(), value, wanted)));
  }

  const Model& model_;
  Index layer_;
  DeviceOps& ops_;
  Caches& caches_;
  TapSink& sink_;
};

class DeviceEngine : public Engine {
 public:
  DeviceEngine(const Model& model, bool emulated) : Engine(model), ops_(emulated) {}

 private:
  std::vector<float> advance(const std::vector<Rows>& passes, TapSink& sink) override {
    ops_.watch().reset();
    std::vector<Tensor> residuals;
    DeviceExecutor embed(model(), -1, ops_, caches_, sink);
    residuals.reserve(passes.size());
    for (const Rows& tokens : passes) {
      residuals.push_back(run_embed(embed, model(), upload(ops_.stream(), tokens, DType::i32)));
    }
    for (Index layer = 0; layer < std::ssize(model().layers); ++layer) {
      DeviceExecutor run(model(), layer, ops_, caches_, sink);
      for (Tensor& r : residuals) r = run_layer(run, model(), layer, r);
    }

    const Rows logits = download(ops_.stream(), last_logits(residuals, sink));
    ops_.watch().raise(model().name);
    return {logits.values().begin(), logits.values().end()};
  }

  /// Computes the logits of the last position, and of those that the sink wants.
  Tensor last_logits(const std::vector<Tensor>& residuals, TapSink& sink) {
    const Index layers = std::ssize(model().layers);
    const Index last = residuals.back().places.last();
    DeviceExecutor run(model(), layers, ops_, caches_, sink);
    Tensor logits;
    for (const Tensor& r : residuals) {
      const Tensor x = run_final_norm(run, model(), r);
      Positions rows = sink.wanted_among({layers, Tap::logits}, x.places.on_host());
      if (x.places.last() == last && (rows.empty() || rows.back() != last)) rows.push_back(last);
      if (!rows.empty()) logits = run_logits(run, model(), select(ops_.stream(), x, rows));
    }
    return select(ops_.stream(), logits, {last});
  }

  void clear_caches() override { caches_.clear(); }

  DeviceOps ops_;
  Caches caches_;
};

}  // namespace

std::unique_ptr<Engine> make_engine(const Model& model, Dot16 mode) {
  return std::make_unique<DeviceEngine>(model, needs_emulation(mode));
}

}  // namespace step5::cuda
