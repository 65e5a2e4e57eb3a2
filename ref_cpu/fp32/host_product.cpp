#include "ref_cpu/fp32/host_product.hpp"

#include "ref_cpu/base/clones.hpp"
#include "ref_cpu/base/parallel.hpp"
#include "ref_cpu/fp32/strip.hpp"
#include "ref_cpu/vector/product.hpp"

namespace step5::fp32 {
namespace {

/// Weights are widened once for this many rows, whose share of a strip still fits the L2 cache.
constexpr Index piece_rows = 256;
/// The outputs that share one pass over the packed inputs.
constexpr Index sweep_outputs = 8 * strip_outputs;

using StripKernel = void (*)(const Strip&);

StripKernel strip_kernel() {
#ifdef __x86_64__
  if (&cpu::default_kernel() == &cpu::avx512_kernel) return avx512_kernel;
  if (&cpu::default_kernel() == &cpu::avx2_kernel) return avx2_kernel;
#endif
  return portable_kernel;
}

/// What one thread does at a time.
struct Piece {
  const Product* product;
  Index first_row;
  Index rows;
  Index first_output;
  Index end_output;
};

template <class Code>
float widened(const std::byte* data, Index index) {
  Code code;
  std::memcpy(&code, data + index * sizeof code, sizeof code);
  if constexpr (sizeof code == 1) return decode_e4m3(code);
  if constexpr (sizeof code == 2) return decode_bf16(code);
  return static_cast<float>(code);
}

template <class Code>
void widen_row(const Weights& w, int n, int first, int count, float* __restrict row) {
  if (w.depth_stride != 1 || w.swaps_pairs) {
    for (int k = 0; k < count; ++k) row[k] = widened<Code>(w.data, w.index_of(n, first + k));
    return;
  }
  const std::byte* codes = w.data + w.index_of(n, first) * sizeof(Code);
  for (int k = 0; k < count; ++k) row[k] = widened<Code>(codes, k);
  // The hardware does not foresee the jump to the next strip.
  const std::byte* next = codes + strip_outputs * w.output_stride * sizeof(Code);
  for (std::size_t byte = 0; byte < count * sizeof(Code); byte += 64) {
    __builtin_prefetch(next + byte, 0, 2);
  }
}

STEP5_CLONES void widen_strip(Weights w, int first_output, int outputs, int first, int count,
                              float* __restrict strip) {
  for (int n = first_output; n < first_output + outputs; ++n, strip += strip_depth) {
    if (w.type == DType::e4m3) {
      widen_row<std::uint8_t>(w, n, first, count, strip);
    } else if (w.type == DType::bf16) {
      widen_row<std::uint16_t>(w, n, first, count, strip);
    } else {
      widen_row<float>(w, n, first, count, strip);
    }
    for (int block = 0; w.scales != nullptr && block < count; block += fp8_block) {
      const float scale = w.scale_of(n, first + block);
      for (int k = 0; k < fp8_block; ++k) strip[block + k] *= scale;
    }
    for (int k = 0; w.needs_finishing() && k < count; ++k) strip[k] = w.finished(strip[k]);
  }
}

/// The rows past the last repeat it, and their sums are dropped.
void pack(const float* const* rows, Index count, Index depth, float* __restrict panels) {
  for (Index first = 0; first < count; first += panel_width, panels += depth * panel_width) {
    const float* from[panel_width];
    for (Index i = 0; i < panel_width; ++i) from[i] = rows[std::min(first + i, count - 1)];
    for (Index k = 0; k < depth; ++k) {
      for (Index i = 0; i < panel_width; ++i) panels[k * panel_width + i] = from[i][k];
    }
  }
}

struct alignas(64) Line {
  float values[panel_width];
};

void multiply_piece(StripKernel kernel, const Batch& batch, const Piece& piece) {
  const Product& product = *piece.product;
  const Index panels = ceil_div(piece.rows, panel_width);
  const Index rows = panels * panel_width;
  thread_local std::vector<Line> lines;
  lines.resize(std::max<Index>(std::ssize(lines), panels * (product.depth + sweep_outputs)));
  auto* inputs = reinterpret_cast<float*>(lines.data());
  float* sums = inputs + rows * product.depth;
  pack(&batch.x[piece.first_row], piece.rows, product.depth, inputs);

  alignas(64) float weights[strip_outputs * strip_depth] = {};
  for (Index first = piece.first_output; first < piece.end_output; first += sweep_outputs) {
    const Index outputs = std::min(sweep_outputs, piece.end_output - first);
    std::fill_n(sums, sweep_outputs * rows, 0.0F);
    for (Index k = 0; k < product.depth; k += strip_depth) {
      const Index depth = std::min(strip_depth, product.depth - k);
      for (Index n = 0; n < outputs; n += strip_outputs) {
        widen_strip(product.w, static_cast<int>(first + n),
                    static_cast<int>(std::min(strip_outputs, outputs - n)), static_cast<int>(k),
                    static_cast<int>(depth), weights);
        kernel({weights, depth, inputs + k * panel_width, product.depth * panel_width, panels,
                sums + n * rows});
      }
    }
    for (Index row = 0; row < piece.rows; ++row) {
      float* y = batch.y[piece.first_row + row] + first;
      for (Index n = 0; n < outputs; ++n) y[n] = sums[n * rows + row];
    }
  }
}

}  // namespace

void multiply_on_host(const Batch& batch) {
  // Each piece packs its own inputs, so outputs are split only to give every thread some work.
  const Index count = std::max<Index>(std::ssize(batch.products), 1);
  const Index splits = ceil_div(Index{2} * thread_count(), count);
  std::vector<Piece> pieces;
  for (const Product& product : batch.products) {
    if (product.rows == 0) continue;
    const Index blocks = ceil_div(product.rows, piece_rows);
    const Index rows = ceil_div(product.rows, blocks * 2 * panel_width) * 2 * panel_width;
    const Index outputs = ceil_div(product.outputs, splits * sweep_outputs) * sweep_outputs;
    for (Index row = 0; row < product.rows; row += rows) {
      for (Index n = 0; n < product.outputs; n += outputs) {
        pieces.push_back({&product, product.first_row + row, std::min(rows, product.rows - row), n,
                          std::min<Index>(n + outputs, product.outputs)});
      }
    }
  }
  const StripKernel kernel = strip_kernel();
  parallel_for(std::ssize(pieces), [&](Index i) { multiply_piece(kernel, batch, pieces[i]); });
}

}  // namespace step5::fp32
