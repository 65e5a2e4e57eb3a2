#include "conformance/replay/score.hpp"

namespace step5 {

using namespace oracle;

namespace {

/// A port may flush FP32 subnormals to zero.
constexpr double negligible = 0x1p-126;

/// Two BF16 steps at their widest: more than any added or dropped rounding moves a value.
constexpr double beyond_rounding = 0x1p-6;

/// How far `exact` is from the interval of numbers that round to `stored`.
double distance_to_cell(double exact, double stored, Format format) {
  const bool toward_zero = std::abs(exact) < std::abs(stored) || exact * stored < 0;
  if (!toward_zero && std::abs(stored) == format.saturation) return 0;
  // Below a power of two the grid is twice as fine.
  const double step = format.step(toward_zero ? stored * (1 - 0x1p-30) : stored);
  return std::max(0.0, std::abs(exact - stored) - step / 2);
}

/// The chance that the error carries the value over a rounding boundary.
double miss_chance(Uncertain x, Format format) {
  const double step = format.step(x.value);
  const double distance = step / 2 - std::abs(x.value - format.round(x.value));
  if (distance > x.limit()) return 0;
  const double spread = std::sqrt(2 * x.variance) + negligible;
  return (std::erfc(std::abs(distance) / spread) + std::erfc((step - distance) / spread)) / 2;
}

bool only_bf16_values(std::span<const Uncertain> expected, std::span<const float> found) {
  const auto is_bf16 = [](double x) { return bf16.round(x) == x; };
  return std::ranges::all_of(found, is_bf16) &&
         std::ranges::count_if(expected, [&](Uncertain x) { return !is_bf16(x.value); }) >= 16;
}

}  // namespace

Tally& Tally::operator+=(const Tally& other) {
  for (double Tally::*sum :
       {&Tally::rows, &Tally::elements, &Tally::squared_error, &Tally::squared_expected,
        &Tally::found_times_expected, &Tally::squared_deviations, &Tally::misses,
        &Tally::expected_misses, &Tally::flips, &Tally::region_flips, &Tally::expected_flips}) {
    this->*sum += other.*sum;
  }
  return *this;
}

double Tally::relative_error() const {
  return squared_error == 0 ? 0 : std::sqrt(squared_error / (squared_expected + negligible));
}

std::optional<double> Tally::constant_factor() const {
  if (squared_expected == 0 || elements < 8) return std::nullopt;
  const double factor = found_times_expected / squared_expected;
  const double explained = square(factor - 1) * squared_expected;
  const double unexplained = squared_error - explained;
  const double allowed =
      0.1 * std::min(explained, square(factor) * squared_expected) + 0x1p-16 * squared_error;
  if (std::abs(factor - 1) < beyond_rounding / 4 || unexplained > allowed) return {};
  return factor;
}

// The variances are upper estimates, so the deviations' RMS is at most 1 in the long run. The
// errors within a row can share a few causes, so it is rows, and not only elements, that average.
bool Tally::is_too_noisy() const {
  if (elements == 0) return false;
  const double allowed = 1 + 1.5 / std::sqrt(rows) + max_deviations / std::sqrt(2 * elements);
  return squared_deviations > square(allowed) * elements ||
         misses > 3 * expected_misses + max_deviations * (std::sqrt(expected_misses) + 1);
}

// Flips are rare and independent, so their count is at worst Poisson.
bool Tally::flips_too_often() const {
  return flips > expected_flips + 4 * std::sqrt(expected_flips) + 3;
}

RowScore score_values(const Arithmetic& a, std::span<const Uncertain> expected,
                      std::span<const float> found, Format storage, bool across_gap) {
  const bool strict = a.tolerance == Tolerance::conformant;
  const Format output = a.recipe.actual_output();
  RowScore score;
  Tally& tally = score.tally;
  tally.rows = 1;
  double worst_excess = -1;
  double inside_deviations = 0;
  double largest_excess = 0;

  for (Index i = 0; i < std::ssize(found); ++i) {
    const Uncertain ideal = strict ? expected[i] : a.narrowed(a.round(expected[i], output));
    const double value = found[i];
    if (!std::isfinite(value) || !std::isfinite(ideal.value + ideal.reach)) {
      return {.flaw = RowScore::Flaw::not_finite, .worst = {i, ideal.value, value, 0}};
    }
    const bool stored_narrower = storage.step(value) > output.step(value);
    const bool off_grid = strict && !stored_narrower && output.round(value) != value;
    double error =
        distance_to_cell(ideal.value, value, stored_narrower || !strict ? storage : output);
    if (stored_narrower) {
      error = std::max(0.0, error - output.step(value) / 2);
    } else if (ideal.reach == 0) {  // known exactly, so even a tie has only one answer
      error = std::abs(value - output.round(ideal.value));
    }

    const double deviations = square(error) / (ideal.variance + square(negligible));
    const double excess = error / (ideal.limit() + negligible);
    if (excess > 1) {
      score.outside.push_back(static_cast<std::int32_t>(i));
      const double room =
          beyond_rounding * std::abs(ideal.value) + (across_gap ? ideal.limit() : 0);
      largest_excess = std::max(largest_excess, error - room);
    } else {
      inside_deviations += deviations;
    }
    if (off_grid) score.flaw = RowScore::Flaw::too_wide;
    if (const double rank = off_grid ? std::max(excess, 1.0) : excess; rank > worst_excess) {
      worst_excess = rank;
      score.worst = {i, output.round(ideal.value), value, ideal.limit()};
    }

    tally.elements += 1;
    tally.squared_error += square(value - output.round(ideal.value));
    tally.squared_expected += square(ideal.value);
    tally.found_times_expected += value * ideal.value;
    tally.squared_deviations += deviations;
    if (strict && output != f32) {
      tally.misses += error > 0 ? 1 : 0;
      tally.expected_misses += miss_chance(ideal, output);
    }
  }

  if (strict && output == f32 && storage == f32 && only_bf16_values(expected, found)) {
    score.flaw = RowScore::Flaw::too_narrow;
  }
  // One hidden flip scales a whole row's errors together, so an element must stand out from its
  // row.
  if (across_gap && square(worst_excess) * tally.elements <= inside_deviations)
    score.outside.clear();
  const double rms = std::sqrt(tally.squared_expected / tally.elements);
  score.is_local = !score.outside.empty() && 4 * score.outside.size() <= found.size() &&
                   inside_deviations <= tally.elements && largest_excess > beyond_rounding * rms;
  return score;
}

RowScore score_choice(const Recipe& recipe, Index position, const std::vector<Contest>& contests,
                      std::span<const float> found) {
  RowScore score;
  score.tally = {.rows = 1, .expected_flips = expected_flips(contests)};
  const std::optional<std::vector<Chosen>> sets = read_choice(recipe, position, found);
  for (Index i = 0; i < std::ssize(contests); ++i) {
    const Chosen& winners = contests[i].winners();
    score.tally.squared_expected += static_cast<double>(winners.size());
    if (!sets || (*sets)[i].size() != winners.size()) {
      score.flaw = RowScore::Flaw::invalid_choice;
      score.tally.squared_error += static_cast<double>(winners.size());
      score.worst = {i, static_cast<double>(winners.size()),
                     sets ? static_cast<double>((*sets)[i].size()) : NAN, 0};
      continue;
    }
    const Inversion inversion = contests[i].worst_inversion((*sets)[i]);
    const auto replaced = static_cast<double>(without(winners, (*sets)[i]).size());
    score.tally.squared_error += replaced;
    if (std::isfinite(inversion.deviations)) {
      score.tally.flips += replaced;
      if (std::holds_alternative<ops::SelectRegions>(recipe.op))
        score.tally.region_flips += replaced;
      continue;
    }
    if (score.outside.empty() && score.flaw == RowScore::Flaw::none) {
      const std::vector<Uncertain>& scores = contests[i].scores();
      score.worst = {i, static_cast<double>(inversion.dropped), static_cast<double>(inversion.kept),
                     scores[inversion.dropped].value - scores[inversion.kept].value};
    }
    score.outside.push_back(static_cast<std::int32_t>(i));
  }
  return score;
}

double expected_flips(const std::vector<Contest>& contests) {
  double total = 0;
  for (const Contest& contest : contests) total += contest.expected_flips();
  return total;
}

}  // namespace step5
