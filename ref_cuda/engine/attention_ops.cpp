// Attention, over a window or over the regions that the indexer chose.
#include <bit>

#include "ref_cpu/base/error.hpp"
#include "ref_cuda/engine/device_ops.hpp"
#include "ref_cuda/kernels/attention/attention.hpp"

namespace step5::cuda {
namespace {

/// A window need not start where a segment does.
kernels::Attention window_attention(Heads heads, Index window, const Places& queries) {
  const Index touched = ceil_div(window - 1, segment_slots) + 1;
  return {.heads = heads,
          .window = window,
          .segments = std::min(touched, queries.last() / segment_slots + 1)};
}

kernels::Attention listed_attention(const SparseAttention& op, const Tensor& q,
                                    const Tensor& regions) {
  // Then each key's slot is its position, as in an endless window, and queries can share keys.
  if (regions.lists_every_region) return window_attention(op.heads, q.places.last() + 1, q.places);
  const auto region = static_cast<std::uint64_t>(op.region);
  if (!std::has_single_bit(region)) {
    throw InputError("region_block_size is {}, expected a power of two", op.region);
  }
  const Index listed = regions.width / op.heads.groups;
  require_shape(regions, q.rows(), op.heads.groups * listed);
  return {.heads = op.heads,
          .regions = regions.i32(),
          .listed = listed,
          .region_bits = std::countr_zero(region),
          .segments = ceil_div(listed * op.region, segment_slots)};
}

}  // namespace

Tensor DeviceOps::attend(kernels::Attention attention, const Tensor& q, const Tensor& keys,
                         const Tensor& values, const Tensor* gates) {
  const Heads& heads = attention.heads;
  require_shape(q, q.rows(), heads.count * heads.dim);
  require_shape(keys, keys.rows(), heads.groups * heads.dim);
  require_shape(values, keys.rows(), keys.width);
  const PaddedRows query_rows = operand(q, heads.dim);
  const PaddedRows key_rows = operand(keys, heads.dim);
  const PaddedRows value_rows = operand(values, heads.dim);
  attention.rows = q.places.on_device();
  attention.queries = query_rows;
  attention.keys = key_rows;
  attention.values = value_rows;
  attention.first_key = keys.places.first();
  attention.key_count = keys.rows();
  if (gates != nullptr) {
    require_shape(*gates, q.rows(), heads.count);
    attention.gates = gates->bf16();
  }

  Tensor y = result_for(q, q.width);
  kernels::attend(queue(), attention, y.bf16());
  return y;
}

Tensor DeviceOps::operator()(const SlidingAttention& op, const Tensor& q, const Tensor& keys,
                             const Tensor& values) {
  return attend(window_attention(op.heads, op.window, q.places), q, keys, values, nullptr);
}

Tensor DeviceOps::operator()(const SparseAttention& op, const Tensor& q, const Tensor& keys,
                             const Tensor& values, const Tensor& regions) {
  return attend(listed_attention(op, q, regions), q, keys, values, nullptr);
}

Tensor DeviceOps::gated(const SlidingAttention& op, const Tensor& q, const Tensor& keys,
                        const Tensor& values, const Tensor& gates) {
  return attend(window_attention(op.heads, op.window, q.places), q, keys, values, &gates);
}

Tensor DeviceOps::gated(const SparseAttention& op, const Tensor& q, const Tensor& keys,
                        const Tensor& values, const Tensor& regions, const Tensor& gates) {
  return attend(listed_attention(op, q, regions), q, keys, values, &gates);
}

}  // namespace step5::cuda
