// Attention. A warp takes 16 heads of one query through its segments in ascending order. There
// are three ways to fill the device, which give the same bits:
//
//   neighbours   a block of consecutive queries shares each tile of keys (windows only)
//   alone        a block is one warp, which gathers its own keys
//   spread       for few queries: a block does one segment, and a second kernel merges them
#include "ref_cuda/kernels/attention/attention.hpp"
#include "ref_cuda/kernels/attention/segment.cuh"

namespace step5::cuda::kernels {
namespace {

constexpr int neighbours = 8;
/// The tiles of output that fit in registers. A wider head is cut into slabs, a block for each.
constexpr int slab_tiles = 3;

template <int Queries>
struct Staging {
  using QueryTile = Tile<Queries * a_rows, tile_dims * sizeof(Bf16)>;
  struct Stage {
    SlotTile slots;     // keys or values
    QueryTile queries;  // comes with keys
  };
  Stage stages[Queries == 1 ? 2 : 3];
};

/// How many blocks there are along each axis, from the one that changes fastest.
struct Split {
  int segments;  ///< 1 unless spread
  int slabs;
  int head_tiles;  ///< of one group
  int groups;
  int row_tiles;

  Index blocks() const { return Index{segments} * slabs * head_tiles * groups * row_tiles; }
};

/// One segment's sums in scratch space: the maximum, Σe, and then Σ bf(e)·v.
constexpr int partial_header = 2;

/// One element of the result, from its head's finished sums.
__device__ float finish(float weighted, float total, const Bf16* gates, Index head) {
  const float value = bf(weighted / total);
  return gates != nullptr ? gate_head(value, gates[head]) : value;
}

/// Which keys the queries of one group see. The whole warp must make each call.
class Sight {
 public:
  __device__ Sight(const Attention& attention, int group) : a_(attention), group_(group) {}

  __device__ SlotRange slots(Index row) const {
    const int position = static_cast<int>(a_.rows[row]);
    if (a_.regions == nullptr) {
      return {position < a_.window ? 0 : static_cast<int>(position - a_.window + 1), position + 1};
    }
    // The slots end at the first −1, or at the first token after the query.
    const int size = 1 << a_.region_bits;
    const int* listed = list(row);
    int end = static_cast<int>(a_.listed) * size;
#pragma unroll 4
    for (int i = lane_id(); i < a_.listed; i += warp_size) {
      const int seen = listed[i] < 0 ? 0 : max(position + 1 - listed[i] * size, 0);
      if (seen < size) end = min(end, i * size + seen);
    }
    return {0, __reduce_min_sync(all_lanes, end)};
  }

  /// Starts to copy one tile of dimensions of a segment's keys or values.
  template <int Threads>
  __device__ void fill(SlotTile& tile, Operand source, Index row, SlotRange wanted, int segment,
                       int dim_tile) const {
    const int* listed = Threads == warp_size && a_.regions != nullptr ? list(row) : nullptr;
    const int first_key = static_cast<int>(a_.first_key);
    const int bits = a_.region_bits;
    const auto row_of = [&](int i) {
      const int slot = segment * segment_size + i;
      const int safe = least(slot, wanted.end - 1);  // so that the look-up needs no branch
      const int key = listed == nullptr
                          ? slot
                          : __ldg(listed + (safe >> bits)) << bits | (slot & ~(~0U << bits));
      return wanted.contains(slot) ? (key - first_key) * a_.heads.groups + group_ : -1;
    };
    fill_tile<Threads>(tile, source, row_of, dim_tile);
  }

 private:
  __device__ const int* list(Index row) const {
    return a_.regions + (row * a_.heads.groups + group_) * a_.listed;
  }

  const Attention& a_;
  int group_;
};

/// A lane's share of the running softmax of 16 heads, for one slab of dimensions.
struct Running {
  float top[2] = {-infinity(), -infinity()};
  float total[2] = {};
  DimSums weighted[slab_tiles] = {};

  /// Calls write(0 or 1 for the lane's head, dimension within the slab, sum).
  template <class Write>
  __device__ void for_each(Write write) const {
#pragma unroll
    for (int n = 0; n < slab_tiles * tile_dims / b_rows; ++n) {
      const Sums& sums = weighted[n * b_rows / tile_dims][n % (tile_dims / b_rows)];
#pragma unroll
      for (int i = 0; i < 4; ++i) write(i / 2, n * b_rows + Sums::b_row(i), sums.values[i]);
    }
  }
};

/// Takes one segment's tiles from the pipeline: all of the keys', then the slab's of the values.
template <class Mma, class AnyPipeline>
__device__ void add_segment(Running& running, AnyPipeline& pipeline, SlotRange visible,
                            int key_tiles, int value_tiles, float scale) {
  SegmentSoftmax<Mma> segment(visible);
  const bool skipped = segment.empty();  // the warp still copies for its neighbours
  for (int tile = 0; tile < key_tiles; ++tile) {
    const auto& stage = pipeline.take();
    if (!skipped) segment.add_keys(stage.queries, warp_id() * a_rows, stage.slots);
  }
  segment.exponentiate(scale);

  const Merge merges[2] = {{running.top[0], segment.top(0)}, {running.top[1], segment.top(1)}};
#pragma unroll
  for (int head = 0; head < 2; ++head) {
    if (skipped) break;
    running.top[head] = merges[head].top;
    running.total[head] = merges[head](running.total[head], segment.total(head));
  }
#pragma unroll
  for (int tile = 0; tile < slab_tiles; ++tile) {
    if (tile >= value_tiles) break;
    const auto& stage = pipeline.take();
    if (skipped) continue;
    DimSums weighted = {};
    segment.weigh(stage.slots, weighted);
#pragma unroll
    for (int n = 0; n < tile_dims / b_rows * 4; ++n) {
      float& sum = running.weighted[tile][n / 4].values[n % 4];
      sum = merges[n % 4 / 2](sum, weighted[n / 4].values[n % 4]);
    }
  }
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

  const Sight sight(a, group);
  const SlotRange own = warp_id() < rows ? sight.slots(first_row + warp_id()) : SlotRange{};
  const SlotRange all =
      Queries == 1 ? own
                   : SlotRange{sight.slots(first_row).first, sight.slots(first_row + rows - 1).end};
  const int first_segment = all.first / segment_size + spread_index;
  int segments = max((all.end + segment_size - 1) / segment_size - first_segment, 0);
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
    sight.fill<threads>(stage.slots, is_key ? a.keys : a.values, first_row, all,
                        first_segment + step / tiles,
                        is_key ? tile : first_tile + tile - key_tiles);
    if (is_key) fill_tile<threads>(stage.queries, a.queries, query_of, tile);
  };
  Pipeline pipeline(shared_memory<Layout>().stages, fill);

  Running running;
  for (int segment = first_segment; segment < first_segment + segments; ++segment) {
    const int start = segment * segment_size;
    add_segment<Mma>(running, pipeline, {own.first - start, own.end - start}, key_tiles,
                     value_tiles, scale);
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

void attend(const Queue& queue, const Attention& a, Bf16* y) {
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
