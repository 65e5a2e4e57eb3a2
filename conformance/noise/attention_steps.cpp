// Attention and the indexer's scores, as matrix products over tiles of queries.
#include "conformance/noise/steps.hpp"

namespace step5::noise {
namespace {

/// The queries of one product, over all heads of a group.
constexpr Index tile_queries = 128;

/// Keeps every row of scores aligned for vector loads.
Index pitch_for(Index count) { return ceil_div(count, 8) * 8; }

fp32::Weights as_weights(const float* first, Index output_stride, Index depth_stride) {
  return {reinterpret_cast<const std::byte*>(first), DType::f32, output_stride, depth_stride};
}

class Attender {
 public:
  Attender(Workbench& bench, Step& step, const oracle::ops::Attention& op)
      : bench_(bench),
        step_(step),
        op_(op),
        q_(coded(bench, step, op.queries, step.inputs[0], op.heads.dim)),
        keys_(bench.packed(coded(bench, step, op.keys, step.inputs[1], op.heads.dim))),
        values_(bench.packed(coded(bench, step, op.values, step.inputs[2], op.heads.dim))) {}

  void run() {
    step_.result = bench_.blank(step_.positions, q_.width);
    std::vector<Tile> tiles;
    Index floats = 0;
    for (Index row = 0; row < q_.size(); row = tiles.back().end_row) {
      if (floats * Index{sizeof(float)} > bench_.scratch_budget()) {
        attend_in(std::exchange(tiles, {}), std::exchange(floats, 0));
      }
      const Tile& tile = tiles.emplace_back(tile_from(row, floats));
      floats += (tile.end_row - row) * op_.heads.count * pitch_for(tile.keys);
    }
    attend_in(tiles, floats);
    settle(bench_, step_, step_.summation(tile_queries, {}, {op_.accumulator, most_keys()}),
           op_.heads.dim);
  }

 private:
  struct Tile {
    Index first_row;
    Index end_row;
    Index first_key;  ///< a row of keys_
    Index keys;
    Index offset;  ///< of its scores
  };

  Index most_keys() const {
    return step_.positions.empty()
               ? 0
               : op_.latest(step_.positions.back()) + 1 - op_.earliest(step_.positions.back());
  }

  Index key_row(Index position) const {
    return std::ranges::lower_bound(keys_.positions, position) - keys_.positions.begin();
  }

  Tile tile_from(Index row, Index offset) const {
    const Positions& positions = q_.positions;
    const Index most = ceil_div(tile_queries, op_.heads.per_group());
    Index end = row + 1;
    // Queries that are far apart would each be multiplied by the other's keys.
    while (end < std::min(q_.size(), row + most) &&
           op_.latest(positions[end]) - op_.latest(positions[row]) < 4 * most)
      ++end;
    const Index first_key = key_row(op_.earliest(positions[row]));
    return {row, end, first_key, key_row(op_.latest(positions[end - 1])) + 1 - first_key, offset};
  }

  void attend_in(const std::vector<Tile>& tiles, Index floats) {
    const Index heads = op_.heads.count;
    const Index groups = op_.heads.groups;
    const Index dim = op_.heads.dim;
    const Value scores = bench_.blank({0}, floats);
    std::vector<int> group_of(heads);
    for (Index head = 0; head < heads; ++head)
      group_of[head] = static_cast<int>(op_.group_of(head));

    fp32::Batch matching;
    fp32::Batch mixing;
    std::vector<fp32::Query> queries;
    for (const Tile& tile : tiles) {
      const Index pitch = pitch_for(tile.keys);
      const auto scores_of = [&](Index row, Index head) {
        return scores.data() + tile.offset + ((row - tile.first_row) * heads + head) * pitch;
      };
      for (Index row = tile.first_row; row < tile.end_row; ++row) {
        const Index earliest = op_.earliest(q_.positions[row]);
        const Index first = key_row(earliest) - tile.first_key;
        queries.push_back({scores_of(row, 0), static_cast<int>(pitch), static_cast<int>(first),
                           static_cast<int>(first + op_.latest(q_.positions[row]) + 1 - earliest),
                           static_cast<int>(earliest),
                           op_.region ? step_.inputs[3].rows[row] : nullptr});
      }
      for (Index group = 0; group < groups; ++group) {
        for (Index row = tile.first_row; row < tile.end_row; ++row) {
          for (Index head = 0; head < heads; ++head) {
            if (group_of[head] != group) continue;
            matching.x.push_back(q_.rows[row] + head * dim);
            matching.y.push_back(scores_of(row, head));
            mixing.y.push_back(step_.result.data() + (row * heads + head) * dim);
          }
        }
        matching.close(tile.keys, dim,
                       as_weights(keys_.rows[tile.first_key] + group * dim, keys_.width, 1));
        mixing.products.push_back(
            {matching.products.back().first_row, matching.products.back().rows,
             static_cast<int>(dim), static_cast<int>(tile.keys),
             as_weights(values_.rows[tile.first_key] + group * dim, 1, values_.width)});
      }
    }
    mixing.x.assign(matching.y.begin(), matching.y.end());

    bench_.multiply(matching);
    const fp32::Shake of_scores{step_.key, 2 * step_.summation(dim, op_.queries).relative};
    const std::vector<float> scales = op_.scales();
    bench_.run(fp32::Softmax{bench_.lend(queries), bench_.lend(scales), bench_.lend(group_of),
                             static_cast<int>(heads),
                             op_.region ? static_cast<int>(step_.inputs[3].width / groups) : 0,
                             static_cast<int>(op_.region.value_or(1)), step_.rounding(op_.scores),
                             of_scores, step_.attention_weights(op_.weights)},
               std::ssize(queries) * heads);
    bench_.multiply(mixing);
  }

  Workbench& bench_;
  Step& step_;
  const oracle::ops::Attention& op_;
  Value q_;
  Value keys_;
  Value values_;
};

}  // namespace

void attend(Workbench& bench, Step& step, const oracle::ops::Attention& op) {
  Attender(bench, step, op).run();
}

void score_regions(Workbench& bench, Step& step, const oracle::ops::RegionScores& op) {
  const auto [heads, groups, dim] = op.indexer.heads;
  const Value summaries = bench.packed(step.inputs[2]);
  const Index pitch = std::max<Index>(summaries.size(), 1);
  const bool is_fp8 = step.recipe->actual(op.query) == oracle::e4m3;
  // The noise of a sum is scaled by its neighbours, which must not depend on the other rows.
  fp32::Shake shake = step.summation(dim, is_fp8 ? oracle::Coding{oracle::e4m3} : oracle::Coding{});
  shake.relative += std::exchange(shake.spread, 0.0F);

  step.result = bench.blank(step.positions, groups * op.regions);
  const Index block_rows = ceil_div(bench.scratch_budget(), heads * pitch * Index{sizeof(float)});
  for (const Positions& block : in_blocks(step.positions, block_rows)) {
    const Value q = bench.blank(block, heads * dim);
    const Value matches = bench.blank(block, heads * pitch);
    const Index queries = q.size() * heads;
    bench.run(fp32::Settle{bench.parts(step.inputs[0].select(block), dim), q.data(),
                           step.before_e4m3(), step.rounding(op.query)},
              queries);
    if (summaries.size() > 0) {
      fp32::Batch batch;
      for (Index i = 0; i < queries; ++i) {
        batch.x.push_back(q.data() + i * dim);
        batch.y.push_back(matches.data() + i * pitch);
      }
      batch.close(pitch, dim, as_weights(summaries.data(), dim, 1));
      bench.multiply(batch);
      bench.run(fp32::Settle{bench.parts(matches, pitch), matches.data(), shake}, queries);
    }
    bench.run(fp32::SumMatches{matches.data(), static_cast<int>(pitch),
                               bench.source(step.inputs[1].select(block)), bench.lend(block),
                               step.result.select(block).data(), static_cast<int>(heads),
                               static_cast<int>(groups), static_cast<int>(op.regions),
                               static_cast<int>(op.indexer.region), op.relu, op.sums_all_heads,
                               step.feeds_choice},
              q.size() * groups);
  }
  if (step.result.width > 0) settle(bench, step, step.last_bits(), step.result.width);
}

}  // namespace step5::noise
