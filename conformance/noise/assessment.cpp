#include "conformance/noise/assessment.hpp"

#include "conformance/noise/limits.hpp"

namespace step5::noise {
namespace {

using Flaw = RowScore::Flaw;

constexpr Index most_witnesses = 128;
constexpr Index most_further_witnesses = 512;
constexpr Index second_look_rows = 4;

/// The noise along a direction is measured from about this many rows, counting each rerun's.
constexpr Index noise_rows = 64;

Index noise_reruns_for(const Gap& gap, Index rows) {
  return std::clamp<Index>(ceil_div(noise_rows, rows), 2,
                           gap.reaches_back ? Ancestry::noise_reruns : 8);
}

RowMeasure& row_at(std::vector<RowMeasure>& rows, Index position) {
  return *std::ranges::lower_bound(rows, position, {}, &RowMeasure::position);
}

template <class Select>
Positions positions_where(const std::vector<RowMeasure>& rows, Select select) {
  Positions positions;
  for (const RowMeasure& row : rows) {
    if (select(row)) positions.push_back(row.position);
  }
  return positions;
}

/// One or two reruns may happen to be quiet in a row, so no row gets less than the usual share.
void pool_noise(std::vector<RowMeasure>& rows) {
  std::vector<double> shares;
  for (const RowMeasure& row : rows) {
    if (row.size > 0 && !row.is_doubted) shares.push_back(row.noise / row.size);
  }
  const double usual = quantile(shares, 0.5);
  for (RowMeasure& row : rows) row.noise = std::max(row.noise, usual * row.size);
}

bool is_overwhelming(std::vector<RowMeasure>& rows, const Positions& failing) {
  const Index count = std::ranges::count_if(
      failing, [&](Index position) { return row_at(rows, position).ratio() > limits::size(1); });
  return count >= limits::overwhelming_rows && 2 * count > std::ssize(failing);
}

/// The first few failing rows, as long as a passing one follows each. They would be taken for the
/// place where the fault begins.
Positions stragglers(const std::vector<RowMeasure>& rows, const Positions& failing) {
  Positions few;
  for (const Index position : failing) {
    const auto next = std::ranges::upper_bound(rows, position, {}, &RowMeasure::position);
    if (next == rows.end() || std::ranges::binary_search(failing, next->position) ||
        std::ssize(few) == second_look_rows)
      break;
    few.push_back(position);
  }
  return few;
}

/// Measures failing rows again, until some of them fail for certain or none is left.
Positions oversized_on_second_look(Study& witnesses, const Supposition& supposed,
                                   std::vector<RowMeasure>& rows) {
  Positions seen;
  while (true) {
    const auto [failing, has_run] = find_oversized(rows);
    const Positions unseen = without(failing, seen);
    if (unseen != failing || failing.empty()) return failing;
    const bool is_certain = seen.empty() && is_overwhelming(rows, failing);
    const Positions few = is_certain ? stragglers(rows, failing) : sample(unseen, second_look_rows);
    if (few.empty()) return failing;

    Study study(witnesses.gap(), supposed, limits::second_look_reruns, true);
    std::vector<double> growths;
    for (RowMeasure again : study.measure(few)) {
      RowMeasure& row = row_at(rows, again.position);
      growths.push_back(again.noise / row.noise);
      again.noise = std::max(again.noise, row.noise);
      again.tally.expected_flips = row.tally.expected_flips;
      if (again.error > row.error) row.noise = again.noise;
      if (again.error <= row.error) row = again;
    }
    witnesses.adopt(study);
    if (is_certain) return find_oversized(rows).rows;
    // What lifts a whole run is an error in something that its rows share.
    const double growth = has_run && seen.empty() ? std::max(quantile(growths, 0.5), 1.0) : 1;
    for (const Index position : without(unseen, few)) row_at(rows, position).noise *= growth;
    seen = united(seen, few);
  }
}

Positions too_many_flips(const std::vector<RowMeasure>& rows) {
  Tally total;
  for (const RowMeasure& row : rows) {
    if (!row.is_doubted) total += row.tally;
  }
  if (total.flips <= limits::flips(total.expected_flips)) return {};
  return positions_where(rows, [](const RowMeasure& row) { return row.tally.flips > 0; });
}

void judge_parts(const PartFits& fits, bool is_loose, Assessment& found) {
  std::vector<double> shares;
  for (const RowMeasure& row : found.rows)
    shares.push_back(row.size > 0 ? row.error / row.size : 0);
  // A quantiser rounds small values to zero, which shrinks a part by about its squared error.
  const double shrinking =
      is_loose ? 2 * oracle::square(std::min(quantile(shares, 0.5), 0.125)) : 0;
  found.precision_factor = limits::precision_factor + shrinking;
  found.parts = fits.factors();
  for (const PartFactor& part : found.parts) {
    if (part.estimate.excess() > part.threshold(found.precision_factor))
      found.scaled_parts.push_back(part);
  }
  std::ranges::stable_sort(found.scaled_parts, std::greater(), &PartFactor::deviations);
}

/// Late rows look back on the most, and the others are spread over the sequence.
Positions late_and_spread(const Positions& rows, Index late, Index spread) {
  if (std::ssize(rows) <= late + spread) return rows;
  return united(sample(rows, spread), {rows.end() - late, rows.end()});
}

/// What the witnesses only hint at is tested again, on more rows and on none of theirs.
void follow_hints(const Gap& gap, const Supposition& supposed, const Positions& others,
                  Directions& found) {
  if (found.hinted.empty() || others.empty()) return;
  constexpr Index reruns = 2;
  const Index count = std::min(most_further_witnesses, gap.block_rows(2 * reruns + 2));
  Study study(gap, supposed, reruns);
  study.measure(late_and_spread(others, count - count / 4, count / 4));
  found.leads = test_directions(study, found.hinted).leads;
}

}  // namespace

Positions Assessment::failing() const {
  if (!oversized.empty()) return oversized;
  if (!directions.leads.empty() && !directions.leads.front().is_by_choices) {
    return directions.leads.front().rows;
  }
  if (!scaled_parts.empty()) return scaled_parts.front().rows;
  if (!flipped.empty() || directions.leads.empty()) return flipped;
  return positions_where(rows, [](const RowMeasure& row) { return row.tally.flips > 0; });
}

const RowMeasure& Assessment::at(Index position) const {
  return *std::ranges::lower_bound(rows, position, {}, &RowMeasure::position);
}

Tally Assessment::total(const Positions& positions) const {
  Tally sum;
  for (const Index position : positions) sum += at(position).tally;
  return sum;
}

double Assessment::median_error(const Positions& positions) const {
  std::vector<double> errors;
  for (const Index position : positions) errors.push_back(at(position).error);
  return quantile(errors, 0.5);
}

Positions witness_rows(const Positions& rows) {
  return late_and_spread(rows, most_witnesses / 2, most_witnesses / 2);
}

Assessment assess(const Gap& gap, const Supposition& supposed, const Positions& rows,
                  const Scope& scope) {
  Assessment found;
  PartFits fits;
  const auto measure = [&](Study& study, const Positions& block) {
    std::ranges::copy(study.measure(block), std::back_inserter(found.rows));
    fits.add(study);
  };
  const Positions witnesses = witness_rows(rows);
  Study study(gap, supposed, noise_reruns_for(gap, std::ssize(witnesses)));
  measure(study, witnesses);
  if (const Positions rest = without(rows, witnesses); !rest.empty()) {
    // With so many rows, one noise rerun is enough.
    Study others(gap, supposed, gap.has_doubt ? 2 : 1);
    const Index blocks =
        ceil_div(std::ssize(rest), gap.block_rows(std::ssize(others.family().all())));
    for (const Positions& block : in_blocks(rest, ceil_div(std::ssize(rest), blocks)))
      measure(others, block);
  }
  std::ranges::sort(found.rows, {}, &RowMeasure::position);
  pool_noise(found.rows);
  judge_parts(fits, supposed.is_loose, found);

  const bool is_in_doubt = scope.takes_second_look && found.scaled_parts.empty();
  found.oversized = is_in_doubt ? oversized_on_second_look(study, supposed, found.rows)
                                : find_oversized(found.rows).rows;
  found.oversized = united(found.oversized, positions_where(found.rows, [](const RowMeasure& row) {
                             return row.flaw != Flaw::none;
                           }));
  if (!supposed.is_loose) found.flipped = too_many_flips(found.rows);
  if (!found.oversized.empty() || !scope.tests_directions) return found;

  found.directions = test_directions(study, wrong_suspects(gap));
  if (found.failing().empty())
    follow_hints(gap, supposed, without(rows, witnesses), found.directions);
  if (found.failing().empty() && !scope.imprecisions.empty()) {
    std::ranges::copy(too_large_to_miss(study, scope.imprecisions),
                      std::back_inserter(found.directions.ruled_out));
  }
  return found;
}

}  // namespace step5::noise
