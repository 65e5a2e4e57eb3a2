#include "conformance/noise/inquiry.hpp"

#include <numeric>
#include "conformance/noise/limits.hpp"
#include "ref_cpu/checkpoint/overlay.hpp"

namespace step5::noise {
namespace {

using Flaw = RowScore::Flaw;

// These bound the work on a failure.
constexpr Index most_confirmations = 3;
constexpr Index most_refinements = 3;
constexpr Index longest_loss = 256;
/// The error that is left when a sixteenth of such a block is supposed lost is about 0.97.
constexpr double hint_of_loss = 0.98;

const Scope by_size_and_parts{.tests_directions = false, .takes_second_look = false};

/// If leaving out a product's last few inputs helps, the port may have lost a longer block.
std::vector<Suspect> longer_losses(const std::vector<Candidate>& best_first) {
  const auto loss = std::ranges::find_if(best_first, [](const Candidate& each) {
    return each.suspect.fault == nullptr && !each.suspect.edits.gains.front().last;
  });
  if (loss == best_first.end() || loss->error_left > hint_of_loss) return {};
  std::vector<Suspect> longer;
  Gain gain = loss->suspect.edits.gains.front();
  for (Index lost = 2 * (gain.end - gain.first); lost <= longest_loss && lost < gain.end;
       lost *= 2) {
    gain.first = gain.end - lost;
    longer.push_back({nullptr, {{}, {gain}}});
  }
  return longer;
}

}  // namespace

Measurement measurement_of(const PartFactor& part, double factor, const Estimate& left) {
  return {std::string(part.name), part.index, 1, factor + left.share - left.bias / 2,
          std::hypot(left.error, left.bias / 2, limits::precision_factor / 8)};
}

Inquiry::Inquiry(const Gap& gap, const Supposition& supposed, const Positions& rows,
                 const Assessment& failure, Index rows_to_screen)
    : gap_(gap),
      supposed_(supposed),
      failure_(failure),
      rows_to_screen_(rows_to_screen),
      failing_(failure.failing()),
      witnesses_(sample(failing_, confirming_rows)),
      // Where few rows fail, many faults mend them by chance, and only the other rows tell.
      rows_(united(witnesses_,
                   is_confined() ? witness_rows(rows) : sample(rows, confirming_rows / 4))) {}

std::vector<Suspect> Inquiry::causes_among(const std::vector<Suspect>& suspects) {
  std::vector<Candidate> candidates = screen(suspects);
  std::ranges::copy(screen(longer_losses(candidates)), std::back_inserter(candidates));
  std::ranges::stable_sort(candidates, {}, &Candidate::error_left);
  std::vector<Suspect> confirmed;
  double best = HUGE_VAL;
  Index tries = 0;
  for (const auto& [suspect, error_left] : candidates) {
    if (error_left > std::min(equally_good * best, limits::error_left)) break;
    if (std::ranges::count(confirmed, suspect.fault, &Suspect::fault) > 0) continue;
    if (tries++ == most_confirmations) break;
    if (!is_confirmed(suspect)) continue;
    confirmed.push_back(suspect);
    best = std::min(best, error_left);
  }
  // The mildest explanation decides the verdict.
  std::ranges::stable_sort(confirmed, {}, [](const Suspect& each) {
    return each.fault != nullptr ? each.fault->verdict : Verdict::wrong;
  });
  return confirmed;
}

void Inquiry::add_rules_of_choice(const std::vector<Suspect>& suspects,
                                  std::vector<Suspect>& causes) {
  if (!is_confined() || !failure_.scaled_parts.empty()) return;
  for (const Suspect& suspect : suspects) {
    const auto edits_it = [&](NodeId node) { return gap_.rerunner.is_edited(suspect.edits, node); };
    const bool is_new = std::ranges::count(causes, suspect.fault, &Suspect::fault) == 0;
    if (is_new && std::ranges::any_of(gap_.followed, edits_it) && is_confirmed(suspect))
      causes.push_back(suspect);
  }
}

std::optional<ParameterFit> Inquiry::parameter_beside(const Suspect* cause) {
  const auto recipe_with = [&](const Parameter& parameter) {
    const std::optional<NodeId> node = node_with(parameter, cause);
    return node ? &gap_.rerunner.graph()[*node].recipe : nullptr;
  };
  const auto holds = [&](const std::optional<ParameterFit>& fit) {
    if (!fit || fit->error_left >= oracle::square(limits::error_left)) return false;
    const Variant supposed = fit->parameter->at(fit->found);
    return is_confirmed({nullptr, {{&supposed}}});
  };
  const std::optional<ParameterFit> rough = best_parameter(recipe_with, errors_left());
  if (!holds(rough)) return {};
  // A limit shows in only a few elements of a row, and their own noise would pass for its value.
  Inquiry wider(gap_, supposed_, rows_, failure_, confirming_rows);
  const std::optional<ParameterFit> close =
      fit_parameter(*rough->parameter, *recipe_with(*rough->parameter), wider.errors_left());
  return holds(close) ? close : rough;
}

std::optional<ParameterFit> Inquiry::parameter_in_place_of(const Suspect& cause) {
  const auto touches = [&](const Parameter& parameter) {
    return node_with(parameter, &cause).has_value();
  };
  if (std::ranges::none_of(parameters(), touches)) return {};
  const Positions rows = witness_rows(failing_);
  Assessment telling = failure_;
  telling.oversized.clear();
  const Assessment with_cause = assess(gap_, with(cause.edits), rows, by_size_and_parts);
  for (const RowMeasure& row : with_cause.rows) {
    if (row.ratio() > limits::size(INT32_MAX)) telling.oversized.push_back(row.position);
  }
  if (telling.oversized.empty()) return {};
  const auto fit = Inquiry(gap_, supposed_, rows, telling).parameter_beside(&cause);
  if (!fit) return {};
  const Variant supposed = fit->parameter->at(fit->found);
  const Assessment with_fit = assess(gap_, with({{&supposed}}), rows, by_size_and_parts);
  // Those rows were picked for their error, which almost any change lowers. The others must
  // agree.
  Index nearer = 0;
  Index further = 0;
  for (const RowMeasure& row : with_fit.rows) {
    nearer += row.error < with_cause.at(row.position).error;
    further += row.error > with_cause.at(row.position).error;
  }
  const bool is_better = with_fit.median_error(telling.oversized) <
                         limits::error_left * with_cause.median_error(telling.oversized);
  return is_better && nearer > 3 * further ? fit : std::nullopt;
}

const Lead* Inquiry::faint_cause() const {
  for (const Lead& lead : failure_.directions.leads) {
    const bool is_outdone =
        !failure_.scaled_parts.empty() &&
        failure_.scaled_parts.front().deviations() > equally_good * lead.deviations;
    const bool is_whole =
        std::abs(lead.estimate.share - 1) < limits::least_fault_share + 3 * lead.estimate.error;
    if (is_whole && !is_outdone && (!lead.is_by_choices || leaves_nothing(lead))) return &lead;
  }
  return nullptr;
}

bool Inquiry::measure(const PartFactor& part, Measurement& measured) {
  measured = measurement_of(part, 1, part.estimate);
  if (!part.gain) return false;
  const Positions rows = united(rows_, sample(part.rows, confirming_rows));
  double error = failure_.median_error(witnesses_);
  for (Index round = 0; round < most_refinements; ++round) {
    Gain gain = *part.gain;
    gain.factor = static_cast<float>(measured.found);
    const Assessment after = assess(gap_, with({{}, {gain}}), rows, by_size_and_parts);
    const auto same = std::ranges::find_if(after.parts, [&](const PartFactor& each) {
      return each.name == part.name && each.index == part.index;
    });
    if (same == after.parts.end()) return false;
    const bool is_mended = after.failing().empty();
    const bool has_helped = after.median_error(witnesses_) < error / 2;
    if (has_helped || (is_mended && same->estimate.error < part.estimate.error)) {
      measured = measurement_of(part, gain.factor, same->estimate);
    }
    if (is_mended || !has_helped) return is_mended;
    error = after.median_error(witnesses_);
  }
  return false;
}

bool Inquiry::is_confined() const { return 2 * failing_.size() <= failure_.rows.size(); }

Supposition Inquiry::with(const Edits& more) const {
  return {supposed_.edits.with(more), supposed_.is_loose, supposed_.roughness};
}

bool Inquiry::leaves_nothing(const Lead& lead) const {
  return assess(gap_, with(lead.suspect.edits), lead.rows).failing().empty();
}

std::optional<NodeId> Inquiry::node_with(const Parameter& parameter, const Suspect* cause) const {
  for (const NodeId node : gap_.nodes) {
    if (std::ranges::count(parameter.taps, gap_.rerunner.graph()[node].id.tap) == 0) continue;
    if (cause == nullptr || gap_.rerunner.is_edited(cause->edits, node)) return node;
  }
  return {};
}

bool Inquiry::has_flaw(Flaw flaw) const {
  return std::ranges::any_of(witnesses_,
                             [&](Index position) { return failure_.at(position).flaw == flaw; });
}

void Inquiry::compare_with_base(const std::vector<Suspect>& suspects,
                                const std::function<void(Index, double, const Rerun&)>& visit) {
  if (suspects.empty()) return;
  // Early rows look back on little, and so tell few faults apart.
  const Positions few =
      sample({failing_.begin() + std::ssize(failing_) / 3, failing_.end()}, rows_to_screen_);
  if (!study_) study_.emplace(gap_, supposed_, 2).measure(few);
  Rerun& base = study_->family().base();
  const std::vector<double> before = study_->distances(base, few);

  std::vector<Rerun> children;
  children.reserve(suspects.size());
  for (const Suspect& suspect : suspects) children.push_back(base.child(suspect.edits));
  study_->run_children(children, std::vector(children.size(), few), [&](Index i, Rerun& child) {
    std::vector<double> shares = study_->distances(child, few);
    for (std::size_t row = 0; row < few.size(); ++row) {
      shares[row] = before[row] > 0 ? shares[row] / before[row] : 1;
    }
    // The port may have a flip in some of them.
    std::ranges::sort(shares);
    shares.resize(std::max<std::size_t>(3 * shares.size() / 4, 1));
    visit(i,
          std::accumulate(shares.begin(), shares.end(), 0.0) / static_cast<double>(shares.size()),
          child);
  });
}

ErrorsUnder Inquiry::errors_left() {
  return [this](const std::vector<Variant>& variants) {
    std::vector<Suspect> suspects(variants.size());
    for (std::size_t i = 0; i < variants.size(); ++i) suspects[i].edits.faults = {&variants[i]};
    std::vector<double> errors(suspects.size(), HUGE_VAL);
    compare_with_base(suspects,
                      [&](Index i, double left, const Rerun&) { errors[i] = left * left; });
    return errors;
  };
}

std::vector<Candidate> Inquiry::screen(const std::vector<Suspect>& suspects) {
  const auto digits_in = [&](const Rerun& rerun) {
    return gap_.rerunner.recipe(rerun, gap_.target).actual_output().digits;
  };
  const bool is_mistyped = has_flaw(Flaw::too_wide) || has_flaw(Flaw::too_narrow);
  std::vector<Candidate> candidates;
  compare_with_base(suspects, [&](Index i, double left, const Rerun& child) {
    if (is_mistyped ? digits_in(child) != digits_in(*child.parent) : left < 1) {
      candidates.push_back({suspects[i], is_mistyped ? std::min(left, limits::error_left) : left});
    }
  });
  std::ranges::stable_sort(candidates, {}, &Candidate::error_left);
  return candidates;
}

bool Inquiry::is_confirmed(const Suspect& suspect) {
  try {
    Assessment after = assess(gap_, with(suspect.edits), rows_, by_size_and_parts);
    // A few rows may have a flip that was not found, or a rare rounding.
    const Index most_failing = std::ssize(witnesses_) / 8 + std::ssize(rows_) / 48;
    if (const Index count = std::ssize(after.failing());
        count > most_failing && 3 * count <= std::ssize(witnesses_)) {
      after = assess(gap_, with(suspect.edits), rows_, {.tests_directions = false});
    }
    if (std::ssize(after.failing()) > most_failing) return false;
    if (has_flaw(Flaw::too_wide) || has_flaw(Flaw::too_narrow) || has_flaw(Flaw::invalid_choice))
      return true;
    // Coarser arithmetic has more noise, which must not be what lets the rows pass.
    const Positions others = without(rows_, failing_);
    if (after.median_error(others) >
        limits::size(std::ssize(others) + 1) * failure_.median_error(others))
      return false;
    const double share = supposed_.roughness > 0 ? limits::error_left_if_rough : limits::error_left;
    return after.median_error(witnesses_) < share * failure_.median_error(witnesses_);
  } catch (const MissingWeight&) {
    return false;
  }
}

}  // namespace step5::noise
