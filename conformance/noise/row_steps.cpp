#include "conformance/noise/steps.hpp"
#include "conformance/oracle/oracle.hpp"
#include "ref_cpu/base/clones.hpp"
#include "ref_cpu/base/parallel.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"
#include "ref_cpu/scalar/formulas.hpp"

namespace step5::noise {
namespace {

using namespace oracle;

int narrow(Index count) { return static_cast<int>(count); }

STEP5_CLONES void take_sigmoids(std::span<const float> x, float* __restrict y) {
#pragma omp simd
  for (std::size_t i = 0; i < x.size(); ++i) y[i] = step5::sigmoid(x[i]);
}

/// The ops that need no matrix.
class RowStep {
 public:
  RowStep(Workbench& bench, Step& step) : bench_(bench), step_(step), in_(step.inputs) {}

  void operator()(const ops::Norm& op) {
    const Index width = op.weight.spec.columns();
    const auto as_used = [&](const Weight& stored) {
      std::vector<float> values = stored ? stored.floats() : std::vector<float>(width);
      std::ranges::transform(values, values.begin(), step_.rounding(op.weights));
      return values;
    };
    std::vector<float> scales = as_used(op.weight);
    const fp32::Rounding of_scale = step_.rounding(pinned(op.scale));
    for (float& scale : scales) scale = of_scale(scale + static_cast<float>(op.weight_offset));

    const Index pairs = std::ssize(op.frequencies);
    const Value turns = bench_.blank(step_.positions, 2 * pairs);
    if (pairs > 0) {
      bench_.run(
          fp32::Turns{bench_.lend(step_.rope_positions(op)), bench_.lend(step_.frequencies(op)),
                      narrow(pairs), step_.rounding(op.table), turns.data()},
          rows());
    }
    // The sum of squares has the same error for the whole row; here each element has its own.
    const fp32::Shake shake{step_.key, step_.summation(std::min<Index>(width, 256)).relative};
    bench_.run(
        fp32::Normalize{bench_.parts(in_[0], width), begin(in_[0].width),
                        op.enabled ? bench_.lend(scales) : nullptr, bench_.lend(as_used(op.bias)),
                        static_cast<float>(op.eps), op.subtracts_mean, op.divides_by_deviation,
                        step_.rounding(op.input), turns.data(), narrow(pairs), op.adjacent_pairs,
                        shake, step_.rounding(op.before_rope), step_.rounding(op.rope_products)},
        rows() * (in_[0].width / width));
    settle(bench_, step_, pairs > 0 ? exact() : shake, width);
  }

  void operator()(const ops::Summarize& op) {
    bench_.run(
        fp32::SummarizeRegions{bench_.source(in_[0]), bench_.source(in_[1]), begin(in_[0].width),
                               narrow(in_[0].width), narrow(op.region), op.plain_mean,
                               step_.summation(op.region), step_.rounding(op.before_e4m3)},
        rows());
    finish(step_.before_e4m3());
  }

  void operator()(const ops::HeadGate& op) {
    const Index width = in_[0].width / in_[1].width;
    if (op.enabled) {
      bench_.run(fp32::GateHeads{bench_.parts(in_[0], width), bench_.source(in_[1]),
                                 begin(in_[0].width), step_.last_bits(), step_.rounding(bf16)},
                 rows() * in_[1].width);
    } else {
      bench_.run(fp32::Settle{bench_.parts(in_[0], in_[0].width), begin(in_[0].width)}, rows());
    }
    settle(bench_, step_, exact(), width);
  }

  void operator()(const ops::Add& op) {
    bench_.run(fp32::AddRows{bench_.source(in_[0]), bench_.source(in_[1]), begin(in_[0].width),
                             narrow(in_[0].width), static_cast<float>(op.second_scale)},
               rows());
    const bool is_fp32 = step_.recipe->actual_output() == f32;
    finish(op.reduce.format != f32 ? step_.summation(2, {}, op.reduce)
           : is_fp32               ? step_.last_bits()
                                   : exact());
  }

  void operator()(const ops::SwiGlu& op) {
    bench_.run(fp32::Activate{bench_.source(in_[op.swapped ? 1 : 0]),
                              bench_.source(in_[op.swapped ? 0 : 1]), begin(in_[0].width),
                              narrow(in_[0].width), static_cast<float>(op.limit),
                              op.clamps_before_silu, step_.rounding(op.silu)},
               rows());
    finish(step_.last_bits());
  }

  void operator()(const ops::RouterWeights& op) {
    const Rows logits = bench_.download(in_[0]);
    Rows shares = bench_.download(in_[1]);
    const std::vector<float> bias = op.scoring.bias.floats();
    const fp32::Rounding of_bias = step_.rounding(pinned(op.scoring.bias_format));
    parallel_for(rows(), [&](Index row) {
      const std::vector<float> affinities = affinities_of(op.scoring, logits[row]);
      float total = 1e-20F;
      for (float& share : shares[row]) {
        const auto expert = static_cast<Index>(share);
        const float shift = of_bias(bias[expert]);
        // The model adds the bias and takes it off again, which costs a small affinity its digits.
        share = step_.last_bits()(0, affinities[expert] + shift) - (op.keeps_bias ? 0 : shift);
        total += share;
      }
      for (float& share : shares[row]) {
        share = share / (op.normalizes ? total : 1) * static_cast<float>(op.scale);
      }
    });
    step_.result = bench_.upload(shares);
    finish(step_.last_bits());
  }

  void operator()(const ops::RoutedSum& op) {
    const Index width = in_[0].width / in_[1].width;
    bench_.run(fp32::MixParts{bench_.parts(in_[0], width), bench_.source(in_[1]), begin(width),
                              static_cast<float>(op.late_scale.value_or(1)),
                              step_.rounding(op.late_scale ? bf16 : f32)},
               rows());
    finish(step_.summation(in_[1].width, {}, op.reduce));
  }

  void operator()(const ops::GridRope& op) {
    const Index dim = 2 * op.pairs();
    const Value turns = bench_.upload(step_.turns(op));
    bench_.run(fp32::Normalize{.x = bench_.parts(in_[0], dim),
                               .y = begin(in_[0].width),
                               .turns = turns.data(),
                               .pairs = narrow(op.pairs()),
                               .adjacent_pairs = op.adjacent_pairs,
                               .rope_products = step_.rounding(op.products)},
               rows() * (in_[0].width / dim));
    settle(bench_, step_, exact(), dim);
  }

  void operator()(const ops::QuickGelu& op) {
    const bool is_quick = op.curve == ops::QuickGelu::Curve::quick;
    bench_.run(
        fp32::Gelu{bench_.source(in_[0]), begin(in_[0].width), narrow(in_[0].width),
                   is_quick ? quick_gelu_slope : tanh_gelu_slope, is_quick ? 0 : tanh_gelu_cubic,
                   step_.last_bits(), step_.rounding(is_quick ? op.steps : f32)},
        rows());
    finish(exact());
  }

  void operator()(const LayerScale& op) {
    bench_.run(fp32::ScaleColumns{bench_.source(in_[0]),
                                  {bench_.lend(op.weight.floats())},
                                  begin(in_[0].width),
                                  narrow(in_[0].width),
                                  narrow(in_[0].width)},
               rows());
    finish(exact());
  }

  void operator()(const Columns& op) {
    Value view = in_[0];
    view.width = RowLayout{op.shape}.width();
    for (const float*& row : view.rows) row += op.first;
    bench_.run(fp32::Settle{bench_.parts(view, view.width),
                            begin(view.width),
                            {},
                            step_.rounding(step_.recipe->output)},
               rows());
  }

  void operator()(const Join& op) {
    step_.result = bench_.upload(moved(op, bench_.download(in_[0]), bench_.download(in_[1])));
  }
  void operator()(const Windows& op) {
    step_.result = bench_.upload(moved(op, bench_.download(in_[0])));
  }

  void operator()(const ops::Attention& op) { attend(bench_, step_, op); }
  void operator()(const ops::RegionScores& op) { score_regions(bench_, step_, op); }

  /// An op without a task of its own takes the oracle's values, from the host.
  void operator()(const auto& /*op*/) {
    std::vector<Estimates> inputs(in_.size());
    Operands operands;
    for (std::size_t i = 0; i < in_.size(); ++i) {
      inputs[i] = Estimates(in_[i].positions, in_[i].width);
      std::ranges::copy(bench_.download(in_[i]).values(), inputs[i].values().begin());
      operands.push_back(&inputs[i]);
    }
    Recipe unedited = *step_.recipe;
    unedited.row_edits.clear();  // the rerunner makes them
    const Estimates y = evaluate({unedited}, operands);
    step_.result = bench_.upload(step_.positions, y.width(), [&](const Positions& some, auto rows) {
      for (Index row = 0; row < std::ssize(some); ++row) {
        std::ranges::transform(y.at(some[row]), part(rows, row, y.width()).begin(),
                               &Uncertain::value);
      }
    });
    const bool is_exact = std::ranges::all_of(y.values(), [](Uncertain x) { return x.reach == 0; });
    finish(is_exact ? fp32::Shake{} : step_.last_bits());
  }

 private:
  Index rows() const { return std::ssize(step_.positions); }
  /// For a result that FP32 holds exactly: even a tie then has one answer.
  fp32::Shake exact() const { return {step_.key}; }

  float* begin(Index width) {
    step_.result = bench_.blank(step_.positions, width);
    return step_.result.data();
  }

  void finish(fp32::Shake shake) { settle(bench_, step_, shake, step_.result.width); }

  Workbench& bench_;
  Step& step_;
  const std::vector<Value>& in_;
};

}  // namespace

std::vector<float> affinities_of(const RouterScoring& scoring, std::span<const float> logits) {
  std::vector<float> affinities(logits.size());
  if (!scoring.softmax) {
    take_sigmoids(logits, affinities.data());
    return affinities;
  }
  const float top = std::ranges::max(logits);
  std::ranges::transform(logits, affinities.begin(), [&](float x) { return exponential(x - top); });
  const float total = std::accumulate(affinities.begin(), affinities.end(), 0.0F);
  for (float& affinity : affinities) affinity /= total;
  return affinities;
}

void settle(Workbench& bench, Step& step, fp32::Shake shake, Index part_width) {
  const fp32::Rounding output = step.rounding(step.recipe->output);
  if (shake.key == 0 && output.is_none()) return;
  bench.run(fp32::Settle{bench.parts(step.result, part_width), step.result.data(),
                         step.roughened(shake), output},
            step.result.size() * (step.result.width / part_width));
}

Value coded(Workbench& bench, const Step& step, const Coding& coding, const Value& x,
            Index part_width) {
  if (coding.is_none() || step.manner.is_smooth || x.size() == 0) return x;
  if (!coding.is_plain()) {  // the machine has no task for these, so the host codes them
    // A rotation or a fitted scale is rounded, so a port may send a near tie either way.
    const bool is_rounded = coding.hadamard > 0 || !coding.has_power_scales();
    const Value shaken = bench.blank(x.positions, x.width);
    bench.run(fp32::Settle{bench.parts(x, part_width), shaken.data(),
                           is_rounded ? step.last_bits() : fp32::Shake{}},
              x.size() * (x.width / part_width));
    Rows rows = bench.download(shaken);
    parallel_for(std::ssize(rows.values()) / part_width,
                 [&](Index i) { encode_exact(coding, part(rows.values(), i, part_width)); });
    return bench.upload(rows);
  }
  Value y = bench.blank(x.positions, x.width);
  // Only a scale can be reached by several routes, and so send a tie either way.
  const bool is_scaled = coding.block != 0 || coding.global_scale != 1.0F;
  bench.run(fp32::Quantize{bench.parts(x, part_width), y.data(), rounding_of(coding.codes),
                           narrow(std::min(coding.block, part_width)), rounding_of(coding.scale),
                           coding.codes_follow_rounding, coding.global_scale.value_or(0),
                           is_scaled ? step.last_bits() : fp32::Shake{}},
            x.size() * (x.width / part_width));
  return y;
}

void take_steps(Workbench& bench, std::span<Step> steps) {
  if (steps.empty()) return;
  const AnyOp& op = steps.front().recipe->op;
  if (std::holds_alternative<ops::Linear>(op) || std::holds_alternative<ops::ExpertLinear>(op)) {
    return multiply_steps(bench, steps);
  }
  for (Step& step : steps) {
    try {
      std::visit(RowStep(bench, step), step.recipe->op);
    } catch (const MissingWeight&) {
      step.lacks_weight = true;
    }
  }
}

}  // namespace step5::noise
