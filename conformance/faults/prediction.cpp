#include "conformance/faults/edits.hpp"
#include "conformance/faults/parts.hpp"

namespace step5 {
namespace {

using namespace fault_edits;

/// Makes the first stage's hidden_norm, or that of the others, read another tap.
Edit state_from(bool in_first_stage, TapId (*source)(const Site&)) {
  return [=](Recipe& recipe, const Site& site) {
    if ((site.id.mtp() == 0) != in_first_stage) return false;
    recipe.reads = source(site);
    return true;
  };
}

TapId main_output(const Site& site) { return {std::ssize(site.model.layers) - 1, out}; }
TapId main_norm(const Site& site) { return output_tap(site.model.config, final_norm); }
TapId norm_of_stage_before(const Site& site) { return {site.id.layer - 1, final_norm}; }

/// The row at position t reads the token at t + ahead(the stage's number).
Edit reading_token(Index (*ahead)(Index)) {
  return [=](Recipe& recipe, const Site& site) {
    return set(&Embed::ahead, ahead(*site.id.mtp()))(recipe, site);
  };
}

bool use_main_head(Recipe& recipe, const Site& site) {
  if (site.id.mtp()) std::get<ops::Linear>(recipe.op).weight = site.model.lm_head;
  return site.id.mtp().has_value();
}

bool use_main_norm_and_head(Recipe& recipe, const Site& site) {
  if (site.id.tap == logits || !site.id.mtp()) return use_main_head(recipe, site);
  std::get<ops::Norm>(recipe.op).weight = site.model.final_norm;
  return true;
}

bool exchange_halves(Recipe& recipe, const Site& /*site*/) {
  recipe.row_edits.push_back(
      {{}, [half = std::get<Join>(recipe.op).width](Index /*position*/, Index column) {
         return RowEdit::Source{(column + half) % (2 * half)};
       }});
  return true;
}

bool zero_first_row(Recipe& recipe, const Site& /*site*/) {
  recipe.row_edits.push_back({{}, [](Index position, Index column) {
                                return RowEdit::Source{column, position == 0 ? 0.0F : 1.0F};
                              }});
  return true;
}

}  // namespace

std::vector<Fault> prediction_faults() {
  constexpr Verdict wrong = Verdict::wrong;
  // clang-format off
  return {
    {"mtp-token-shift", wrong, "gave a prediction stage the wrong token",
     "Row t of stage K takes the embedding of token t + K + 1.",
     {{{next_embed}, reading_token([](Index stage) { return stage; })},
      {{next_embed}, reading_token([](Index stage) { return stage + 2; })},
      {{next_embed}, reading_token([](Index) { return Index{1}; })},
      {{next_embed}, reading_token([](Index) { return Index{0}; })}}},
    {"mtp-first-row-zeroed", wrong, "zeroed the embedding in a prediction stage's first row",
     "Unlike DeepSeek's, these stages keep the embedding at position 0.", {{{next_embed}, zero_first_row}}},
    {"mtp-hidden-normed", wrong, "gave the first prediction stage the hidden state after the final norm",
     "Pass the last layer's output, before model.norm.", {{{hidden_norm}, state_from(true, main_norm)}}},
    {"mtp-state-normed", wrong, "passed a prediction stage's state on after its final norm",
     "Pass the stage's residual on; shared_head.norm is only for its own logits.",
     {{{hidden_norm}, state_from(false, norm_of_stage_before)}}},
    {"mtp-state-from-main", wrong, "started every prediction stage from the main model's state",
     "Stage K continues from the residual of stage K − 1.", {{{hidden_norm}, state_from(false, main_output)}}},
    {"mtp-concat-reversed", wrong, "put the hidden state before the embedding",
     "eh_proj takes [embedding, hidden state].", {{{Tap::joined}, exchange_halves}}},
    {"mtp-lm-head", wrong, "used lm_head in a prediction stage",
     "Despite its name, each stage's shared_head has its own norm and output weights.",
     {{{logits}, use_main_head}, {{logits, final_norm}, use_main_norm_and_head}}},
  };
  // clang-format on
}

}  // namespace step5
