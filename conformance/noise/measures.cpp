#include "conformance/noise/measures.hpp"

#include <set>

#include "conformance/noise/limits.hpp"

namespace step5::noise {

using oracle::square;

double Estimate::excess() const {
  // The bias is measured too, and the port's may be somewhat larger.
  const double most = limits::size(INT32_MAX) * bias;
  return std::max({0.0, share - std::max(most, 0.0), std::min(most, 0.0) - share});
}

void Projection::add(const RowMeasure& row, Index width, double squares, double with_error,
                     std::span<const double> with_noise) {
  const double variance = square(std::max(row.error, row.noise));
  const double power = squares / variance;
  if (row.is_doubted || !(power > 0) || !std::isfinite(power + with_error)) return;
  rows_.push_back(row.position);
  signal_ += with_error / variance;
  power_ += power;
  squared_powers_ += square(power);
  even_variance_ += power / static_cast<double>(width);
  // An error beyond the noise is taken to be spread over the directions as the noise is.
  for (const double product : with_noise) {
    measured_variance_ +=
        square(product / row.noise) / variance / static_cast<double>(with_noise.size());
  }
  noise_signals_.resize(std::max(noise_signals_.size(), with_noise.size()));
  for (std::size_t i = 0; i < noise_signals_.size(); ++i) {
    noise_signals_[i] += with_noise[i % with_noise.size()] / variance;
  }
}

double Projection::concentration(std::span<const Projection* const> fits) {
  double total = 0;
  double rows = 0;
  for (const Projection* fit : fits) {
    if (fit->rows_.empty()) continue;
    const double effective = square(fit->power_) / fit->squared_powers_;
    total += effective * fit->measured_variance_ / fit->even_variance_;
    rows += effective;
  }
  return rows > 0 ? total / rows : 1;
}

Estimate Projection::estimate(std::optional<double> concentration) const {
  if (rows_.empty()) return {0, 0, HUGE_VAL};
  const auto reruns = static_cast<double>(noise_signals_.size());
  const double mean = std::reduce(noise_signals_.begin(), noise_signals_.end()) / reruns;
  // Rows share keys and values, so their errors need not average out as the sums above suppose.
  double scatter = 0;
  for (const double signal : noise_signals_) scatter += square(signal - mean) / reruns;
  const double variance = std::max(
      {even_variance_ * std::max(concentration.value_or(1), 1.0), measured_variance_, scatter});
  const double samples = reruns * square(power_) / squared_powers_;
  const double widening = concentration ? 1 : limits::widening(samples);
  return {signal_ / power_, mean / power_, widening * std::sqrt(variance) / power_};
}

double quantile(std::vector<double> values, double share) {
  if (values.empty()) return 0;
  const auto at =
      values.begin() + static_cast<Index>(share * static_cast<double>(values.size() - 1));
  std::ranges::nth_element(values, at);
  return *at;
}

Oversized find_oversized(const std::vector<RowMeasure>& rows) {
  constexpr Index shortest_run = 4;
  const Index count = std::ssize(rows);
  std::set<Index> failing;
  bool has_run = false;
  const auto test = [&](Index first, Index length) {
    const auto run = std::span(rows).subspan(first, length);
    const auto is_over = [&](const RowMeasure& row) { return row.ratio() > limits::size(length); };
    if (2 * std::ranges::count_if(run, is_over) <= length) return;
    has_run |= length > 1;
    for (const RowMeasure& row : run) {
      if (is_over(row)) failing.insert(row.position);
    }
  };
  for (Index row = 0; row < count; ++row) test(row, 1);
  for (Index length = shortest_run; length < count; length *= 2) {
    for (Index first = count - length; first >= 0; first -= length / 2) test(first, length);
  }
  if (count > 1) test(0, count);
  return {{failing.begin(), failing.end()}, has_run};
}

}  // namespace step5::noise
