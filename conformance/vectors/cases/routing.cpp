#include "conformance/vectors/cases/blueprint.hpp"

namespace step5::vectors {
namespace {

constexpr Index routed_rows = 33;

struct Curve {
  double mean;
  double deviation;
};

constexpr Curve usual_logits{0, 1};
constexpr Curve usual_bias{2, 0.05};

void router_inputs(Draft& d, Curve logits, Curve bias) {
  d.draw("logits", DType::f32, {routed_rows, d.config.experts}, logits.deviation, logits.mean);
  d.draw("bias", DType::f32, {d.config.experts}, bias.deviation, bias.mean);
}

void choosing(Draft& d, Curve logits, Curve bias) {
  d.set("slots", static_cast<double>(d.config.slots));
  router_inputs(d, logits, bias);
}

void weighting(Draft& d, Curve logits) {
  d.set("scale", d.config.routed_scale);
  router_inputs(d, logits, usual_bias);
  std::vector<Index> ids;
  for (Index row = 0; row < routed_rows; ++row) {
    std::ranges::copy(d.shuffled(d.some_of(position_range(0, d.config.experts), d.config.slots)),
                      std::back_inserter(ids));
  }
  d.list("ids", {routed_rows, d.config.slots}, ids);
}

/// The oracle takes a tie for an even bet, and fails a kernel that loses too many bets. With only
/// half as many losers as winners in the tie, no rule for breaking it can.
void tied_experts(Draft& d) {
  choosing(d, {-3, 0.5}, {2, 0});
  for (Index row = 0; row < routed_rows; ++row) {
    for (const Index expert :
         d.some_of(position_range(0, d.config.experts), d.config.slots * 3 / 2)) {
      d["logits"][row][expert] = 1;
    }
  }
}

void winners_at_the_ends(Draft& d) {
  choosing(d, {-3, 0.5}, usual_bias);
  for (Index row = 0; row < routed_rows; ++row) {
    const auto logits = d["logits"][row];
    for (float& logit : row % 2 == 0 ? logits.last(d.config.slots) : logits.first(d.config.slots))
      logit += 6;
  }
}

void mixing(Draft& d) {
  d.draw("outputs", DType::bf16, {3, d.config.slots, d.config.hidden});
  d.draw("weights", DType::f32, {3, d.config.slots}, 0.1, 0.4);
}

/// The last slot undoes the first.
void cancelling_slots(Draft& d) {
  mixing(d);
  for (Index row = 0; row < d["outputs"].size(); ++row) {
    const auto first = d["outputs"][row].first(d.config.hidden);
    const auto last = d["outputs"][row].last(d.config.hidden);
    for (Index i = 0; i < d.config.hidden; ++i) last[i] = -(first[i] *= 256);
    d["weights"][row].back() = d["weights"][row].front();
  }
}

}  // namespace

Blueprints routing_blueprints() {
  // clang-format off
  return {
    {"top-experts", "typical", "the bias changes the choice", [](Draft& d) { choosing(d, usual_logits, usual_bias); }},
    {"top-experts", "ties", "more equal scores than slots, of which any may be taken, but each once", tied_experts},
    {"top-experts", "close", "scores that differ by less than a BF16 step", [](Draft& d) { choosing(d, {0, 0.004}, {2, 0.001}); }},
    {"top-experts", "saturated", "logits whose exponential overflows, so the bias decides", [](Draft& d) {
       choosing(d, {0, 100}, usual_bias); }},
    {"top-experts", "negative", "every score is below zero", [](Draft& d) { choosing(d, usual_logits, {-3, 0.05}); }},
    {"top-experts", "ends", "the winners are neighbours, at either end", winners_at_the_ends},

    {"router-weights", "typical", "slots in no order", [](Draft& d) { weighting(d, usual_logits); }},
    {"router-weights", "saturated", "logits whose exponential overflows", [](Draft& d) { weighting(d, {100, 20}); }},
    {"router-weights", "faint", "sigmoids far below the bias, whose sum is small", [](Draft& d) { weighting(d, {-6, 0.5}); }},

    {"routed-sum", "typical", "each slot has its own weight", mixing},
    {"routed-sum", "cancellation", "ill-conditioned sums: two large slots cancel", cancelling_slots},
  };
  // clang-format on
}

}  // namespace step5::vectors
