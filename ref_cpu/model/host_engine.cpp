#include "ref_cpu/model/host_engine.hpp"

#include <map>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/model/prediction.hpp"
#include "ref_cpu/model/tower.hpp"

namespace step5 {
namespace {

using Caches = std::map<TapId, Rows>;

/// Computes one layer's values, and shows them to the sink.
class HostExecutor {
 public:
  HostExecutor(const Model& model, Index layer, const Evaluator& evaluate, Caches& caches,
               TapSink& sink)
      : model_(model), layer_(layer), evaluate_(evaluate), caches_(caches), sink_(sink) {}

  template <class... Values>
  Rows operator()(Tap tap, const Op& op, const Values&... inputs) {
    const TapId id{layer_, tap};
    Rows result = compute(id, op, {&inputs...});
    const Positions wanted = sink_.wanted_among(id, result.positions());
    if (wanted == result.positions() && !wanted.empty()) {
      sink_.take(id, result);
    } else if (!wanted.empty()) {
      sink_.take(id, result.select(wanted));
    }
    return result;
  }

  const Rows& history(Tap tap, const Rows& latest, Reach reach) {
    Rows& cache = caches_[{layer_, tap}];
    if (latest.size() > 0) cache.drop_before(reach.earliest(latest.position(0)));
    cache.append(latest);
    return cache;
  }

 private:
  Rows compute(TapId id, const Op& op, const Inputs& inputs) const {
    try {
      return evaluate_(op, inputs);
    } catch (const InputError& error) {
      throw InputError("{}: {}: {}", model_.name, id.name(), error.what());
    }
  }

  const Model& model_;
  Index layer_;
  const Evaluator& evaluate_;
  Caches& caches_;
  TapSink& sink_;
};

class HostEngine : public Engine {
 public:
  HostEngine(const Model& model, Evaluator evaluate)
      : Engine(model), evaluate_(std::move(evaluate)) {}

 private:
  std::vector<float> advance(const std::vector<Rows>& passes, TapSink& sink) override {
    const Index layers = std::ssize(model().layers);
    std::vector<Rows> residuals = passes;
    const bool resumed = whole_run() != nullptr && whole_run()->layer > 0;
    if (resumed) {
      for (Rows& r : residuals) r = whole_run()->residual(r.positions());
    }
    for (Index layer = resumed ? whole_run()->layer : -1; layer < layers; ++layer) {
      HostExecutor run(model(), layer, evaluate_, caches_, sink);
      for (Rows& r : residuals) {
        r = layer < 0 ? run_embed(run, model(), r) : run_layer(run, model(), layer, r);
      }
      if (whole_run() == nullptr) continue;
      clear_caches();
      model().source->release_pages();
    }

    const TapId head = output_tap(model().config, Tap::logits);
    HostExecutor run(model(), head.layer, evaluate_, caches_, sink);
    const Index last = passes.back().positions().back();
    Rows logits;
    for (const Rows& r : residuals) {
      const Rows x = run_final_norm(run, model(), r);
      Positions wanted = sink.wanted_among(head, x.positions());
      if (x.contains(last) && (wanted.empty() || wanted.back() != last)) wanted.push_back(last);
      if (!wanted.empty()) logits = run_logits(run, model(), x.select(wanted));
    }
    return {logits.at(last).begin(), logits.at(last).end()};
  }

  void advance_stage(Index stage, const Rows& tokens, const Rows& previous,
                     TapSink& sink) override {
    const TapId head{first_stage_layer + stage, Tap::logits};
    HostExecutor run(model(), head.layer, evaluate_, caches_, sink);
    const Rows r = run_stage(run, model(), stage, tokens, previous);
    const Rows x = run_stage_norm(run, model(), stage, r);
    const Positions wanted = sink.wanted_among(head, x.positions());
    if (!wanted.empty()) run_stage_logits(run, model(), stage, x.select(wanted));
  }

  void run_tower(const Rows& patches, TapSink& sink) override {
    const Index blocks = std::ssize(model().layers);
    Rows r;
    for (Index block = -1; block <= blocks; ++block) {
      Caches of_block;
      HostExecutor run(model(), block, evaluate_, of_block, sink);
      r = block < 0        ? run_patches(run, model(), patches)
          : block < blocks ? run_block(run, model(), block, r)
                           : run_projector(run, model(), r);
      model().source->release_pages();
    }
  }

  void clear_caches() override { caches_.clear(); }
  void cut_caches(Index position) override {
    for (auto& [id, rows] : caches_) rows.drop_from(row_count(model().config, id, position));
  }
  std::any copy_caches() const override { return caches_; }
  void set_caches(const std::any& copy) override { caches_ = std::any_cast<const Caches&>(copy); }

  Evaluator evaluate_;
  Caches caches_;
};

}  // namespace

std::unique_ptr<Engine> make_host_engine(const Model& model, Evaluator evaluate) {
  return std::make_unique<HostEngine>(model, std::move(evaluate));
}

}  // namespace step5
