// The ops in which each element is a formula of its own.
#include "ref_cuda/kernels/vectors.cuh"

namespace step5::cuda::kernels {

void draw(const Queue& queue, Distribution values, DType rounded_to, DType stored_as, Index count,
          void* y, Index first) {
  const auto value = [=] __device__(Index i) -> float {
    const float drawn = values(first + i);
    if (rounded_to == DType::e4m3) return fp8(drawn);
    return rounded_to == DType::bf16 ? bf(drawn) : drawn;
  };
  if (stored_as == DType::e4m3) {
    tabulate(queue, static_cast<std::uint8_t*>(y), count,
             [=] __device__(Index i) { return encode_e4m3(values(first + i)); });
  } else if (stored_as == DType::bf16) {
    tabulate(queue, static_cast<Bf16*>(y), count, value);
  } else {
    tabulate(queue, static_cast<float*>(y), count, value);
  }
}

void copy_chunks(const Queue& queue, const std::byte* from, Index bytes, std::byte* to) {
  tabulate<1>(queue, reinterpret_cast<uint4*>(to), bytes / chunk_bytes,
              [=] __device__(Index i) { return reinterpret_cast<const uint4*>(from)[i]; });
}

void scale(const Queue& queue, const Bf16* x, float factor, Index count, float* y) {
  tabulate(queue, y, count, [=] __device__(Index i) { return x[i] * factor; });
}

void round_to_fp8(const Queue& queue, const Bf16* x, Index count, Bf16* y) {
  tabulate(queue, y, count, [=] __device__(Index i) { return fp8(x[i]); });
}

void swiglu(const Queue& queue, const Bf16* gate, const Bf16* up, float limit, Index count,
            Bf16* y) {
  // A short array is done soonest with one element for each thread.
  if (count < queue.multiprocessors * 2048 || !allow_wide_runs(count, gate, up, y)) {
    return tabulate<1>(queue, y, count,
                       [=] __device__(Index i) { return step5::swiglu(gate[i], up[i], limit); });
  }
  using Result = Run<Bf16, wide_run>;
  tabulate<1>(queue, reinterpret_cast<Result*>(y), count / wide_run, [=] __device__(Index run) {
    const auto gates = load_run<wide_run>(gate + run * wide_run);
    const auto ups = load_run<wide_run>(up + run * wide_run);
    Result result;
#pragma unroll
    for (int i = 0; i < wide_run; ++i) {
      result.values[i] = Bf16(step5::swiglu(gates.values[i], ups.values[i], limit));
    }
    return result;
  });
}

namespace {

/// A block for each row.
__global__ void embed_kernel(Operand table, const int* tokens, int width, Bf16* y) {
  begin_kernel();
  __shared__ int token;  // it may be in host memory, so it is read once
  if (threadIdx.x == 0) token = tokens[blockIdx.x];
  __syncthreads();
  const auto* row = reinterpret_cast<const Bf16*>(table.row(token));
  y += Index{blockIdx.x} * width;
  if (width % wide_run != 0) {
    for (int i = threadIdx.x; i < width; i += blockDim.x) y[i] = row[i];
    return;
  }
  for (int i = threadIdx.x; i < width / wide_run; i += blockDim.x) {
    reinterpret_cast<uint4*>(y)[i] = reinterpret_cast<const uint4*>(row)[i];
  }
}

/// A warp for each head, so that the sigmoid is not redone for every element.
__global__ void gate_kernel(const Bf16* x, const Bf16* gates, Index heads, int dim,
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

void embed(const Queue& queue, Operand table, const int* tokens, Index rows, Index width, Bf16* y) {
  launch(queue, {rows, 512}, embed_kernel, table, tokens, static_cast<int>(width), y);
}

void read_through(const Queue& queue, std::byte* data, Index bytes) {
  const Index count = bytes / chunk_bytes;
  launch(queue, {ceil_div(count, 512), 512}, read_kernel, reinterpret_cast<uint4*>(data), count);
}

void gate_heads(const Queue& queue, const Bf16* x, const Bf16* gates, Index heads, Index dim,
                Bf16* y) {
  launch(queue, warp_for_each(heads), gate_kernel, x, gates, heads, static_cast<int>(dim), y);
}

}  // namespace step5::cuda::kernels
