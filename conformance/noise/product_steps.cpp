#include "conformance/noise/steps.hpp"
#include "ref_cpu/base/parallel.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"
#include "ref_cpu/model/dispatch.hpp"

namespace step5::noise {
namespace {

/// A step's weights and inputs, whether it is a product of one matrix or of experts.
struct Factors {
  explicit Factors(const Step& step) {
    const oracle::Recipe& recipe = *step.recipe;
    oracle::Nvfp4Reading reading;
    if (const auto* op = std::get_if<oracle::ops::Linear>(&recipe.op)) {
      stack = {op->weight, {}};
      input = op->input;
      reduce = op->reduce;
      rounding = step.rounding(op->weights);
      reading = op->reading;
      variety = op->scale_edit.id;
      grid = [op](Index /*matrix*/) { return op->scales(oracle::f32); };
    } else {
      const auto* experts = &std::get<oracle::ops::ExpertLinear>(recipe.op);
      stack = experts->stack;
      input = experts->input_coding(recipe);
      reduce = experts->reduce;
      rounding = step.rounding(pinned(experts->dequantized));
      reading = experts->reading;
      variety = 9 * experts->scale_edit.id + 3 * (1 - experts->scale_power) +
                static_cast<int>(experts->scale_order);
      grid = [experts](Index matrix) { return experts->scales_of(matrix); };
    }
    variety =
        4 * variety + (reading.swaps_nibbles ? 2 : 0) + (reading.inverts_global_scale ? 1 : 0);
  }

  Index outputs() const { return stack.values.spec.shape.end()[-2]; }
  Index depth() const { return stack.values.spec.columns(); }

  fp32::Weights weights(Workbench& bench, Index matrix) const {
    fp32::Weights w = bench.weights(stack, matrix, variety, [&] { return grid(matrix); });
    w.rounding = rounding;
    return w;
  }

  ExpertStack stack;
  oracle::Coding input;
  oracle::AllReduce reduce;
  fp32::Rounding rounding;
  int variety = 0;  ///< tells apart the ways to read one matrix's scales
  std::function<oracle::ScaleGrid(Index matrix)> grid;
};

/// The rows, of all reruns, that meet one matrix read in one way.
struct Meeting {
  std::vector<const float*> x;
  std::vector<float*> y;
  std::vector<Index> steps;
};

using MeetingKey = std::tuple<Index, std::string_view, int, int>;

void list_rows(Workbench& bench, Step& step, Index number, const Factors& factors,
               std::map<MeetingKey, Meeting>& meetings) {
  const Value& x = step.inputs[0];
  const Rows ids = step.inputs.size() > 1 ? bench.download(step.inputs[1]) : Rows(x.positions, 1);
  step.result = bench.blank(step.positions, ids.width() * factors.outputs());
  for (const auto& [matrix, uses] : batches_by_expert(ids)) {
    Meeting& meeting = meetings[{matrix, factors.stack.values.spec.name, factors.variety,
                                 factors.rounding.digits}];
    meeting.steps.push_back(number);
    for (const auto [row, slot] : uses) {
      meeting.x.push_back(x.rows[row] + (x.width == factors.depth() ? 0 : slot * factors.depth()));
      meeting.y.push_back(step.result.data() + (row * ids.width() + slot) * factors.outputs());
    }
  }
}

/// An input for each slot, since each expert has a scale of its own.
Value coded_by_expert(Workbench& bench, const Step& step, const Factors& factors) {
  const Rows x = bench.download(step.inputs[0]);
  const Rows ids = bench.download(step.inputs[1]);
  Rows y(x.positions(), ids.width() * factors.depth());
  const std::vector<ExpertBatch> batches = batches_by_expert(ids);
  parallel_for(std::ssize(batches), [&](Index i) {
    const oracle::Coding coding =
        with_stored_scale(factors.input, factors.stack.values, batches[i].expert);
    for (const Assignment use : batches[i].uses) {
      const std::span<float> slot = part(y[use.row], use.slot, factors.depth());
      std::ranges::copy(input_of(x, use, factors.depth()), slot.begin());
      encode_exact(coding, slot);
    }
  });
  return bench.upload(y);
}

Value coded_input(Workbench& bench, const Step& step, const Factors& factors) {
  if (step.inputs.size() > 1 && factors.input.stored_scale == oracle::StoredScale::own &&
      !step.manner.is_smooth)
    return coded_by_expert(bench, step, factors);
  return coded(bench, step, with_stored_scale(factors.input, factors.stack.values, 0),
               step.inputs[0], factors.depth());
}

void finish_product(Workbench& bench, Step& step, const Factors& factors) {
  const fp32::Shake shake = step.summation(factors.depth(), factors.input, factors.reduce);
  const auto* op = std::get_if<oracle::ops::Linear>(&step.recipe->op);
  if (op == nullptr || (!op->scale && !op->bias))
    return settle(bench, step, shake, factors.outputs());
  const Value& y = step.result;
  const auto width = static_cast<int>(y.width);
  bench.run(fp32::Settle{bench.parts(y, y.width), y.data(), shake,
                         step.rounding(op->scale ? oracle::bf16 : op->before_bias)},
            y.size());
  if (op->scale) {
    const fp32::Source factor{bench.lend(std::vector{static_cast<float>(*op->scale)})};
    bench.run(fp32::ScaleColumns{bench.source(y), factor, y.data(), width, 1}, y.size());
  } else {
    bench.run(fp32::AddRows{bench.source(y), {bench.lend(op->bias.floats())}, y.data(), width, 1},
              y.size());
  }
  settle(bench, step, step.last_bits(), y.width);
}

}  // namespace

void multiply_steps(Workbench& bench, std::span<Step> steps) {
  const std::vector<Factors> factors(steps.begin(), steps.end());
  std::map<MeetingKey, Meeting> meetings;
  for (Index i = 0; i < std::ssize(steps); ++i) {
    steps[i].inputs[0] = coded_input(bench, steps[i], factors[i]);
    list_rows(bench, steps[i], i, factors[i], meetings);
  }

  fp32::Batch batch;
  for (const auto& [key, meeting] : meetings) {
    const Factors& first = factors[meeting.steps.front()];
    try {
      const fp32::Weights w = first.weights(bench, std::get<0>(key));
      batch.x.insert(batch.x.end(), meeting.x.begin(), meeting.x.end());
      batch.y.insert(batch.y.end(), meeting.y.begin(), meeting.y.end());
      batch.close(first.outputs(), first.depth(), w);
    } catch (const MissingWeight&) {
      for (const Index i : meeting.steps) steps[i].lacks_weight = true;
    }
    if (bench.is_crowded()) bench.multiply(std::exchange(batch, {}));
  }
  bench.multiply(batch);
  for (Index i = 0; i < std::ssize(steps); ++i) {
    if (!steps[i].lacks_weight) finish_product(bench, steps[i], factors[i]);
  }
}

Value product_by_head(Workbench& bench, const Step& step, Index heads) {
  const Factors factors(step);
  const Index dim = factors.depth() / heads;
  const Value x = coded_input(bench, step, factors);
  Value y = bench.blank(step.positions, heads * factors.outputs());
  fp32::Weights w = factors.weights(bench, 0);
  fp32::Batch batch;
  for (Index head = 0; head < heads; ++head, w.data += dim * size_of(w.type)) {
    for (Index row = 0; row < y.size(); ++row) {
      batch.x.push_back(x.rows[row] + head * dim);
      batch.y.push_back(y.data() + (row * heads + head) * factors.outputs());
    }
    batch.close(factors.outputs(), dim, w);
  }
  bench.multiply(batch);
  return y;
}

}  // namespace step5::noise
