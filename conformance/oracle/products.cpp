#include "conformance/oracle/grid.hpp"
#include "conformance/oracle/oracle.hpp"
#include "ref_cpu/base/parallel.hpp"
#include "ref_cpu/formats/numbers.hpp"
#include "ref_cpu/model/dispatch.hpp"
#include "ref_cpu/model/inputs.hpp"

namespace step5::oracle {
namespace {

/// Weights are widened a stripe at a time, so that their FP64 copies stay in the cache.
Index stripe_rows(Index input_rows, Index columns) {
  return std::clamp<Index>(std::max(32768 / columns, input_rows), 8, 128);
}

void project_in_fp64(const Projection& batch, const Matrix& w, const Summation& summation) {
  const ScaleGrid& scale_of = batch.scales;
  const Factor x({batch.inputs.begin(), batch.inputs.end()});
  const Index stripe = stripe_rows(std::ssize(batch.inputs), w.columns);
  parallel_for(ceil_div(w.rows, stripe), [&](Index task) {
    const Index first = task * stripe;
    Grid weights(std::min(stripe, w.rows - first), w.columns);
    for (Index n = 0; n < weights.rows(); ++n) {
      const std::vector<float> stored = scale_of.stored_row(w, first + n);
      for (Index k = 0; k < w.columns; k += fp8_block) {
        const double scale = scale_of(first + n, k / fp8_block);
        for (Index i = k; i < std::min(k + fp8_block, w.columns); ++i) {
          weights[n][i] = stored[i] * scale;
        }
      }
    }
    if (scale_of.scaled != f32)
      weights = weights.map([&](double v) { return scale_of.scaled.round(v); });
    const Index count = weights.rows();
    const std::vector<Uncertain> sums =
        dot_products(x, Factor(std::move(weights)), summation.fp8_chain, summation.reduce);
    for (Index row = 0; row < std::ssize(batch.outputs); ++row) {
      std::ranges::copy(part(std::span(sums), row, count), batch.outputs[row].begin() + first);
    }
  });
}

/// A lone matrix is a stack of one.
void project(const Arithmetic& a, const ExpertStack& stack, const std::vector<Projection>& batches,
             const Coding& input, AllReduce reduce) {
  const Index depth = stack.values.spec.columns();
  const Summation summation{depth, fp8_chain_of(input, depth), reduce};
  if (a.projector && depth >= least_projector_depth) return a.projector(stack, batches, summation);
  const Index outputs = stack.values.spec.shape.end()[-2];
  parallel_for(std::ssize(batches), [&](Index i) {
    project_in_fp64(batches[i], stack.values.read(batches[i].matrix * outputs, outputs), summation);
  });
}

/// A slot whose expert is in doubt may hold an unrelated output of the same size.
void add_doubt(double doubt, std::span<Uncertain> output) {
  double squares = 0;
  for (const Uncertain& value : output) squares += square(value.value);
  const double typical = squares / static_cast<double>(output.size());
  for (Uncertain& value : output) value = value.with_noise(doubt * (square(value.value) + typical));
}

}  // namespace

Estimates apply(const ops::Embed& op, const Arithmetic& /*a*/, const Estimates& tokens) {
  const Positions positions = shifted(tokens.positions(), -op.ahead);
  return for_each_row(positions, op.table.spec.columns(), [&](Index row, auto y) {
    if (const auto image = image_row_in(tokens[row]); !image.empty()) {
      std::ranges::copy(image, y.begin());
    } else {
      std::ranges::copy(op.table.read(static_cast<Index>(tokens[row][0]), 1).floats(), y.begin());
    }
  });
}

Estimates apply(const ops::Linear& op, const Arithmetic& a, const Estimates& x) {
  Estimates y(x.positions(), op.weight.spec.rows());
  std::vector<Projection> batches{{0, op.scales(a.recipe.actual(op.weights))}};
  Projection& batch = batches.front();
  batch.inputs.resize(x.size());
  batch.outputs.resize(x.size());
  const Coding coding = with_stored_scale(op.input, op.weight, 0);
  parallel_for(x.size(), [&](Index row) {
    batch.inputs[row].assign(x[row].begin(), x[row].end());
    a.encode(coding, batch.inputs[row]);
    batch.outputs[row] = y[row];
  });
  project(a, {op.weight, {}}, batches, op.input, op.reduce);
  if (op.scale) {
    for (Uncertain& value : y.values()) value = a.round(value, bf16) * *op.scale;
  }
  if (!op.bias) return y;
  const std::vector<float> bias = op.bias.floats();
  parallel_for(y.size(), [&](Index row) {
    // The bias may be the sum's first term, and is then there in each of its steps.
    for (Index i = 0; i < y.width(); ++i) {
      const double of_bias =
          op.before_bias == f32 ? accumulation_variance(x.width(), bias[i], 0) : 0;
      y[row][i] = (a.round(y[row][i], op.before_bias) + bias[i]).with_noise(of_bias);
    }
  });
  return y;
}

Estimates apply(const ops::ExpertLinear& op, const Arithmetic& a, const Estimates& x,
                const Estimates& ids) {
  const ExpertStack& stack = op.stack;
  const Coding coding = op.input_coding(a.recipe);
  const std::vector<ExpertBatch> by_expert = batches_by_expert(ids);
  Estimates y(x.positions(), ids.width() * stack.outputs());
  std::vector<Projection> batches(by_expert.size());
  parallel_for(std::ssize(batches), [&](Index i) {
    const auto& [expert, uses] = by_expert[i];
    Projection& batch = batches[i] = {expert, op.scales_of(expert)};
    const Coding own = with_stored_scale(coding, stack.values, expert);
    for (const Assignment use : uses) {
      const auto input = input_of(x, use, stack.inputs());
      a.encode(own, batch.inputs.emplace_back(input.begin(), input.end()));
      batch.outputs.push_back(part(y[use.row], use.slot, stack.outputs()));
    }
  });
  project(a, stack, batches, coding, op.reduce);

  // Only the last projection carries the doubt, so that it is counted once.
  if (x.width() == stack.inputs() && ids.width() > 1) return y;
  for (Index i = 0; i < std::ssize(ids.values()); ++i) {
    const double doubt = ids.values()[i].variance;
    if (doubt > 0) add_doubt(doubt, part(y.values(), i, stack.outputs()));
  }
  return y;
}

}  // namespace step5::oracle
