#include "tools/bench/pass_floor.hpp"

#include <algorithm>

#include "tools/bench/gpu.hpp"

namespace step5::bench {
namespace {

class PassFloor {
 public:
  PassFloor(const Config& config, const cuda::Ceilings& ceilings, Index first, Index rows)
      : config_(config), ceilings_(ceilings), first_(first), rows_(rows) {}

  double product(const Weight& w, Index rows) const {
    return w ? seconds(w.spec.bytes(), rows * w.spec.elements()) : 0;
  }

  double layer(const LayerConfig& layer, const LayerWeights& w) const {
    double total = config_.is_sparse(layer) ? sparse_attention() + indexer() : sliding_attention();
    for (const Weight& weight :
         {w.q, w.k, w.v, w.g, w.o, w.indexer.q, w.indexer.k, w.indexer.z, w.indexer.w, w.mlp.gate,
          w.mlp.up, w.mlp.down, w.router, w.shared.gate, w.shared.up, w.shared.down}) {
      total += product(weight, rows_);
    }
    if (!layer.moe) return total;
    return total + experts(w.experts.gate) + experts(w.experts.up) + experts(w.experts.down);
  }

 private:
  using Count = std::function<Index(Index position)>;

  double seconds(Index bytes, Index multiply_adds) const {
    return floor_seconds(ceilings_, static_cast<double>(bytes),
                         2 * static_cast<double>(multiply_adds));
  }

  double experts(const ExpertStack& stack) const {
    const Index visits = rows_ * config_.slots;
    return seconds(stack.values.spec.bytes() / config_.experts * std::min(visits, config_.experts),
                   visits * stack.outputs() * stack.inputs());
  }

  /// Queries of `query_width` meet cached rows of `cached_width`, which are read at least once.
  double looking_back(Index query_width, Index cached_width, const Count& rows_seen) const {
    Index pairs = 0;
    for (Index row = 0; row < rows_; ++row) pairs += rows_seen(first_ + row);
    return seconds(rows_seen(first_ + rows_ - 1) * cached_width * size_of(DType::bf16),
                   pairs * query_width);
  }

  double attention(const Count& keys_seen) const {
    const Heads& heads = config_.heads;
    return 2 * looking_back(heads.count * heads.dim, heads.groups * heads.dim, keys_seen);
  }

  double sliding_attention() const {
    return attention([&](Index position) { return std::min(position + 1, config_.window); });
  }

  double sparse_attention() const {
    const Index region = config_.indexer.region;
    return attention([&](Index position) {
      return std::min(position / region, config_.indexer.topk) * region + position % region + 1;
    });
  }

  double indexer() const {
    const Heads& heads = config_.indexer.heads;
    return looking_back(heads.count * heads.dim, heads.dim,
                        [&](Index position) { return position / config_.indexer.region; });
  }

  const Config& config_;
  cuda::Ceilings ceilings_;
  Index first_;
  Index rows_;
};

}  // namespace

double pass_floor(const Model& model, const cuda::Ceilings& ceilings, Index first, Index rows) {
  const PassFloor floor(model.config, ceilings, first, rows);
  double total = floor.product(model.lm_head, 1);
  for (Index i = 0; i < std::ssize(model.layers); ++i) {
    total += floor.layer(model.config.layers[i], model.layers[i]);
  }
  return total;
}

}  // namespace step5::bench
