// Attention of any shape. A warp takes 16 heads of one query through its segments in ascending
// order. There are three ways to fill the device, which give the same bits:
//
//   neighbours   a block of consecutive queries shares each tile of keys (windows only)
//   alone        a block is one warp, which gathers its own keys
//   spread       for few queries: a block does one segment, and a second kernel merges them
#include "ref_cuda/kernels/attention/paths.hpp"
#include "ref_cuda/kernels/attention/running.cuh"
#include "ref_cuda/kernels/attention/visible_keys.cuh"

namespace step5::cuda::kernels {
namespace {

constexpr int neighbours = 8;

/// How many blocks there are along each axis, from the one that changes fastest.
struct Split {
  int segments;  ///< 1 unless spread
  int slabs;
  int head_tiles;  ///< of one group
  int groups;
  int row_tiles;

  Index blocks() const { return Index{segments} * slabs * head_tiles * groups * row_tiles; }
};

/// One element of the result, from its head's finished sums.
__device__ float finish(float weighted, float total, const Bf16* gates, Index head) {
  const float value = bf(weighted / total);
  return gates != nullptr ? gate_head(value, gates[head]) : value;
}

/// With `partials`, the block does one segment and leaves its sums there.
template <class Mma, int Queries>
__global__ void __launch_bounds__(Queries* warp_size)
    attention_kernel(const __grid_constant__ Attention a, Split split, float scale, float* partials,
                     Bf16* y) {
  begin_kernel();
  constexpr int threads = Queries * warp_size;
  int rest = blockIdx.x;
  const auto next_axis = [&](int size) {
    const int index = rest % size;
    rest /= size;
    return index;
  };
  const int spread_index = next_axis(split.segments);
  const int first_tile = next_axis(split.slabs) * slab_tiles;
  const int head_in_group = next_axis(split.head_tiles) * a_rows;
  const int group = next_axis(split.groups);
  const Index first_row = Index{split.row_tiles - 1 - rest} * Queries;  // the longest go first
  const int rows = least<int>(Queries, a.rows.count - first_row);
  const int heads = least<int>(a_rows, a.heads.per_group() - head_in_group);
  const Index first_head = first_row * a.heads.count + group * a.heads.per_group() + head_in_group;
  const int dim = static_cast<int>(a.heads.dim);

  const auto slots_of = [&](int row) { return VisibleKeys(a, first_row + row, group).slots(); };
  const SlotRange own = warp_id() < rows ? slots_of(warp_id()) : SlotRange{};
  const SlotRange all = Queries == 1 ? own : SlotRange{slots_of(0).first, slots_of(rows - 1).end};
  const int first_segment = all.first_segment() + spread_index;
  int segments = max(all.end_segment() - first_segment, 0);
  if (partials != nullptr) segments = least(segments, 1);

  const int key_tiles = (dim + tile_dims - 1) / tile_dims;
  const int value_tiles = least(slab_tiles, key_tiles - first_tile);
  const int tiles = key_tiles + value_tiles;
  const auto query_of = [&](int i) {
    const bool present = i / a_rows < rows && i % a_rows < heads;
    return present ? first_head + i / a_rows * a.heads.count + i % a_rows : -1;
  };
  using Layout = Staging<Queries>;
  const auto fill = [&](typename Layout::Stage& stage, int step) {
    if (step >= segments * tiles) return;
    const int tile = step % tiles;
    const bool is_key = tile < key_tiles;
    const int first_slot = (first_segment + step / tiles) * segment_size;
    const auto row_of = [&](int i) {
      return VisibleKeys(a, first_row, group).row_in(first_slot + i, all);
    };
    fill_tile<threads>(stage.slots, is_key ? a.keys : a.values, row_of,
                       is_key ? tile : first_tile + tile - key_tiles);
    if (is_key) fill_tile<threads>(stage.queries, a.queries, query_of, tile);
  };
  Pipeline pipeline(shared_memory<Layout>().stages, fill);

  Running running;
  for (int segment = first_segment; segment < first_segment + segments; ++segment) {
    add_segment<Mma, (Queries > 1)>(running, pipeline, own.within(segment), key_tiles, value_tiles,
                                    scale);
  }

  const int first_dim = first_tile * tile_dims;
  const Index outputs[2] = {query_of(warp_id() * a_rows + Sums::a_row(0)),
                            query_of(warp_id() * a_rows + Sums::a_row(2))};
  running.for_each([&](int head, int d, float sum) {
    if (outputs[head] < 0 || first_dim + d >= dim) return;
    if (Queries > 1 || partials == nullptr) {
      y[outputs[head] * dim + first_dim + d] =
          Bf16(finish(sum, running.total[head], a.gates, outputs[head]));
      return;
    }
    float* partial =
        partials + (outputs[head] * split.segments + spread_index) * (partial_header + dim);
    partial[partial_header + first_dim + d] = sum;
    if (first_dim + d > 0) return;
    partial[0] = running.top[head];
    partial[1] = running.total[head];
  });
}

template <int Queries>
void attend_as(const Queue& queue, const Attention& a, float* partials, Bf16* y) {
  const Split split{static_cast<int>(partials != nullptr ? a.segments : 1),
                    static_cast<int>(ceil_div(a.heads.dim, slab_tiles * tile_dims)),
                    static_cast<int>(ceil_div(a.heads.per_group(), a_rows)),
                    static_cast<int>(a.heads.groups),
                    static_cast<int>(ceil_div(a.rows.count, Queries))};
  with_mma(queue, [&](auto mma) {
    launch(queue, {split.blocks(), Queries * warp_size, sizeof(Staging<Queries>)},
           attention_kernel<decltype(mma), Queries>, a, split, attention_scale(a.heads.dim),
           partials, y);
  });
}

/// Merging a first segment into nothing leaves its sums as they are, so these are the segments'.
void merge_partials(const Queue& queue, const Attention& a, const float* partials, Bf16* y) {
  const int segments = static_cast<int>(a.segments);
  const Index dim = a.heads.dim;
  const Bf16* gates = a.gates;
  tabulate<1>(queue, y, a.rows.count * a.heads.count * dim, [=] __device__(Index i) {
    const float* partial = partials + i / dim * segments * (partial_header + dim);
    const Index place = partial_header + i % dim;
    float top = -infinity();
    float total = 0.0F;
    float weighted = 0.0F;
#pragma unroll 8
    for (int segment = 0; segment < segments; ++segment, partial += partial_header + dim) {
      const Merge merge(top, partial[0]);
      const float merged = merge(weighted, partial[place]);
      const bool empty = partial[1] == 0.0F;  // any other has an e of 1, or is NaN
      top = empty ? top : merge.top;
      total = empty ? total : merge(total, partial[1]);
      weighted = empty ? weighted : merged;
    }
    return finish(weighted, total, gates, i / dim);
  });
}

}  // namespace

void attend_generally(const Queue& queue, const Attention& a, Bf16* y) {
  const Index warps = a.rows.count * a.heads.groups * ceil_div(a.heads.per_group(), a_rows);
  if (warps < queue.multiprocessors && a.segments > 1) {
    const auto partials = queue.scratch<float>(a.rows.count * a.heads.count * a.segments *
                                               (partial_header + a.heads.dim));
    attend_as<1>(queue, a, partials.get(), y);
    merge_partials(queue, a, partials.get(), y);
  } else if (a.regions == nullptr && a.rows.scattered == nullptr && a.rows.count > 1) {
    attend_as<neighbours>(queue, a, nullptr, y);
  } else {
    attend_as<1>(queue, a, nullptr, y);
  }
}

}  // namespace step5::cuda::kernels
