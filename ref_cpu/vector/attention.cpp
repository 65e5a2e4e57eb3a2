#include "ref_cpu/scalar/attention.hpp"

#include "ref_cpu/base/parallel.hpp"
#include "ref_cpu/scalar/indexer.hpp"
#include "ref_cpu/vector/cpu.hpp"

namespace step5::cpu {
namespace {

using scalar::masked;
using scalar::Segment;

constexpr Index task_queries = 32;

/// One segment of one group's caches as BF16 matrices. Neighbouring queries mostly see the same
/// keys in the same slots, so only the slots that change are copied.
class SegmentCache {
 public:
  SegmentCache(const Rows& keys, const Rows& values, Index group, Index dim)
      : keys_(keys), values_(values), group_(group), dim_(dim), codes_(2 * segment_slots * dim) {
    held_.fill(masked);
  }

  void load(const Segment& segment) {
    const std::vector<float> zeros(dim_);
    std::uint16_t* value_columns = &codes_[segment_slots * dim_];
    for (Index slot = 0; slot < segment_slots; ++slot) {
      if (held_[slot] == segment[slot]) continue;
      const auto row_of = [&](const Rows& cache) {
        return segment[slot] == masked ? zeros : part(cache.at(segment[slot]), group_, dim_);
      };
      const std::span<const float> key = row_of(keys_);
      const std::span<const float> value = row_of(values_);
      for (Index d = 0; d < dim_; ++d) codes_[slot * dim_ + d] = bits_of(key[d]) >> 16;
      for (Index d = 0; d < dim_; ++d) {
        value_columns[d * segment_slots + slot] = bits_of(value[d]) >> 16;
      }
    }
    held_ = segment;
  }

  Matrix keys() const { return view(0, segment_slots, dim_); }
  Matrix value_columns() const { return view(segment_slots * dim_, dim_, segment_slots); }

 private:
  Matrix view(Index offset, Index rows, Index columns) const {
    return {DType::bf16, rows, columns, reinterpret_cast<const std::byte*>(&codes_[offset]), {}};
  }

  const Rows& keys_;
  const Rows& values_;
  Index group_;
  Index dim_;
  Segment held_{};
  std::vector<std::uint16_t> codes_;
};

/// The heads of one group at one position.
struct Query {
  PackedRows heads;
  std::vector<Segment> segments;
  std::vector<scalar::RunningSoftmax> softmax;
};

void attend(const PanelKernel& kernel, Query& query, const Segment& segment, SegmentCache& cache) {
  cache.load(segment);
  const Index dim = cache.keys().columns;
  const std::vector<float> dots = multiply(kernel, query.heads, cache.keys());

  std::vector<scalar::SegmentWeights> e;
  std::vector<float> weights;
  for (Index head = 0; head < query.heads.rows(); ++head) {
    e.emplace_back(segment, part(std::span(dots), head, segment_slots), attention_scale(dim));
    weights.insert(weights.end(), e.back().weights.begin(), e.back().weights.end());
  }

  const std::vector<float> weighted =
      multiply(kernel, PackedRows(weights, segment_slots), cache.value_columns());
  for (Index head = 0; head < query.heads.rows(); ++head) {
    query.softmax[head].add(e[head], part(std::span(weighted), head, dim));
  }
}

template <class SegmentsOf>
Rows attention(const PanelKernel& kernel, const Heads& heads, const Rows& q, const Rows& keys,
               const Rows& values, SegmentsOf segments_of) {
  const Index group_width = heads.per_group() * heads.dim;
  Rows y(q.positions(), q.width());
  parallel_for(ceil_div(q.size(), task_queries) * heads.groups, [&](Index task) {
    const Index group = task % heads.groups;
    const Index first = task / heads.groups * task_queries;
    std::vector<Query> queries;
    std::size_t longest = 0;
    for (Index row = first; row < std::min(first + task_queries, q.size()); ++row) {
      queries.push_back({PackedRows(part(q[row], group, group_width), heads.dim),
                         segments_of(row, group),
                         std::vector(heads.per_group(), scalar::RunningSoftmax(heads.dim))});
      longest = std::max(longest, queries.back().segments.size());
    }

    SegmentCache cache(keys, values, group, heads.dim);
    for (std::size_t i = 0; i < longest; ++i) {
      for (Query& query : queries) {
        if (i < query.segments.size()) attend(kernel, query, query.segments[i], cache);
      }
    }

    for (Index i = 0; i < std::ssize(queries); ++i) {
      for (Index head = 0; head < heads.per_group(); ++head) {
        queries[i].softmax[head].finish(
            part(part(y[first + i], group, group_width), head, heads.dim));
      }
    }
  });
  return y;
}

}  // namespace

Rows VectorOps::operator()(const SlidingAttention& op, const Rows& q, const Rows& keys,
                           const Rows& values) const {
  return attention(kernel, op.heads, q, keys, values, [&](Index row, Index /*group*/) {
    return scalar::window_segments(q.position(row), op.window);
  });
}

Rows VectorOps::operator()(const SparseAttention& op, const Rows& q, const Rows& keys,
                           const Rows& values, const Rows& regions) const {
  return attention(kernel, op.heads, q, keys, values, [&](Index row, Index group) {
    const auto chosen = part(regions[row], group, regions.width() / op.heads.groups);
    return scalar::region_segments(q.position(row), chosen, op.region);
  });
}

// Every query sees the same keys, so many queries of one head stand in for the heads of a group.
Rows VectorOps::operator()(const TileAttention& op, const Rows& q, const Rows& keys,
                           const Rows& values) const {
  constexpr Index tile_queries = 4 * task_queries;
  const Index dim = op.heads.dim;
  const std::vector<Segment> segments = scalar::window_segments(op.patches - 1, op.patches);
  Rows y(q.positions(), q.width());
  parallel_for(ceil_div(q.size(), tile_queries) * op.heads.count, [&](Index task) {
    const Index head = task % op.heads.count;
    const Index first = task / op.heads.count * tile_queries;
    const Index count = std::min(tile_queries, q.size() - first);
    std::vector<float> rows;
    for (Index i = 0; i < count; ++i)
      std::ranges::copy(part(q[first + i], head, dim), std::back_inserter(rows));

    Query query{PackedRows(rows, dim), {}, std::vector(count, scalar::RunningSoftmax(dim))};
    SegmentCache cache(keys, values, head, dim);
    for (const Segment& segment : segments) attend(kernel, query, segment, cache);
    for (Index i = 0; i < count; ++i) query.softmax[i].finish(part(y[first + i], head, dim));
  });
  return y;
}

Rows VectorOps::operator()(const RegionScores& op, const Rows& q, const Rows& weights,
                           const Rows& summaries) const {
  const Heads& heads = op.indexer.heads;
  const Matrix all_summaries = make_matrix(DType::bf16, summaries.values(), heads.dim);
  Rows y(q.positions(), heads.groups * summaries.size());
  parallel_for(q.size(), [&](Index row) {
    Matrix candidates = all_summaries;
    candidates.rows = q.position(row) / op.indexer.region;
    std::vector<float> query(q.width());
    std::ranges::transform(q[row], query.begin(), [](float value) { return fp8(value); });
    const std::vector<float> matches = multiply(kernel, PackedRows(query, heads.dim), candidates);

    for (Index head = 0; head < heads.count; ++head) {
      const auto scores = part(y[row], head / heads.per_group(), summaries.size());
      for (Index region = 0; region < candidates.rows; ++region) {
        scores[region] = add_head_score(scores[region], matches[head * candidates.rows + region],
                                        weights[row][head]);
      }
    }
    for (const float score : y[row]) scalar::require_finite_score(score, q.position(row));
  });
  return y;
}

}  // namespace step5::cpu
