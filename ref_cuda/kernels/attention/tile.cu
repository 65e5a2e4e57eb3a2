// The vision tower's attention, which has no mask. A warp's 16 rows are 16 queries of one head, and
// a block's warps share each tile of keys.
#include "ref_cuda/kernels/attention/attention.hpp"
#include "ref_cuda/kernels/attention/running.cuh"

namespace step5::cuda::kernels {
namespace {

constexpr int warps = 8;
constexpr int threads = warps * warp_size;
constexpr int block_queries = warps * a_rows;

/// The grid is [tiles of queries, heads, slabs of dimensions].
template <class Mma>
__global__ void __launch_bounds__(threads)
    tile_kernel(const __grid_constant__ Attention a, float scale, Bf16* y) {
  begin_kernel();
  const int heads = static_cast<int>(a.heads.count);
  const int dim = static_cast<int>(a.heads.dim);
  const int first_query = blockIdx.x * block_queries;
  const int first_tile = blockIdx.z * slab_tiles;
  const int key_tiles = (dim + tile_dims - 1) / tile_dims;
  const int value_tiles = least(slab_tiles, key_tiles - first_tile);
  const int tiles = key_tiles + value_tiles;
  const SlotRange keys{0, static_cast<int>(a.key_count)};

  const auto head_in = [&](int row, int end) {
    return row < end ? row * heads + int(blockIdx.y) : -1;
  };
  const auto query_of = [&](int i) { return head_in(first_query + i, a.rows.count); };
  const auto fill = [&](Staging<warps>::Stage& stage, int step) {
    if (step >= keys.end_segment() * tiles) return;
    const int tile = step % tiles;
    const bool is_key = tile < key_tiles;
    const auto key_of = [&](int i) { return head_in(step / tiles * segment_size + i, keys.end); };
    fill_tile<threads>(stage.slots, is_key ? a.keys : a.values, key_of,
                       is_key ? tile : first_tile + tile - key_tiles);
    if (is_key) fill_tile<threads>(stage.queries, a.queries, query_of, tile);
  };
  Pipeline pipeline(shared_memory<Staging<warps>>().stages, fill);

  Running running;
  for (int segment = 0; segment < keys.end_segment(); ++segment)
    add_segment<Mma, false>(running, pipeline, keys.within(segment), key_tiles, value_tiles, scale);

  const int first_dim = first_tile * tile_dims;
  const Index outputs[2] = {query_of(warp_id() * a_rows + Sums::a_row(0)),
                            query_of(warp_id() * a_rows + Sums::a_row(2))};
  running.for_each([&](int row, int d, float sum) {
    if (outputs[row] < 0 || first_dim + d >= dim) return;
    y[outputs[row] * dim + first_dim + d] = Bf16(sum / running.total[row]);
  });
}

}  // namespace

void attend_to_tile(const Queue& queue, const Attention& a, Bf16* y) {
  const Grid grid{.blocks = ceil_div(a.rows.count, block_queries),
                  .threads = threads,
                  .shared_bytes = sizeof(Staging<warps>),
                  .copies_y = static_cast<int>(a.heads.count),
                  .copies_z = static_cast<int>(ceil_div(a.heads.dim, slab_tiles * tile_dims))};
  with_mma(queue, [&](auto mma) {
    launch(queue, grid, tile_kernel<decltype(mma)>, a, attention_scale(a.heads.dim), y);
  });
}

}  // namespace step5::cuda::kernels
