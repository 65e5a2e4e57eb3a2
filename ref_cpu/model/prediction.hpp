// One stage of multi-token prediction, for the executors that layer.hpp describes.
//
// Row t of stage K joins token t + K + 1 to row t of the residual before the stage, and predicts
// token t + K + 2.
#pragma once

#include "ref_cpu/model/layer.hpp"

namespace step5 {

/// `previous` is `out` of the last layer, before any final norm, or of the stage before.
template <class Executor, class Value>
Value run_stage(Executor& run, const Model& model, Index stage, const Value& tokens,
                const Value& previous) {
  const Config& c = model.config;
  const StageWeights& w = model.stages[stage];

  Value next = run(Tap::next_embed, Embed{model.embedding, stage + 1}, tokens);
  next = run(Tap::embed_norm, RmsNorm{w.embed_norm, c.eps}, next);
  Value hidden = run(Tap::hidden_norm, FinalNorm{{w.hidden_norm, c.eps}}, previous);
  Value r = run(Tap::input, Linear{w.input}, run(Tap::joined, Join{c.hidden}, next, hidden));
  return run_layer(run, model, first_stage_layer + stage, r);
}

// Each stage has a final norm and a head of its own.

template <class Executor, class Value>
Value run_stage_norm(Executor& run, const Model& model, Index stage, const Value& r) {
  return run(Tap::final_norm, FinalNorm{{model.stages[stage].final_norm, model.config.eps}}, r);
}

template <class Executor, class Value>
Value run_stage_logits(Executor& run, const Model& model, Index stage, const Value& x) {
  return run(Tap::logits, Linear{model.stages[stage].head}, x);
}

}  // namespace step5
