// The ops in which each element is a formula of its own.
#include "ref_cuda/kernels/launch.cuh"

namespace step5::cuda::kernels {

void draw(const Queue& queue, Distribution values, DType rounded_to, DType stored_as, Index count,
          void* y) {
  const auto value = [=] __device__(Index i) -> float {
    if (rounded_to == DType::e4m3) return fp8(values(i));
    return rounded_to == DType::bf16 ? bf(values(i)) : values(i);
  };
  if (stored_as == DType::e4m3) {
    tabulate(queue, static_cast<std::uint8_t*>(y), count,
             [=] __device__(Index i) { return encode_e4m3(values(i)); });
  } else if (stored_as == DType::bf16) {
    tabulate(queue, static_cast<Bf16*>(y), count, value);
  } else {
    tabulate(queue, static_cast<float*>(y), count, value);
  }
}

void embed(const Queue& queue, Operand table, const int* tokens, Index rows, Index width, Bf16* y) {
  tabulate(queue, y, rows * width, [=] __device__(Index i) {
    return reinterpret_cast<const Bf16*>(table.row(tokens[i / width]))[i % width];
  });
}

void add(const Queue& queue, Floats a, Floats b, Index count, float* y) {
  tabulate(queue, y, count, [=] __device__(Index i) { return a[i] + b[i]; });
}

void scale(const Queue& queue, const Bf16* x, float factor, Index count, float* y) {
  tabulate(queue, y, count, [=] __device__(Index i) { return x[i] * factor; });
}

void round_to_fp8(const Queue& queue, const Bf16* x, Index count, Bf16* y) {
  tabulate(queue, y, count, [=] __device__(Index i) { return fp8(x[i]); });
}

void swiglu(const Queue& queue, const Bf16* gate, const Bf16* up, float limit, Index count,
            Bf16* y) {
  tabulate(queue, y, count,
           [=] __device__(Index i) { return step5::swiglu(gate[i], up[i], limit); });
}

namespace {

/// A warp for each head, so that the sigmoid is not redone for every element.
__global__ void gate_kernel(const Bf16* __restrict__ x, const Bf16* gates, Index heads, int dim,
                            Bf16* __restrict__ y) {
  begin_kernel();
  const Index head = warp_item();
  if (head >= heads) return;
  const float gate = gates[head];
#pragma unroll 2
  for (int d = lane_id(); d < dim; d += warp_size) {
    y[head * dim + d] = Bf16(gate_head(x[head * dim + d], gate));
  }
}

__global__ void read_kernel(const uint4* chunks, Index count) {
  await_inputs();
  const Index i = Index{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i >= count) return;
  asm volatile(
      "{ .reg .b32 a, b, c, d; ld.volatile.global.v4.b32 {a, b, c, d}, [%0]; }" ::"l"(chunks + i));
}

}  // namespace

void read_through(const Queue& queue, std::byte* data, Index bytes) {
  const Index count = bytes / chunk_bytes;
  launch(queue, {ceil_div(count, 512), 512}, read_kernel, reinterpret_cast<uint4*>(data), count);
}

void gate_heads(const Queue& queue, const Bf16* x, const Bf16* gates, Index heads, Index dim,
                Bf16* y) {
  launch(queue, warp_for_each(heads), gate_kernel, x, gates, heads, static_cast<int>(dim), y);
}

}  // namespace step5::cuda::kernels
