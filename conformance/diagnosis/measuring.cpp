#include "conformance/diagnosis/measuring.hpp"

#include <fmt/core.h>

#include "conformance/diagnosis/attention_terms.hpp"
#include "conformance/diagnosis/scaled_part.hpp"
#include "conformance/faults/parameters.hpp"
#include "conformance/noise/limits.hpp"
#include "conformance/noise/pair_turns.hpp"
#include "conformance/report/pattern.hpp"

namespace step5 {
namespace {

using oracle::square;
using oracle::Tolerance;

constexpr Index rows_to_measure = 32;
constexpr Index single_rows = 4;

/// An error has a direction if another value of a parameter leaves no more than this of it, over at
/// least so many rows. Rounding noise is spread over every element, and gains next to nothing.
constexpr double most_left_by_parameter = 0.75;
constexpr Index least_directed_rows = 4;
/// If the rows pass with a parameter's value, it must also leave no more than this.
constexpr double most_left_if_passing = 0.25;
/// And if they do not. A cap on the scores is within a twentieth of a smaller scale in some rows.
constexpr double most_left_beside_noise = 0.01;

/// The offset by which a row's pairs are turned too far, and the squared error that is left after
/// it.
std::pair<double, double> rope_offset(const oracle::ops::Norm& op, const Errors& errors, Index row,
                                      double offset) {
  PairTurns turns(op);
  std::vector<double> found(errors.width());
  std::ranges::transform(errors.expected()[row], errors.error()[row], found.begin(), std::plus());
  turns.add(errors.expected()[row], found);
  offset = turns.offset_near(offset);
  return {offset, turns.squared_error(offset)};
}

class Measurer {
 public:
  Measurer(const KnownOp& op, const Judgement& failure)
      : op_(op),
        failure_(failure),
        recipe_(op.recipe()),
        witnesses_(op.witnesses_among(failure.failing)) {}

  Measuring run() {
    const bool is_finite = std::isfinite(failure_.total(witnesses_.failing).squared_error) &&
                           std::ranges::none_of(witnesses_.failing, [&](Index position) {
                             return failure_.rows.at(position).flaw == RowScore::Flaw::not_finite;
                           });
    if (witnesses_.failing.empty() || !is_finite || recipe_.is_choice()) return {};
    if (measure_parameter()) return result_;
    const Errors errors(op_, sample(witnesses_.failing, rows_to_measure));
    if (measure_part(errors) || measure_positions(errors) || measure_keys(errors) ||
        measure_scale_by_row()) {
      return result_;
    }
    return {{}, hints_};
  }

 private:
  ErrorsUnder errors_in(const Positions& rows) const {
    return [this, rows](const std::vector<Variant>& variants) {
      std::vector<double> errors(variants.size(), HUGE_VAL);
      for (std::size_t i = 0; i < variants.size(); ++i) {
        if (op_.chance_of(variants[i], witnesses_) != KnownOp::Chance::worth_trying) continue;
        errors[i] =
            op_.compare(rows, &variants[i], Tolerance::conformant).total(rows).squared_error;
      }
      return errors;
    };
  }

  /// The share of the rows' squared error that the fit leaves, and whether that is only noise.
  std::pair<double, bool> left_by(const ParameterFit& fit, const Positions& failing,
                                  const Positions& all) const {
    const Variant supposed = fit.parameter->at(fit.found);
    const Judgement after = op_.compare(all, &supposed, Tolerance::conformant);
    const Tally before = failure_.total(failing);
    const double left = after.total(failing).squared_error;
    const bool passes =
        shared(after.failing, all).empty() && left < most_left_if_passing * before.squared_error;
    // In a port with other roundings no row passes, but none may be left standing out.
    const bool is_even = std::ranges::all_of(all, [&](Index position) {
      return after.rows.at(position).tally.relative_error() < 3 * after.total(all).relative_error();
    });
    return {left / before.squared_error,
            passes || (is_even && left < most_left_beside_noise * before.squared_error &&
                       is_accounted_for(before.squared_error, left, before.squared_expected))};
  }

  bool measure_parameter() {
    const Positions& few = witnesses_.screened.empty() ? witnesses_.failing : witnesses_.screened;
    const std::optional<ParameterFit> best = best_parameter(
        [&](const Parameter& each) {
          return std::ranges::count(each.taps, op_.tap()) > 0 ? &recipe_ : nullptr;
        },
        errors_in(few));
    if (!best) return false;
    const auto [left, is_all] = left_by(*best, witnesses_.failing, witnesses_.all);
    if (is_all) {
      result_.measured.push_back(measurement_of(*best));
    } else if (left <= most_left_by_parameter &&
               std::ssize(witnesses_.failing) >= least_directed_rows) {
      hints_.push_back(
          fmt::format("another {} would remove {:.0f}% of the squared error, but not all of it",
                      best->parameter->name, 100 * (1 - left)));
    }
    return is_all;
  }

  bool measure_part(const Errors& errors) {
    const std::optional<ScaledPart> part = scaled_part(errors);
    if (!part || !errors.is_accounted_for(part->lean.explained) ||
        std::abs(part->lean.multiple) <= 2 * noise::limits::precision_factor)
      return false;
    result_.measured.push_back(part->measurement());
    return true;
  }

  bool measure_positions(const Errors& errors) {
    const auto* op = std::get_if<oracle::ops::Norm>(&recipe_.op);
    if (op == nullptr || op->frequencies.empty()) return false;
    std::vector<Measurement> offsets;
    double left = 0;
    for (Index row = 0; row < std::ssize(errors.rows()); ++row) {
      const Index position = errors.rows()[row];
      const auto [offset, its_left] =
          std::min(rope_offset(*op, errors, row, 0),
                   rope_offset(*op, errors, row, -static_cast<double>(position)),
                   [](const auto& a, const auto& b) { return a.second < b.second; });
      if (offset != 0) offsets.push_back({"RoPE position offset", position, 0, offset});
      left += its_left;
    }
    if (offsets.empty() || !errors.is_accounted_for(errors.squared_error() - left)) return false;
    const bool is_constant = std::ranges::count(offsets, offsets[0].found, &Measurement::found) ==
                             std::ssize(errors.rows());
    if (is_constant) offsets = {{offsets[0].name, {}, 0, offsets[0].found}};
    for (const Index i : sample(position_range(0, std::ssize(offsets)), single_rows))
      result_.measured.push_back(offsets[i]);
    return true;
  }

  bool measure_keys(const Errors& errors) {
    if (role_of(op_.tap()) != Tap::attn_heads) return false;
    const AttentionTerms terms(errors);
    std::vector<LostKeys> all;
    const Positions rows = sample(position_range(0, std::ssize(errors.rows())), single_rows);
    for (const Index row : rows) {
      if (std::optional<LostKeys> lost = terms.lost_keys(row)) all.push_back(*lost);
    }
    // Keys that a row hardly attends to leave no more than noise in it.
    if (2 * all.size() <= rows.size()) return false;
    for (const auto& [position, keys, heads] : all) {
      result_.notes.push_back(fmt::format("position {} lacks key {}{}", position, ranges_text(keys),
                                          heads.empty() ? "" : ", in head " + ranges_text(heads)));
    }
    const Positions keys =
        std::ranges::max(all, {}, [](const LostKeys& each) { return each.keys.size(); }).keys;
    result_.measured.push_back(keys.size() == 1
                                   ? Measurement{"key", keys[0], 1, 0}
                                   : Measurement{"block of keys " + ranges_text(keys), {}, 1, 0});
    return true;
  }

  bool measure_scale_by_row() {
    if (role_of(op_.tap()) != Tap::attn_heads) return false;
    const Parameter& scale = *std::ranges::find(parameters(), "softmax scale", &Parameter::name);
    std::vector<Measurement> scales;
    // The first row that fails is too near to passing to be measured.
    const Positions& failing = witnesses_.failing;
    for (const Index position :
         sample({failing.begin() + std::ssize(failing) / 4, failing.end()}, single_rows)) {
      const std::optional<ParameterFit> fit = fit_parameter(scale, recipe_, errors_in({position}));
      if (!fit || !left_by(*fit, {position}, {position}).second) return false;
      scales.push_back(measurement_of(*fit));
      scales.back().index = position;
    }
    result_.measured = scales;
    return true;
  }

  const KnownOp& op_;
  const Judgement& failure_;
  oracle::Recipe recipe_;
  KnownOp::Witnesses witnesses_;
  Measuring result_;
  std::vector<std::string> hints_;
};

}  // namespace

Measuring measure(const KnownOp& op, const Judgement& failure) {
  return Measurer(op, failure).run();
}

}  // namespace step5
