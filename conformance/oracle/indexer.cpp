#include "ref_cpu/scalar/indexer.hpp"
#include "conformance/oracle/grid.hpp"
#include "conformance/oracle/oracle.hpp"

namespace step5::oracle {
namespace {

/// Σ e·k / Σ e for one dimension of the region that starts at `first`.
Uncertain summarize(const ops::Summarize& op, const Arithmetic& a, const Estimates& keys,
                    const Estimates& z, Index first, Index d, double region_top) {
  double top = -std::numeric_limits<double>::infinity();
  for (Index t = first; t < first + op.region; ++t) top = std::max(top, z.at(t)[d].value);
  std::vector<Uncertain> e;
  double total = 0;
  double mean = 0;
  for (Index t = first; t < first + op.region; ++t) {
    const Uncertain exponent = (a.narrowed(z.at(t)[d]) - top).off_by(exp_error(top - region_top));
    e.push_back(op.plain_mean ? 1 : exp(exponent));
    total += e.back().value;
    mean += e.back().value * keys.at(t)[d].value;
  }
  mean /= total;

  // A weight's error moves the mean only as far as its key is from it.
  Sum sum;
  for (Index t = 0; t < op.region; ++t) {
    const Uncertain key = a.narrowed(keys.at(first + t)[d]);
    sum.add(key * (e[t].value / total));
    sum.add(Uncertain(0, e[t].variance, e[t].reach) * ((key.value - mean) / total));
  }
  // The floor under Σ e applies or not, depending on which maximum the port took.
  const double floored =
      op.plain_mean ? 1 : std::min(1.0, total * std::exp(top - region_top) / 1e-20);
  return sum.total().off_by(std::abs(mean) * (1 - floored + 4 * fp32_error));
}

}  // namespace

Estimates apply(const ops::Summarize& op, const Arithmetic& a, const Estimates& keys,
                const Estimates& z) {
  const Positions regions = scalar::complete_regions(keys.positions(), op.region);
  return for_each_row(regions, keys.width(), [&](Index row, std::span<Uncertain> y) {
    const Index first = regions[row] * op.region;
    double top = -std::numeric_limits<double>::infinity();
    for (Index t = first; t < first + op.region; ++t) {
      for (const Uncertain& value : z.at(t)) top = std::max(top, value.value);
    }
    for (Index d = 0; d < keys.width(); ++d) {
      y[d] = a.round(summarize(op, a, keys, z, first, d, top), op.before_e4m3);
    }
  });
}

Estimates apply(const ops::RegionScores& op, const Arithmetic& a, const Estimates& q,
                const Estimates& weights, const Estimates& summaries) {
  const Heads& heads = op.indexer.heads;
  std::vector<std::span<const Uncertain>> summary_rows;
  for (Index region = 0; region < summaries.size(); ++region) {
    summary_rows.push_back(summaries[region]);
  }
  const Factor past(summary_rows);
  const auto relu = [](double x) { return std::max(x, 0.0); };

  return for_each_row(q.positions(), heads.groups * op.regions, [&](Index row, auto y) {
    const Index candidates = q.position(row) / op.indexer.region;
    if (candidates == 0) return;
    std::vector<Uncertain> query;
    std::vector<std::span<const Uncertain>> query_heads;
    for (const Uncertain& value : q[row]) query.push_back(a.round(value, op.query));
    for (Index h = 0; h < heads.count; ++h)
      query_heads.emplace_back(part(std::span(query), h, heads.dim));
    const std::vector<Uncertain> matches = dot_products(Factor(query_heads), past, heads.dim);

    for (Index group = 0; group < heads.groups; ++group) {
      for (Index region = 0; region < candidates; ++region) {
        Sum score;
        for (Index h = 0; h < heads.count; ++h) {
          if (!op.sums_all_heads && h / heads.per_group() != group) continue;
          const Uncertain match = a.narrowed(matches[h * summaries.size() + region]);
          score.add((op.relu ? through(relu, match) : match) * a.narrowed(weights[row][h]));
        }
        y[group * op.regions + region] = score.total();
      }
    }
  });
}

}  // namespace step5::oracle
