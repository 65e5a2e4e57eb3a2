#include "conformance/diagnosis/attention_terms.hpp"

#include "conformance/noise/measures.hpp"

namespace step5 {
namespace {

using oracle::square;

// These bound the work.
constexpr Index most_heads = 8;
constexpr Index most_noise_rows = 8;

/// A head tells of the values' noise if the keys that are left out of its span have no more than
/// this share of its squared weights.
constexpr double most_outside_span = 0.02;

double inner(std::span<const double> a, std::span<const double> b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

void remove_along(std::span<const double> unit, std::span<double> x) {
  const double along = inner(unit, x);
  for (std::size_t i = 0; i < x.size(); ++i) x[i] -= along * unit[i];
}

/// Sums over the first so many keys of a head, of p and of p·(v − the port's result). The keys that
/// the port has summed make the second zero.
struct RunningSums {
  std::vector<double> weights;
  std::vector<std::vector<double>> terms;

  double squared_error_without(Index first, Index end) const {
    const double kept = weights.back() - weights[end] + weights[first];
    double squares = 0;
    for (std::size_t i = 0; i < terms[0].size(); ++i)
      squares += square(terms.back()[i] - terms[end][i] + terms[first][i]);
    return kept > 1e-9 ? squares / square(kept) : HUGE_VAL;
  }
};

/// From the best single key, the best first keys and the best last ones, moves each end in turn.
std::pair<Index, Index> best_run(Index keys, const std::function<double(Index, Index)>& error) {
  const auto best_of = [](Index from, Index to, const auto& error_at) {
    std::pair best{HUGE_VAL, from};
    for (Index i = from; i < to; ++i) best = std::min(best, std::pair(error_at(i), i));
    return best.second;
  };
  std::pair<Index, Index> best;
  const Index single = best_of(0, keys, [&](Index i) { return error(i, i + 1); });
  const Index late = best_of(0, keys, [&](Index i) { return error(i, keys); });
  for (Index first : {single, Index{0}, late}) {
    Index end = first + 1;
    for (int round = 0; round < 2; ++round) {
      end = best_of(first + 1, keys + 1, [&](Index i) { return error(first, i); });
      first = best_of(0, end, [&](Index i) { return error(i, end); });
    }
    if (error(first, end) < error(best.first, best.second)) best = {first, end};
  }
  return best;
}

}  // namespace

AttentionTerms::AttentionTerms(const Errors& errors)
    : errors_(errors),
      op_(std::get<oracle::ops::Attention>(errors.op().recipe().op)),
      inputs_(errors.op().inputs(errors.rows())) {}

AttentionTerms::Head AttentionTerms::head_of(Index row, Index head) const {
  const Index position = errors_.rows()[row];
  const Index group = op_.group_of(head);
  const Index dim = op_.heads.dim;
  const auto query = part(inputs_[0].at(position), head, dim);
  const double scale = op_.scales()[head];
  Head result;
  for (Index key = op_.earliest(position); key <= op_.latest(position); ++key) {
    if (op_.region) {
      const auto chosen =
          part(inputs_[3].at(position), group, inputs_[3].width() / op_.heads.groups);
      if (chosen[key / *op_.region].value == 0) continue;
    }
    const auto cached = part(inputs_[1].at(key), group, dim);
    double score = 0;
    for (Index i = 0; i < dim; ++i) score += query[i].value * cached[i].value;
    result.keys.push_back(key);
    result.weights.push_back(score * scale);
    result.values.push_back(part(inputs_[2].at(key), group, dim));
  }
  if (result.keys.empty()) return result;
  const double top = std::ranges::max(result.weights);
  double total = 0;
  for (double& weight : result.weights) total += weight = std::exp(weight - top);
  for (double& weight : result.weights) weight /= total;
  return result;
}

Positions AttentionTerms::some_heads() const {
  return sample(position_range(0, op_.heads.count), most_heads);
}

std::optional<LostKeys> AttentionTerms::lost_keys(Index row) const {
  const Index dim = op_.heads.dim;
  const auto of_head = [&](const Exact& table, Index head) { return part(table[row], head, dim); };
  const auto error_in = [&](Index head) {
    return inner(of_head(errors_.error(), head), of_head(errors_.error(), head));
  };
  const auto sums_of = [&](Index head, const Head& terms) {
    RunningSums sums{{0}, {std::vector<double>(dim)}};
    for (std::size_t j = 0; j < terms.keys.size(); ++j) {
      sums.weights.push_back(sums.weights.back() + terms.weights[j]);
      std::vector<double> next = sums.terms.back();
      for (Index i = 0; i < dim; ++i) {
        const double found =
            of_head(errors_.expected(), head)[i] + of_head(errors_.error(), head)[i];
        next[i] += terms.weights[j] * (terms.values[j][i].value / errors_.size_of(row) - found);
      }
      sums.terms.push_back(std::move(next));
    }
    return sums;
  };

  // The head that is furthest off proposes the keys, and every head must then agree.
  const Positions heads = position_range(0, op_.heads.count);
  const Index worst = std::ranges::max(heads, {}, error_in);
  const Head proposer = head_of(row, worst);
  const RunningSums proposed = sums_of(worst, proposer);
  const auto [first, end] = best_run(std::ssize(proposer.keys), [&](Index from, Index to) {
    return proposed.squared_error_without(from, to);
  });
  if (first == end) return {};
  LostKeys lost{errors_.rows()[row], {proposer.keys.begin() + first, proposer.keys.begin() + end}};

  double before = 0;
  double left = 0;
  double left_if_all = 0;
  for (const Index head : heads) {
    const Head terms = head_of(row, head);
    const auto place_of = [&](Index key) {
      return std::ranges::lower_bound(terms.keys, key) - terms.keys.begin();
    };
    const double after =
        sums_of(head, terms)
            .squared_error_without(place_of(lost.keys.front()), place_of(lost.keys.back() + 1));
    if (after < error_in(head)) lost.heads.push_back(head);
    before += error_in(head);
    left += std::min(after, error_in(head));
    left_if_all += after;
  }
  if (is_accounted_for(before, left_if_all, 1)) lost.heads.clear();
  return is_accounted_for(before, left, 1) ? std::optional(lost) : std::nullopt;
}

Exact AttentionTerms::effect_of_age() const {
  Exact effect(errors_.rows(), errors_.width());
  for (Index row = 0; row < effect.size(); ++row) {
    for (const Index head : some_heads()) {
      const auto [keys, weights, values] = head_of(row, head);
      const double mean = std::inner_product(keys.begin(), keys.end(), weights.begin(), 0.0);
      const auto out = part(effect[row], head, op_.heads.dim);
      for (std::size_t j = 0; j < keys.size(); ++j) {
        const double change =
            weights[j] * (static_cast<double>(keys[j]) - mean) / errors_.size_of(row);
        for (std::size_t i = 0; i < out.size(); ++i) out[i] += change * values[j][i].value;
      }
    }
  }
  return effect;
}

double AttentionTerms::value_noise() const {
  const Index dim = op_.heads.dim;
  std::vector<double> shares;
  for (const Index row : sample(position_range(0, std::ssize(errors_.rows())), most_noise_rows)) {
    for (const Index head : some_heads()) {
      const Head terms = head_of(row, head);
      Positions heaviest = position_range(0, std::ssize(terms.keys));
      std::ranges::sort(heaviest, std::greater(), [&](Index j) { return terms.weights[j]; });
      const auto error = part(errors_.error()[row], head, dim);
      std::vector<double> rest(error.begin(), error.end());
      std::vector<std::vector<double>> basis;
      double all = 0;
      double outside = 0;
      for (const Index j : heaviest) {
        std::vector<double> v(dim);
        std::ranges::transform(terms.values[j], v.begin(), &oracle::Uncertain::value);
        const double squares = inner(v, v);
        const double term = square(terms.weights[j] / errors_.size_of(row)) * squares;
        all += term;
        if (2 * std::ssize(basis) >= dim) {
          outside += term;
          continue;
        }
        for (const std::vector<double>& unit : basis) remove_along(unit, v);
        const double length = std::sqrt(inner(v, v));
        if (!(square(length) > 1e-12 * squares)) continue;
        for (double& x : v) x /= length;
        remove_along(basis.emplace_back(std::move(v)), rest);
      }
      if (!(outside < most_outside_span * all)) continue;
      const double seen = 1 - static_cast<double>(basis.size()) / static_cast<double>(dim);
      shares.push_back(inner(rest, rest) / seen / all);
    }
  }
  return std::sqrt(noise::quantile(shares, 0.5));
}

}  // namespace step5
