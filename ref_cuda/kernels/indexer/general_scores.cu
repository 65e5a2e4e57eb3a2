// Region scores for any shape and any card.
#include "ref_cuda/kernels/indexer/paths.hpp"
#include "ref_cuda/kernels/products/tile_product.cuh"

namespace step5::cuda::kernels {
namespace {

// Scoring is a product whose weights are the summaries and whose tokens are query heads.
using ManyHeads = TileShape<128, most_indexer_heads_per_group, 64, 4, 1, 3>;
using FewHeads = TileShape<128, 16, 64, 4, 1, 3>;

/// A tile takes whole lists.
template <class Shape>
__host__ __device__ Index lists_per_tile(const Heads& heads) {
  return Shape::tokens / heads.per_group();
}

/// After the product, each thread folds the heads of one region.
template <class Mma, class Shape>
__global__ void __launch_bounds__(Shape::threads)
    scores_kernel(Scoring scoring, Alarm alarm, Lists<float> y) {
  begin_kernel();
  static_assert(Shape::threads == Shape::outputs);
  using Multiplier = TileProduct<Mma, Shape, Chain::whole>;
  const Heads& heads = scoring.indexer.heads;
  const int per_group = static_cast<int>(heads.per_group());
  const int all_lists = static_cast<int>(scoring.lists());
  const int tile_lists = lists_per_tile<Shape>(heads);
  const int list_tiles = (all_lists + tile_lists - 1) / tile_lists;
  const int first_list = blockIdx.x % list_tiles * tile_lists;
  const int lists = least(tile_lists, all_lists - first_list);
  const Index first_region = Index{blockIdx.x / list_tiles} * Shape::outputs;
  const auto position_of = [&](int list) { return scoring.position(first_list + list); };
  const auto is_candidate = [&](Index region, int list) {
    return (region + 1) * scoring.indexer.region <= position_of(list);
  };

  auto& shared = shared_memory<typename Multiplier::Shared>();
  const Index first_head = Index{first_list} * per_group;
  if (is_candidate(first_region, lists - 1)) {
    const TileWork work{.weights = {scoring.summaries.row(first_region), scoring.summaries.pitch},
                        .x = scoring.queries,
                        .outputs = least<int>(Shape::outputs, scoring.regions - first_region),
                        .tokens = lists * per_group,
                        .inputs = static_cast<int>(heads.dim)};
    Multiplier::run(shared, work, [&](int head) { return first_head + head; });
  }

  const Index region = first_region + threadIdx.x;
  if (region >= scoring.regions) return;
  for (int list = 0; list < lists; ++list) {
    float score = 0.0F;
    if (is_candidate(region, list)) {
      for (int head = list * per_group; head < (list + 1) * per_group; ++head) {
        score = add_head_score(score, shared.sums[head][threadIdx.x],
                               __ldg(scoring.head_weights + first_head + head));
      }
      require_finite(score, position_of(list), alarm);
    }
    y[first_list + list][region] = score;
  }
}

template <class Shape>
void score_as(const Queue& queue, const Scoring& scoring, Alarm alarm, Lists<float> y) {
  const Heads& heads = scoring.indexer.heads;
  const Grid grid{ceil_div(scoring.lists(), lists_per_tile<Shape>(heads)) *
                      ceil_div(scoring.regions, Shape::outputs),
                  Shape::threads,
                  sizeof(typename TileProduct<TensorCores, Shape, Chain::whole>::Shared)};
  with_mma(queue, [&](auto mma) {
    launch(queue, grid, scores_kernel<decltype(mma), Shape>, scoring, alarm, y);
  });
}

}  // namespace

void general_scores(const Queue& queue, const Scoring& scoring, Alarm alarm, Lists<float> y) {
  const bool few = scoring.rows.count * scoring.indexer.heads.count <= FewHeads::tokens;
  const Index count = scoring.rows.count * scoring.indexer.heads.count * scoring.queries.pitch / 2;
  const Scratch<Bf16> queries = queue.scratch<Bf16>(count);
  round_to_fp8(queue, reinterpret_cast<const Bf16*>(scoring.queries.data), count, queries.get());
  Scoring rounded = scoring;
  rounded.queries.data = reinterpret_cast<const std::byte*>(queries.get());
  (few ? score_as<FewHeads> : score_as<ManyHeads>)(queue, rounded, alarm, y);
}

}  // namespace step5::cuda::kernels
