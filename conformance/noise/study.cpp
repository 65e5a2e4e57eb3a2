#include "conformance/noise/study.hpp"

#include "conformance/noise/limits.hpp"
#include "conformance/noise/steps.hpp"

namespace step5::noise {
namespace {

using Flaw = RowScore::Flaw;

/// Flips replace only parts of the residual, so a correct port's stays related to the reference's
/// over many layers, and so does what is read off it.
bool stays_related(Tap tap) {
  using enum Tap;
  tap = role_of(tap);
  return tap == attn_norm || tap == attn_residual || tap == ffn_norm || tap == out ||
         tap == final_norm || tap == logits;
}

}  // namespace

Study::Study(const Gap& gap, const Supposition& supposed, Index noise_reruns, bool is_second_look)
    : gap_(gap),
      supposed_(supposed),
      is_second_look_(is_second_look),
      family_(gap.first, supposed.edits,
              {.seed = is_second_look ? 0x5EC0DU : 0xF1257U,
               .boost = is_second_look ? limits::second_look_boost : 1,
               .roughness = supposed.roughness},
              noise_reruns, gap.has_doubt),
      choices_(gap.followed, supposed.is_loose),
      recipe_(gap.rerunner.recipe(family_.base(), gap.target)) {
  Index number = 0;
  for (Rerun& rerun : family_.all()) gap.ancestry.hand_down(rerun, number++);
}

const std::vector<RowMeasure>& Study::measure(const Positions& rows) {
  Rerunner& rerunner = gap_.rerunner;
  family_.keep_only([&](NodeId node) {
    return node < gap_.first || (node != gap_.target && is_history(rerunner.graph()[node].id.tap));
  });
  choices_.clear();
  noisy_.clear();
  rows_ = rows;
  if (is_of_choice()) {
    measure_choices();
    return measures_;
  }
  port_ = rerunner.port().rows(gap_.target, rows);
  family_.run(rerunner, gap_.target, rows, choices_);
  measure_values();
  measure_again(follow_port(*this));
  return measures_;
}

void Study::adopt(const Study& closer) {
  Positions changed = shared(rows_, closer.rows_);
  std::erase_if(changed,
                [&](Index position) { return !choices_.adopt(closer.choices_, position); });
  if (changed.empty() || is_of_choice()) return;
  family_.base().forget(*gap_.followed.begin(), changed);
  measure_again(changed);
}

void Study::measure_again(const Positions& rechosen) {
  if (rechosen.empty()) return;
  for (Rerun& rerun : family_.all()) {
    if (rerun.role != Role::base) rerun.forget(*gap_.followed.begin(), rechosen);
  }
  family_.run(gap_.rerunner, gap_.target, rechosen, choices_);
  measure_values();
}

const RowMeasure& Study::measure_at(Index position) const {
  return measures_[std::ranges::lower_bound(rows_, position) - rows_.begin()];
}

Value Study::result(const Rerun& rerun, const Positions& rows) const {
  return Rerunner::result(rerun, gap_.target, rows);
}

Rows Study::predicted(const Positions& rows) {
  return bench().download(result(family_.base(), rows));
}

Rows Study::dots(const Value& a, const Value& b, const Value& c, const Value& d, bool is_weighed) {
  const Index parts = a.width / port_.width;
  const Value sums = bench().blank(a.positions, 2 * parts);
  const auto beside = [&](const Value& other) { return bench().source(other.select(a.positions)); };
  bench().run(fp32::Dots{bench().parts(a, port_.width), beside(b), beside(c), beside(d),
                         is_weighed ? beside(weights_) : fp32::Source{}, sums.data()},
              a.size() * parts);
  return bench().download(sums);
}

/// A port may dump a narrower type than it works in, and keys and values as its cache holds them.
Value Study::as_dumped(const Rerun& rerun) {
  const Value own = result(rerun, rows_);
  Value cached = coded(bench(), {&recipe_}, recipe_.cached, own, recipe_.cached_width);
  const fp32::Rounding storage = gap_.rerunner.port().storage(gap_.target);
  if (storage.is_none()) return cached;
  Value stored = bench().blank(rows_, own.width);
  bench().run(fp32::Settle{bench().parts(cached, own.width), stored.data(), {}, storage},
              own.size());
  return stored;
}

void Study::measure_values() {
  PortRows& port = gap_.rerunner.port();
  const Value base = result(family_.base(), rows_);
  const Value origin =
      gap_.origin ? gap_.rerunner.gather(family_.base(), *gap_.origin, rows_) : Value();
  const oracle::Format output = recipe_.actual_output();
  const fp32::Rounding storage = port.storage(gap_.target);
  weights_ = bench().blank(rows_, base.width);
  bench().run(
      fp32::Weigh{bench().source(base), bench().source(origin), weights_.data(),
                  static_cast<int>(base.width), storage.is_none() ? rounding_of(output) : storage,
                  gap_.origin ? port.storage(*gap_.origin) : fp32::Rounding{}, limits::element_cap},
      base.size());

  const auto from_base = [&](const Value& other) { return dots(other, base, {}, {}); };
  const Rows errors = from_base(port_);
  const Rows sizes = dots(base, origin, {}, {});
  const Rows plain = dots(base, {}, port_, base, false);
  const Rows plain_errors = dots(port_, base, {}, {}, false);
  const Rows port_squares = dots(port_, {}, {}, {}, false);
  const Rows doubts =
      family_.doubt() != nullptr ? from_base(result(*family_.doubt(), rows_)) : Rows(rows_, 2);
  std::vector<Rows> noises;
  noisy_.clear();
  for (Index i = 0; i < family_.noise_reruns(); ++i) {
    noises.push_back(from_base(noisy_.emplace_back(as_dumped(family_.noise(i)))));
  }

  const int digits = std::min(recipe_.actual(oracle::bf16).digits, output.digits);
  const double least = limits::least_noise * std::ldexp(1.0, 1 - digits);
  measures_.clear();
  for (Index row = 0; row < std::ssize(rows_); ++row) {
    double variance = 0;
    for (const Rows& noise : noises) {
      const double own = noise[row][0];
      variance = is_second_look_ ? std::max(variance, own)
                                 : variance + own / static_cast<double>(noises.size());
    }
    const double size = std::sqrt(sizes[row][0]);
    const double noise = std::max({std::sqrt(variance), least * size, 0x1p-126});
    const double doubt = limits::doubt_share * std::sqrt(doubts[row][0]);
    RowMeasure& measure = measures_.emplace_back(RowMeasure{
        rows_[row], std::sqrt(errors[row][0]), std::max(noise, doubt), size, doubt > noise});
    measure.tally = {.rows = 1,
                     .elements = static_cast<double>(base.width),
                     .squared_error = plain_errors[row][0],
                     .squared_expected = plain[row][0],
                     .found_times_expected = plain[row][0] + plain[row][1]};
    for (const NodeId node : gap_.followed) count_flips(measure, node);
    measure.flaw = flaw_in(measure, port_squares[row][0]);
    // A sum of squares can overflow, and so can a rerun.
    if (!std::isfinite(measure.error + variance + doubt + size)) {
      measure = {rows_[row], HUGE_VALF, 1, 1, true, Flaw::too_far, measure.tally};
    }
  }
}

void Study::count_flips(RowMeasure& row, NodeId node) const {
  const Election* election = choices_.election(node, row.position);
  if (election == nullptr) return;
  const auto flips = static_cast<double>(election->flips());
  row.tally.flips += flips;
  row.tally.expected_flips += election->expected_flips;
  if (gap_.rerunner.graph()[node].id.tap == Tap::regions) row.tally.region_flips += flips;
}

Flaw Study::flaw_in(const RowMeasure& row, double port_squares) {
  const Tap tap = gap_.rerunner.graph()[gap_.target].id.tap;
  const bool is_empty = port_squares == 0 && row.tally.squared_expected > 0;
  // Over enough layers two correct ports have nothing in common.
  const bool is_related = row.noise < limits::related_noise * std::sqrt(row.tally.squared_expected);
  if (is_empty ? tap != Tap::region_scores
               : stays_related(tap) && is_related && row.tally.relative_error() >= 1) {
    return Flaw::too_far;
  }
  if (supposed_.is_loose || !recipe_.cached.is_none()) return Flaw::none;

  PortRows& port = gap_.rerunner.port();
  const int digits = port.digits(gap_.target, row.position);
  const oracle::Format output = recipe_.actual_output();
  if (digits > output.digits) return Flaw::too_wide;
  const oracle::Format stored =
      oracle::format_of(gap_.rerunner.evidence().tap(gap_.target)->storage(row.position));
  if (output != oracle::f32 || stored != oracle::f32 || digits > oracle::bf16.digits)
    return Flaw::none;
  const auto is_wide = [](float x) { return bf(x) != x; };
  const Rows expected = predicted({row.position});
  return std::ranges::count_if(expected.values(), is_wide) >= 16 ? Flaw::too_narrow : Flaw::none;
}

void Study::measure_choices() {
  const NodeId target = gap_.target;
  const Rows ids = gap_.rerunner.evidence().tap(target)->read(rows_);
  std::vector<Members> members;
  for (const Index position : rows_) {
    members.push_back(members_of(recipe_, position, ids.at(position)));
    choices_.expect(target, position, members.back());
  }
  family_.run(gap_.rerunner, target, rows_, choices_);

  measures_.clear();
  for (std::size_t row = 0; row < rows_.size(); ++row) {
    RowMeasure& measure = measures_.emplace_back(RowMeasure{rows_[row], 0, 1, 1});
    const Election* election = choices_.election(target, rows_[row]);
    const Members all(members[row].size(), 1);
    const Members& winners = election != nullptr ? election->winners : all;
    const auto places = static_cast<double>(std::ranges::count(winners, 1));
    measure.tally = {.rows = 1, .squared_expected = places};
    const Index candidates = election != nullptr ? election->candidates : std::ssize(all);
    for (Index first = 0; first < std::ssize(all); first += candidates) {
      const auto count = [&](const Members& in) {
        return std::count(&in[first], &in[first] + candidates, 1);
      };
      if (count(winners) != count(members[row])) measure.flaw = Flaw::invalid_choice;
    }
    if (measure.flaw != Flaw::none) measure.tally.squared_error = places;
    if (election == nullptr || measure.flaw != Flaw::none) continue;
    measure.error = limits::size(1) * choices_.worst_inversion(target, rows_[row]);
    if (std::isnan(measure.error)) measure.error = HUGE_VALF;
    measure.tally.squared_error = family_.base().disagreements.at(rows_[row]) / 2;
    // Flips that hidden ones bring about are not counted by the noise reruns, which are few.
    measure.is_doubted = gap_.has_doubt || !gap_.followed.empty();
    count_flips(measure, target);
  }
}

void Study::run_children(std::vector<Rerun>& children, const std::vector<Positions>& rows,
                         const std::function<void(Index, Rerun&)>& visit) {
  for (Index first = 0, end = 0; first < std::ssize(children); first = end) {
    std::vector<Rerunner::Request> requests;
    for (Index bytes = 0; end < std::ssize(children) && 2 * bytes < bench().rows_budget(); ++end) {
      requests.push_back({&children[end], rows[end]});
      bytes += std::ssize(rows[end]) * gap_.row_bytes +
               (children[end].forced.empty() ? gap_.history_bytes : 0);
    }
    gap_.rerunner.run(gap_.target, requests, std::bind_front(&Choices::choose, &choices_));
    for (Index i = first; i < end; ++i) {
      if (!children[i].lacks_weight) visit(i, children[i]);
      children[i].values.clear();
    }
  }
}

std::vector<double> Study::distances(const Rerun& rerun, const Positions& rows) {
  if (!is_of_choice()) return distances(result(rerun, rows), port_);
  std::vector<double> found;
  for (const Index position : rows) {
    const auto& known =
        rerun.disagreements.contains(position) ? rerun.disagreements : family_.base().disagreements;
    found.push_back(known.contains(position) ? known.at(position) : 0);
  }
  return found;
}

std::vector<double> Study::distances(const Rerun& rerun, const Rerun& other,
                                     const Positions& rows) {
  return distances(result(rerun, rows), result(other, rows));
}

std::vector<double> Study::distances(const Value& a, const Value& b) {
  std::vector<double> found;
  const Rows squares = dots(a, b, {}, {});
  for (Index row = 0; row < squares.size(); ++row) {
    found.push_back(std::isnan(squares[row][0]) ? HUGE_VAL : std::sqrt(squares[row][0]));
  }
  return found;
}

void Study::project(const Value& directions, const Value& minus, const FitOf& fit_of) {
  if (directions.size() == 0) return;
  const Value base = result(family_.base(), directions.positions);
  const Rows with_error = dots(directions, minus, port_, base);
  std::vector<Rows> with_noise;
  for (const Value& noisy : noisy_) with_noise.push_back(dots(directions, minus, noisy, base));

  std::vector<double> products(noisy_.size());
  for (Index row = 0; row < directions.size(); ++row) {
    const RowMeasure& measure = measure_at(directions.positions[row]);
    for (Index part = 0; 2 * part < with_error.width(); ++part) {
      const auto [fit, factor] = fit_of(row, part);
      for (std::size_t i = 0; i < products.size(); ++i) {
        products[i] = factor * with_noise[i][row][2 * part + 1];
      }
      fit->add(measure, port_.width, factor * factor * with_error[row][2 * part],
               factor * with_error[row][2 * part + 1], products);
    }
  }
}

}  // namespace step5::noise
