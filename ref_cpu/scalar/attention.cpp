#include "ref_cpu/scalar/attention.hpp"

#include "ref_cpu/formats/dot16.hpp"
#include "ref_cpu/scalar/scalar.hpp"

namespace step5::scalar {
namespace {

/// One KV group's view of the caches.
struct GroupCache {
  const Rows& keys;
  const Rows& values;
  Index group;
};

void attend(std::span<const float> query, const GroupCache& cache,
            const std::vector<Segment>& segments, std::span<float> head) {
  const Index dim = std::ssize(query);
  RunningSoftmax softmax(dim);
  for (const Segment& segment : segments) {
    std::array<float, segment_slots> dots{};
    std::vector<std::array<float, segment_slots>> value_columns(dim);
    for (Index slot = 0; slot < segment_slots; ++slot) {
      if (segment[slot] == masked) continue;
      const auto key = part(cache.keys.at(segment[slot]), cache.group, dim);
      const auto value = part(cache.values.at(segment[slot]), cache.group, dim);
      dots[slot] = chain(query.data(), key.data(), dim);
      for (Index d = 0; d < dim; ++d) value_columns[d][slot] = value[d];
    }

    const SegmentWeights e(segment, dots, attention_scale(dim));
    std::vector<float> weighted(dim);
    for (Index d = 0; d < dim; ++d) {
      weighted[d] = chain(e.weights.data(), value_columns[d].data(), segment_slots);
    }
    softmax.add(e, weighted);
  }
  softmax.finish(head);
}

Segment& add_empty(std::vector<Segment>& segments) {
  segments.emplace_back().fill(masked);
  return segments.back();
}

}  // namespace

std::vector<Segment> window_segments(Index position, Index window) {
  std::vector<Segment> segments;
  for (Index key = std::max<Index>(position - window + 1, 0); key <= position; ++key) {
    if (segments.empty() || key % segment_slots == 0) add_empty(segments);
    segments.back()[key % segment_slots] = key;
  }
  return segments;
}

std::vector<Segment> region_segments(Index position, std::span<const float> regions, Index region) {
  std::vector<Segment> segments;
  for (Index slot = 0; slot < std::ssize(regions) * region; ++slot) {
    const Index key = static_cast<Index>(regions[slot / region]) * region + slot % region;
    if (key < 0 || key > position) break;
    if (slot % segment_slots == 0) add_empty(segments);
    segments.back()[slot % segment_slots] = key;
  }
  return segments;
}

SegmentWeights::SegmentWeights(const Segment& segment, std::span<const float> dots, float scale) {
  for (Index slot = 0; slot < segment_slots; ++slot) {
    if (segment[slot] != masked) top = maximum(top, dots[slot] * scale);
  }
  std::array<float, softmax_lanes> lanes{};
  for (Index slot = 0; slot < segment_slots; ++slot) {
    if (segment[slot] == masked) continue;
    const float e = exponential(dots[slot] * scale - top);
    lanes[softmax_lane(slot)] += e;
    weights[slot] = bf(e);
  }
  total = (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]);
}

void RunningSoftmax::add(const SegmentWeights& segment, std::span<const float> weighted) {
  const Merge merge(top_, segment.top);
  top_ = merge.top;
  total_ = merge(total_, segment.total);
  for (std::size_t d = 0; d < weighted.size(); ++d) weighted_[d] = merge(weighted_[d], weighted[d]);
}

void RunningSoftmax::finish(std::span<float> head) const {
  for (std::size_t d = 0; d < head.size(); ++d) head[d] = bf(weighted_[d] / total_);
}

// [heads, dim], [positions, groups, dim] twice → [heads, dim]
Rows apply(const SlidingAttention& op, const Rows& q, const Rows& keys, const Rows& values) {
  Rows y(q.positions(), q.width());
  for (Index row = 0; row < q.size(); ++row) {
    const std::vector<Segment> segments = window_segments(q.position(row), op.window);
    for (Index head = 0; head < op.heads.count; ++head) {
      attend(part(q[row], head, op.heads.dim), {keys, values, head / op.heads.per_group()},
             segments, part(y[row], head, op.heads.dim));
    }
  }
  return y;
}

// [heads, dim], [positions, groups, dim] twice, [groups, topk + 1] → [heads, dim]
Rows apply(const SparseAttention& op, const Rows& q, const Rows& keys, const Rows& values,
           const Rows& regions) {
  Rows y(q.positions(), q.width());
  for (Index row = 0; row < q.size(); ++row) {
    for (Index head = 0; head < op.heads.count; ++head) {
      const Index group = head / op.heads.per_group();
      const auto chosen = part(regions[row], group, regions.width() / op.heads.groups);
      attend(part(q[row], head, op.heads.dim), {keys, values, group},
             region_segments(q.position(row), chosen, op.region), part(y[row], head, op.heads.dim));
    }
  }
  return y;
}

// [heads, dim], [patches, heads, dim] twice → [heads, dim]. A key's slot is its patch.
Rows apply(const TileAttention& op, const Rows& q, const Rows& keys, const Rows& values) {
  const std::vector<Segment> segments = window_segments(op.patches - 1, op.patches);
  Rows y(q.positions(), q.width());
  for (Index row = 0; row < q.size(); ++row) {
    for (Index head = 0; head < op.heads.count; ++head) {
      attend(part(q[row], head, op.heads.dim), {keys, values, head}, segments,
             part(y[row], head, op.heads.dim));
    }
  }
  return y;
}

}  // namespace step5::scalar
