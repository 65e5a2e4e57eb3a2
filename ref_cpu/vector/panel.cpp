// dot16 across outputs: each lane follows one row of weights. A product of two BF16 values is exact
// in FP32, so scaling it by 2^(25 − E) and converting it to an integer is dot16's truncation.
//
// The build compiles this file once for each instruction set, and names the result STEP5_KERNEL.
#include "ref_cpu/vector/panel.hpp"

#include <cstring>

namespace step5::cpu {
namespace {

#if defined(__AVX512BW__)
constexpr const char* kernel_name = "avx512";
constexpr int lanes = 16;
#elif defined(__AVX2__)
constexpr const char* kernel_name = "avx2";
constexpr int lanes = 8;
#else
constexpr const char* kernel_name = "portable";
constexpr int lanes = 4;
#endif

using Floats [[gnu::vector_size(4 * lanes)]] = float;
using Ints [[gnu::vector_size(4 * lanes)]] = std::int32_t;
using Words [[gnu::vector_size(4 * lanes)]] = std::uint32_t;
using Halves [[gnu::vector_size(4 * lanes)]] = std::int16_t;  // two for each lane

constexpr int block_steps = 8;
constexpr int block_columns = 16 * block_steps;

// While every product's exponent is within ±100, no value below overflows or becomes subnormal.
constexpr int safe_exponent = 100;

template <class Vector>
Vector larger(Vector a, Vector b) {
  return a > b ? a : b;
}

/// 128 columns of the panel's weights as BF16, padded with zeros.
struct WeightBlock {
  alignas(64) std::uint16_t codes[lanes][block_columns];
};

void widen_e4m3(const std::uint8_t* codes, Index count, std::uint16_t* widened) {
  for (Index k = 0; k < count; ++k) {
    const int size = codes[k] & 0x7F;
    const int subnormal = __builtin_bit_cast(int, static_cast<float>(size) * 0x1p-9F) >> 16;
    const int normal = size == 0x7F ? 0x7FC0 : (size + (120 << 3)) << 4;
    const int is_subnormal = -static_cast<int>(size < 8);
    widened[k] = (codes[k] & 0x80) << 8 | (subnormal & is_subnormal) | (normal & ~is_subnormal);
  }
}

void load_block(const Panel& panel, Index first, WeightBlock& block) {
  const Index count = panel.columns - first < block_columns ? panel.columns - first : block_columns;
  if (count < block_columns || panel.outputs < lanes) block = {};
  const auto* bytes = static_cast<const std::uint8_t*>(panel.weights);
  for (Index lane = 0; lane < panel.outputs; ++lane) {
    const Index offset = lane * panel.columns + first;
    if (panel.weights_are_e4m3) {
      widen_e4m3(bytes + offset, count, block.codes[lane]);
    } else if (count == block_columns) {  // a constant size lets the copy be inlined
      std::memcpy(block.codes[lane], bytes + 2 * offset, sizeof block.codes[lane]);
    } else {
      std::memcpy(block.codes[lane], bytes + 2 * offset, 2 * count);
    }
  }
}

/// Every second word of a and b, starting at word `Parity`.
template <int Parity>
Words alternate(Words a, Words b) {
#if defined(__AVX512BW__)
  return __builtin_shufflevector(a, b, Parity, 2 + Parity, 4 + Parity, 6 + Parity, 8 + Parity,
                                 10 + Parity, 12 + Parity, 14 + Parity, 16 + Parity, 18 + Parity,
                                 20 + Parity, 22 + Parity, 24 + Parity, 26 + Parity, 28 + Parity,
                                 30 + Parity);
#elif defined(__AVX2__)
  return __builtin_shufflevector(a, b, Parity, 2 + Parity, 4 + Parity, 6 + Parity, 8 + Parity,
                                 10 + Parity, 12 + Parity, 14 + Parity);
#else
  return __builtin_shufflevector(a, b, Parity, 2 + Parity, 4 + Parity, 6 + Parity);
#endif
}

/// The smallest non-zero and the largest BF16 magnitude seen so far.
struct Extremes {
  Halves below_least = Halves{} + 0x7FFF;
  Halves most{};

  void include(Halves sizes) {
    const Halves below = (sizes - 1) & 0x7FFF;  // zero wraps to the top
    below_least = below < below_least ? below : below_least;
    most = larger(most, sizes);
  }

  bool safe_with(ExponentRange inputs) const {
    bool safe = inputs.least > -127 && inputs.most < 128;
    for (int i = 0; i < 2 * lanes; ++i) {
      const int low = ((below_least[i] + 1) >> 7) - 127;
      const int high = (most[i] >> 7) - 127;
      safe &= low > -127 && low + inputs.least >= -safe_exponent;
      safe &= high < 128 && high + inputs.most <= safe_exponent;
    }
    return safe;
  }
};

/// The 16 weights of one step, with one row of weights in each lane.
struct StepWeights {
  StepWeights(const WeightBlock& block, int step, Extremes& extremes) {
    Words pairs[8];
    for (int lane = 0; lane < lanes; ++lane) {
      std::memcpy(reinterpret_cast<char*>(pairs) + 32 * lane, &block.codes[lane][16 * step], 32);
    }
    for (int round = 0; round < 3; ++round) {  // transposes [lane, pair] to [pair, lane]
      Words next[8];
      for (int i = 0; i < 4; ++i) {
        next[i] = alternate<0>(pairs[2 * i], pairs[2 * i + 1]);
        next[i + 4] = alternate<1>(pairs[2 * i], pairs[2 * i + 1]);
      }
      for (int i = 0; i < 8; ++i) pairs[i] = next[i];
    }
    for (int pair = 0; pair < 8; ++pair) {
      values[2 * pair] = reinterpret_cast<Floats>(pairs[pair] << 16);
      values[2 * pair + 1] = reinterpret_cast<Floats>(pairs[pair] & 0xFFFF0000);
      const Halves sizes = reinterpret_cast<Halves>(pairs[pair]) & 0x7FFF;
      exponents[pair] = sizes == 0 ? Halves{} + no_exponent : (sizes >> 7) - 127;
      extremes.include(sizes);
    }
  }

  Floats values[16];
  Halves exponents[8];
};

/// E: the largest exponent among the products and the accumulator.
Ints top_exponent(Floats acc, const Step& x, const StepWeights& w) {
  Halves tops = Halves{} - safe_exponent;
  for (int pair = 0; pair < 8; ++pair) {
    std::uint32_t both;
    std::memcpy(&both, &x.exponents[2 * pair], sizeof both);
    tops = larger(tops, reinterpret_cast<Halves>(Words{} + both) + w.exponents[pair]);
  }
  tops = larger(tops, reinterpret_cast<Halves>(reinterpret_cast<Words>(tops) << 16));
  return larger(reinterpret_cast<Ints>(tops) >> 16,
                (reinterpret_cast<Ints>(acc) >> 23 & 0xFF) - 127);
}

Floats power_of_two(Ints exponent) { return reinterpret_cast<Floats>((exponent + 127) << 23); }

Words truncate(Floats x) { return reinterpret_cast<Words>(__builtin_convertvector(x, Ints)); }

/// Sixteen products always fit in 32 bits. The sign bit of `overflow` is set in the rare case that
/// the accumulator pushes the sum past them.
Floats dot16(Floats acc, const Step& x, const StepWeights& w, Words& overflow) {
  const Ints top = top_exponent(acc, x, w);
  const Floats to_units = power_of_two(25 - top);
  Words products{};
  for (int k = 0; k < 16; ++k) products += truncate(x.values[k] * w.values[k] * to_units);
  const Words carried = truncate(acc * to_units);
  const Words sum = products + carried;
  overflow |= (products ^ sum) & (carried ^ sum);

  // With the bit after the first 24 cleared, rounding to nearest is truncation.
  const Words size = reinterpret_cast<Ints>(sum) < 0 ? -sum : sum;
  const Floats kept = __builtin_convertvector(reinterpret_cast<Ints>(size & ~(size >> 24)), Floats);
  return reinterpret_cast<Floats>(reinterpret_cast<Words>(kept) | (sum & 0x80000000)) *
         power_of_two(top - 25);
}

/// Whether a chain may start from this value: zero, or one that a safe chain could have reached.
bool is_safe_start(float value) {
  const float size = __builtin_fabsf(value);
  return size == 0 || (size >= 0x1p-100F && size <= 0x1p100F);
}

bool multiply(const Panel& panel) {
  const Index blocks = (panel.columns + block_columns - 1) / block_columns;
  const Index steps = (panel.columns + 15) / 16;
  const bool blockwise = panel.input_scales != nullptr;
  Floats chains[panel_rows];
  Floats totals[panel_rows];
  Words overflow{};
  Extremes extremes;
  WeightBlock weights;

  for (Index row = 0; row < panel.rows; ++row) {
    chains[row] = totals[row] = Floats{};
    for (Index lane = 0; panel.start != nullptr && lane < panel.outputs; ++lane) {
      chains[row][lane] = panel.start[row * panel.result_stride + lane];
      if (!is_safe_start(chains[row][lane])) return false;
    }
  }

  for (Index block = 0; block < blocks; ++block) {
    load_block(panel, block * block_columns, weights);
    for (int step = 0; step < block_steps && block * block_steps + step < steps; ++step) {
      const StepWeights w(weights, step, extremes);
      const Step* x = panel.steps + (block * block_steps + step) * panel.rows;
      for (Index row = 0; row < panel.rows; ++row) {
        chains[row] = dot16(chains[row], x[row], w, overflow);
      }
    }
    for (Index row = 0; blockwise && row < panel.rows; ++row) {
      const float scale = panel.input_scales[row * blocks + block] * panel.weight_scales[block];
      for (int lane = 0; lane < lanes; ++lane) {
        totals[row][lane] = __builtin_fmaf(chains[row][lane], scale, totals[row][lane]);
      }
      chains[row] = Floats{};
    }
  }

  for (int lane = 0; lane < lanes; ++lane) {
    if (overflow[lane] >> 31 != 0) return false;
  }
  if (!extremes.safe_with(panel.input_range)) return false;
  for (Index row = 0; row < panel.rows; ++row) {
    std::memcpy(panel.result + row * panel.result_stride, blockwise ? &totals[row] : &chains[row],
                panel.outputs * sizeof(float));
  }
  return true;
}

}  // namespace

const PanelKernel STEP5_KERNEL{kernel_name, lanes, multiply};

}  // namespace step5::cpu
