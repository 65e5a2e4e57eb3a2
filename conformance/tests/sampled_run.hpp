// The trace that `record --rows --history` would write, for a sequence too long to compute. Each op
// is replayed from the trace's own inputs, so the other rows of the histories may be made up.
#pragma once

#include "fixtures/fixtures.hpp"
#include "golden/recorder.hpp"
#include "ref_cpu/model/host_engine.hpp"
#include "ref_cpu/model/layer.hpp"

namespace step5::testing {

struct SampledExecutor {
  const Evaluator& evaluate;
  Recorder& recorder;
  Index tokens;
  Index layer = -1;

  template <class... Values>
  Rows operator()(Tap tap, const Op& op, const Values&... inputs) {
    Rows result = evaluate(op, {&inputs...});
    if (!is_history(tap)) recorder.take({layer, tap}, result);
    return result;
  }

  Rows history(Tap tap, const Rows& sampled, Reach /*reach*/) {
    Rows all = tap == Tap::summaries ? sampled : Rows(position_range(0, tokens), sampled.width());
    if (tap != Tap::summaries) {
      const Distribution values = distribution(1, TapId{layer, tap}.name(), 0, 1);
      const Matrix drawn = draw_matrix(values, DType::bf16, all.width(), 0, tokens);
      decode_floats(drawn.type, drawn.data, all.values());
      for (const Index p : sampled.positions()) std::ranges::copy(sampled.at(p), all.at(p).begin());
    }
    recorder.take({layer, tap}, all);
    return all;
  }
};

/// `rows` must end with the last position.
inline void record_sampled(const Model& model, Index count, const Positions& rows,
                           const Evaluator& evaluate, const Path& path) {
  const std::vector<Token> tokens = random_tokens(model.config, 1, count);
  Recorder recorder(model.config, tokens, {.rows = rows, .history = true}, path);
  SampledExecutor run{evaluate, recorder, count};
  Rows r = run_embed(run, model, token_rows(tokens, 0).select(rows));
  for (run.layer = 0; run.layer < std::ssize(model.layers); ++run.layer) {
    r = run_layer(run, model, run.layer, r);
  }
  recorder.finish(run_logits(run, model, run_final_norm(run, model, r)).at(count - 1));
}

}  // namespace step5::testing
