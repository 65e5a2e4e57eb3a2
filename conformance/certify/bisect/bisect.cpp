#include "conformance/certify/bisect/bisect.hpp"

#include <fmt/core.h>

#include "conformance/certify/bisect/fusion.hpp"
#include "conformance/certify/bisect/plan.hpp"
#include "conformance/certify/bisect/reproducer.hpp"
#include "ref_cpu/base/folder.hpp"

namespace step5::certify {
namespace {

constexpr Index most_decoded = 16;

class Bisector {
 public:
  Bisector(Driver& driver, const Model& model, const BisectOptions& options, Bisection& result)
      : model_(model),
        options_(options),
        result_(result),
        prober_(driver, model, options, result) {}

  /// The finest observation that has a finding.
  std::optional<Observation> locate() {
    const std::optional<Observation> coarse = observe_coarse();
    if (!coarse) return std::nullopt;
    const std::optional<TapId> lack =
        indispensable_gap(*coarse->trace, coarse->asked, coarse->report.verdict);
    const bool is_exact = coarse->report.verdict == Verdict::exact && !lack;
    std::optional<Observation> failing = is_exact ? std::nullopt : refine(*coarse);
    if (failing || result_.port_failure || prober_.was_refused()) return failing;
    if (lack) {
      result_.notes.push_back(fmt::format("A pass needs {}, which the trace lacks.", lack->name()));
    } else {
      result_.outcome = Bisection::Outcome::passed;
    }
    return std::nullopt;
  }

  /// The model is causal, so the prompt up to the failing rows should fail and one token fewer
  /// pass. A fault that depends on the length upsets that, and is searched for by halves.
  Observation shrink(Observation failing) {
    const TapId id = failing.finding->id;
    const Index row = fewest_failing_rows(failing, options_.required, options_.check).back();
    const Index tokens_per_row = id.tap == Tap::summaries ? model_.config.indexer.region : 1;
    const Index lag = id.mtp().value_or(-1) + 1;
    const Index foreseen = lag + (id.tap == Tap::logits ? 1 : (row + 1) * tokens_per_row);
    Sequence sequence = failing.asked;
    if (id.layer + 1 < std::ssize(model_.layers))
      sequence.last_layer = std::max<Index>(id.layer, 0);
    std::erase_if(sequence.taps,
                  [&](TapId tap) { return tap.layer > sequence.last_layer.value_or(tap.layer); });

    Index passing = lag + tokens_per_row - 1;
    while (failing.length() - passing > 1) {
      Index length = (passing + failing.length()) / 2;
      if (foreseen == failing.length()) length = foreseen - 1;
      if (foreseen > passing && foreseen < failing.length()) length = foreseen;
      sequence.tokens = {options_.tokens.begin(), options_.tokens.begin() + length};
      sequence.prefill = std::min(failing.asked.prefill, length);
      if (options_.image_rows)
        sequence.image = rows_for(*options_.image_rows, model_.config, sequence.tokens);
      std::optional<Observation> seen =
          prober_.observe("shrink", "a shorter prompt", sequence, Positions{id.layer});
      if (!seen) break;
      if (seen->finding && seen->finding->id == id) {
        failing = std::move(*seen);
      } else {
        passing = length;
      }
    }
    result_.is_shortest = failing.length() - passing == 1;
    return failing;
  }

 private:
  std::optional<Observation> observe_coarse() {
    const Index length = std::ssize(options_.tokens);
    Sequence sequence{options_.tokens,
                      options_.prefill.value_or(length - std::min(most_decoded, length / 4))};
    sequence.image = options_.image_rows;
    want_layers(sequence, model_.config, {});
    std::optional<Observation> seen =
        prober_.observe("coarse", "layer outputs", sequence, std::nullopt);
    if (!prober_.was_refused() || options_.prefill || sequence.prefill == length) return seen;
    sequence.prefill = length;
    return prober_.observe("coarse", "layer outputs, without decode", sequence, std::nullopt);
  }

  std::optional<Observation> refine(const Observation& coarse) {
    std::optional<Observation> failing = coarse.finding ? std::optional(coarse) : std::nullopt;
    Positions layers =
        failing ? suspect_layers(coarse, options_.required) : layers_of_each_kind(model_);
    while (!layers.empty()) {
      if (failing) prober_.include_rows({failing->finding->positions.front()});
      layers =
          layers_that_fit(layers, model_.config, prober_.rows_for(coarse.asked), coarse.length());
      Sequence sequence = coarse.asked;
      want_layers(sequence, model_.config, layers);
      const std::optional<Observation> fine = prober_.observe(
          "fine", "every tap of layer " + ranges_text(depths_of(model_.config, layers)), sequence,
          united(layers, {-1, std::ssize(model_.layers)}));
      if (!fine) break;
      note_tapped(*fine, layers);

      const bool has_changed =
          first_change(*coarse.trace, *fine->trace, coarse.asked.taps).has_value();
      const bool is_milder =
          coarse.finding && (!fine->finding || fine->finding->verdict < coarse.finding->verdict);
      if (has_changed && is_bypass(coarse, *fine) && is_milder &&
          !coarse.gap_before(*coarse.finding).empty()) {
        return narrow_fused_span(prober_, coarse, *result_.bypass);
      }
      if (fine->finding) {
        failing = fine;
      } else if (failing && !has_changed && is_cleared(*failing, *fine)) {
        result_.notes.push_back(
            fmt::format("Op by op, the finding at {} did not stand.", failing->finding->tap));
        failing.reset();
      }
      layers = failing ? layers_left(*failing) : without(layers_of(model_.config), asked_layers_);
    }
    return failing;
  }

  /// Whether the finding's tap was judged again from more of its inputs, and passed.
  static bool is_cleared(const Observation& failing, const Observation& fine) {
    return std::ranges::count(fine.report.taps, failing.finding->id, &TapResult::id) > 0 &&
           fine.gap_before(*failing.finding).size() < failing.gap_before(*failing.finding).size();
  }

  /// Those that could still close the gap: not yet asked for, or not at the failing row.
  Positions layers_left(const Observation& failing) const {
    Positions layers;
    const Finding& finding = *failing.finding;
    for (const TapId id : failing.gap_before(finding)) layers = united(layers, {id.layer});
    const std::optional<Positions>& rows = failing.asked.rows;
    const bool lacks_row = rows && !std::ranges::binary_search(*rows, finding.positions.front());
    return lacks_row ? layers : without(layers, asked_layers_);
  }

  void note_tapped(const Observation& fine, const Positions& layers) {
    asked_layers_ = united(asked_layers_, layers);
    for (const Index layer : layers) {
      const bool has_gap = std::ranges::any_of(fine.report.taps, [&](const TapResult& tap) {
        return tap.id.layer == layer && tap.across_gap && !fine.asked.whole.contains(tap.id);
      });
      if (!has_gap && fine.given.contains({layer, Tap::out})) {
        result_.tapped_layers = united(result_.tapped_layers, {depth_of(model_.config, layer)});
      }
    }
  }

  /// A second coarse run tells a bypassed kernel from a port that never repeats its bits.
  bool is_bypass(const Observation& coarse, const Observation& fine) {
    prober_.remark("; the layer outputs changed");
    if (!is_repeatable_) {
      Sequence sequence = fine.asked;
      sequence.taps = results_among(sequence.taps);
      const std::optional<Observation> again =
          prober_.observe("repeat", "layer outputs again", sequence, Positions{});
      is_repeatable_ = !again || !first_change(*coarse.trace, *again->trace, sequence.taps);
      if (again) result_.runs.back().result = *is_repeatable_ ? "the same bits" : "other bits";
      if (!again) result_.notes.emplace_back("Whether the port repeats its bits was not tried.");
      if (!*is_repeatable_) {
        result_.notes.emplace_back(
            "The port does not repeat its bits, so a bypassed kernel cannot be seen.");
      }
    }
    if (*is_repeatable_ && !result_.bypass) {
      result_.bypass =
          bypass_at(*first_change(*coarse.trace, *fine.trace, coarse.asked.taps), model_.config);
    }
    return *is_repeatable_;
  }

  const Model& model_;
  const BisectOptions& options_;
  Bisection& result_;
  Prober prober_;
  Positions asked_layers_;
  std::optional<bool> is_repeatable_;
};

}  // namespace

Bisection::Bypass bypass_at(TapId change, const Config& config) {
  if (change.mtp() > 0) return {{TapId{change.layer - 1, Tap::out}.name()}, change.name()};
  const Index layer = std::min(change.layer, std::ssize(config.layers));
  return {{TapId{layer - 1, layer > 0 ? Tap::out : Tap::embed}.name()}, change.name()};
}

Bisection bisect_port(Driver& driver, const Model& model, const BisectOptions& options) {
  Bisection result;
  Bisector bisector(driver, model, options, result);
  std::optional<Observation> failing = bisector.locate();
  result.runs_to_locate = std::ssize(result.runs);
  if (failing) failing = bisector.shrink(*failing);
  driver.dismiss();
  result.notes.insert(result.notes.end(), driver.warnings().begin(), driver.warnings().end());
  if (std::ssize(result.runs) == options.budget && !result.is_shortest) {
    result.notes.push_back(fmt::format("The budget of {} runs is spent.", options.budget));
  }
  if (!failing) return result;

  result.finding = failing->finding;
  result.unseen = failing->gap_before(*failing->finding);
  result.outcome = result.unseen.empty() ? Bisection::Outcome::op : Bisection::Outcome::span;
  result.tokens = failing->asked.tokens;
  result.prefill = failing->asked.prefill;

  result.reproducer = driver.folder() / "reproducer";
  const Positions rows = fewest_failing_rows(*failing, options.required, options.check);
  result.recheck = options.check_command;
  for (const std::string& word :
       write_reproducer(*failing, rows, options.check, result.reproducer)) {
    result.recheck.push_back(word);
  }
  if (!declarations(options.check.profile).empty()) {
    write_file(result.reproducer / "profile.json", profile_text(options.check.profile));
    result.recheck.insert(result.recheck.end(), {"--profile", result.reproducer / "profile.json"});
  }
  if (!failing->weights.empty()) {
    const Path copy = result.reproducer / "weights";
    make_folder(copy);
    std::filesystem::copy(failing->weights, copy);
    result.recheck.insert(result.recheck.end(), {"--weights", copy, "--trust-weights"});
  }
  result.recheck.push_back(result.reproducer / "trace");
  write_file(result.reproducer / "finding.txt",
             finding_text(*result.finding) + "\n" + shell_text(result.recheck) + "\n");
  return result;
}

}  // namespace step5::certify
