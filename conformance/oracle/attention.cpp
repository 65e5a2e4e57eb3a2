// With p the softmax and y = Σ p·v, an error δ in a key's score moves y by p·(v − y)·δ, an error
// in its value by p·δ, and rounding its weight to BF16 by at most 2^−8·p·v.
#include "conformance/oracle/grid.hpp"
#include "conformance/oracle/oracle.hpp"
#include "ref_cpu/base/parallel.hpp"

namespace step5::oracle {
namespace {

constexpr Index task_queries = 32;

struct Query {
  Index row;
  Index head;
};

/// The heads that read one KV group, at a few positions.
class Block {
 public:
  Block(const ops::Attention& op, const Estimates& q, const Estimates* regions, Index group,
        Index first)
      : op_(op), q_(q), regions_(regions), group_(group) {
    const Index end = std::min(first + task_queries, q.size());
    for (Index row = first; row < end; ++row) {
      for (Index head = 0; head < op.heads.count; ++head) {
        if (op.group_of(head) == group) queries.push_back({row, head});
      }
    }
    for (Index key = op.earliest(q.position(first)); key <= op.latest(q.position(end - 1)); ++key) {
      for (Index row = first; row < end; ++row) {
        const Uncertain seen = visibility(row, key);
        if (seen.value == 0 && seen.variance == 0) continue;
        keys.push_back(key);
        break;
      }
    }
  }

  /// 1 or 0. Its variance is the doubt over the choice of the key's region.
  Uncertain visibility(Index row, Index key) const {
    const Index position = q_.position(row);
    if (key > op_.latest(position) || key < op_.earliest(position)) return 0;
    if (regions_ == nullptr) return 1;
    return part((*regions_)[row], group_, regions_->width() / op_.heads.groups)[key / *op_.region];
  }

  std::vector<Query> queries;
  Positions keys;  ///< all that any of the queries may see

 private:
  const ops::Attention& op_;
  const Estimates& q_;
  const Estimates* regions_;
  Index group_;
};

/// Collects rows that go into a product, coded, or with whatever quantising the tolerance admits.
template <class RowOf>
Factor gather(const Arithmetic& a, const Coding& coding, bool stays_rotated, Index count,
              RowOf row_of) {
  std::vector<std::span<const Uncertain>> rows(count);
  std::vector<std::vector<Uncertain>> copies;
  for (Index i = 0; i < count; ++i) {
    rows[i] = row_of(i);
    if (a.tolerance == Tolerance::conformant && coding.is_none()) continue;
    std::vector<Uncertain>& row = copies.emplace_back(rows[i].begin(), rows[i].end());
    if (stays_rotated) rotate_by_hadamard(row, coding.hadamard);
    a.encode(stays_rotated ? coding.rotated(0) : coding, row);
    rows[i] = row;
  }
  return Factor(rows);
}

/// Fills in one query's p, and the variance of the relative error in each p, times p².
void softmax(const ops::Attention& op, const Block& block, Index row,
             std::span<const Uncertain> dots, double scale, double* p, double* unsteadiness) {
  const Index keys = std::ssize(block.keys);
  std::vector<Uncertain> seen(keys);
  double top = -std::numeric_limits<double>::infinity();
  for (Index j = 0; j < keys; ++j) {
    seen[j] = block.visibility(row, block.keys[j]);
    if (seen[j].value != 0) top = std::max(top, dots[j].value * scale);
  }
  double total = 0;
  for (Index j = 0; j < keys; ++j) {
    const bool matters = seen[j].value != 0 || seen[j].variance > 0;
    p[j] = matters ? std::exp(std::min(dots[j].value * scale - top, 50.0)) : 0;
    total += p[j] * seen[j].value;
  }

  for (Index first = 0, end = 0; first < keys; first = end) {
    double region_share = 0;
    const Index region = op.region.value_or(1);
    for (; end < keys && block.keys[end] / region == block.keys[first] / region; ++end) {
      region_share += p[end] /= total;
    }
    for (Index j = first; j < end; ++j) {
      const double score = dots[j].value * scale;
      const double noise =
          dots[j].variance * square(scale) + square(exp_error(std::abs(score) + std::abs(top)));
      // A region that joins or leaves also changes the total that the others are divided by.
      const double others =
          seen[j].value != 0 ? std::max(1 - region_share, 1e-6) : 1 + region_share;
      unsteadiness[j] = square(p[j]) * (seen[j].value * noise + seen[j].variance / square(others));
      p[j] *= seen[j].value;
    }
  }
}

}  // namespace

Estimates attend(const ops::Attention& op, const Arithmetic& a, const Estimates& q,
                 const Estimates& keys, const Estimates& values, const Estimates* regions) {
  const Index dim = op.heads.dim;
  const std::vector<float> scales = op.scales();
  // A port that is only approximate may always have BF16 weights.
  const int weight_digits = a.tolerance == Tolerance::conformant
                                ? op.weights.digits
                                : std::min(op.weights.digits, bf16.digits);
  const double weight_rounding = std::ldexp(1.0, -weight_digits);
  // Rotating both sides leaves a score unchanged. Turning them back would spread a code that may
  // round either way over its block, as if it were many independent errors.
  const bool scores_rotated = op.keys.hadamard > 0 && op.keys.hadamard == op.queries.hadamard;
  Estimates result(q.positions(), q.width());

  parallel_for(ceil_div(q.size(), task_queries) * op.heads.groups, [&](Index task) {
    const Index group = task % op.heads.groups;
    const Block block(op, q, regions, group, task / op.heads.groups * task_queries);
    const Index queries = std::ssize(block.queries);
    const Index count = std::ssize(block.keys);
    const auto history = [&](const Estimates& cache, const Coding& coding, bool stays_rotated) {
      return gather(a, coding, stays_rotated, count,
                    [&](Index j) { return part(cache.at(block.keys[j]), group, dim); });
    };
    std::vector<Uncertain> dots = dot_products(
        gather(a, op.queries, scores_rotated, queries,
               [&](Index i) { return part(q[block.queries[i].row], block.queries[i].head, dim); }),
        history(keys, op.keys, scores_rotated), op.queries.codes == e4m3 ? dim : 0);

    Grid p(queries, count);
    Grid unsteadiness(queries, count);
    for (Index i = 0; i < queries; ++i) {
      const double scale = scales[block.queries[i].head];
      if (op.scores != f32) {
        for (Uncertain& dot : part(std::span(dots), i, count)) {
          dot = a.round(a.round(dot, op.scores) * scale, op.scores) * (1 / scale);
        }
      }
      softmax(op, block, block.queries[i].row, part(std::span(dots), i, count), scale, p[i],
              unsteadiness[i]);
    }

    const Factor v = history(values, op.values, false);
    const Grid v_columns = v.values.transposed();
    const Grid v_squares = v_columns.squared();
    const Grid p_squares = p.squared();
    const Grid y = multiply(p, v_columns);
    const Grid mean_squares = multiply(p, v_squares);
    const Grid term_squares = multiply(p_squares, v_squares);
    const Grid unsteady_v = multiply(unsteadiness, v_columns);
    const Grid unsteady_squares = multiply(unsteadiness, v_squares);
    const Grid from_values =
        v.uncertain ? multiply(p_squares, v.variances.transposed()) : Grid(0, 0);

    for (Index i = 0; i < queries; ++i) {
      const double unsteady = std::accumulate(unsteadiness[i], unsteadiness[i] + count, 0.0);
      const double focus = std::accumulate(p_squares[i], p_squares[i] + count, 0.0);
      // Each key rounds the running sum, and so may each new maximum.
      const AllReduce narrow_sum{op.accumulator,
                                 2 * std::count_if(p[i], p[i] + count, std::identity())};
      const auto head = part(result[block.queries[i].row], block.queries[i].head, dim);
      for (Index d = 0; d < dim; ++d) {
        const double mean = y[i][d];
        const double from_scores = std::abs(unsteady_squares[i][d] - 2 * mean * unsteady_v[i][d] +
                                            square(mean) * unsteady);
        const Uncertain with_rounded_weights(
            mean, square(weight_rounding) / 3 * (term_squares[i][d] + square(mean) * focus),
            weight_rounding * std::sqrt(mean_squares[i][d]));
        head[d] = with_rounded_weights.with_noise(
            from_scores + (v.uncertain ? from_values[i][d] : 0) +
            narrow_sum.variance(mean, term_squares[i][d]) +
            2 * accumulation_variance(count + 8, mean, term_squares[i][d]));
      }
    }
  });
  return result;
}

}  // namespace step5::oracle
