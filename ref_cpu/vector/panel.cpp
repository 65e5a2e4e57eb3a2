// The build compiles this file once for each instruction set, and names the result STEP5_KERNEL.
#include "ref_cpu/vector/panel.hpp"

#include "ref_cpu/vector/lane_dot16.hpp"
#include "ref_cpu/vector/lane_nvfp4.hpp"

namespace step5::cpu {
namespace {

constexpr int block_steps = 8;
constexpr int block_columns = 16 * block_steps;

/// 128 columns of the panel's weights as BF16, padded with zeros.
struct WeightBlock {
  alignas(64) std::uint16_t codes[lanes][block_columns];
};

/// The BF16 code is linear in the E4M3 one, and twice as steep in each lower binade of the
/// subnormals. So it is the least of four lines, which 16-bit lanes can compute.
void widen_e4m3(const std::uint8_t* codes, Index count, std::uint16_t* __restrict widened) {
  using Half = std::int16_t;
  for (Index k = 0; k < count; ++k) {
    const Half size = codes[k] & 0x7F;
    const Half finite = smaller(smaller<Half>(0x3C00 + 16 * size, 0x3B80 + 32 * size),
                                smaller<Half>(0x3B00 + 64 * size, 0x3A80 + 128 * size));
    const Half nan = size == 0x7F ? 0x7FC0 : 0;
    widened[k] = (codes[k] & 0x80) << 8 | (size == 0 ? Half{0} : larger(finite, nan));
  }
}

Index element_bytes(const Panel& panel) { return panel.weights_are_e4m3 ? 1 : 2; }

const std::uint8_t* weights_at(const Panel& panel, Index lane, Index column) {
  return static_cast<const std::uint8_t*>(panel.weights) +
         (lane * panel.columns + column) * element_bytes(panel);
}

void load_block(const Panel& panel, Index first, WeightBlock& block) {
  const Index count = smaller<Index>(panel.columns - first, block_columns);
  if (count < block_columns || panel.outputs < lanes) block = {};
  for (Index lane = 0; lane < panel.outputs; ++lane) {
    const std::uint8_t* row = weights_at(panel, lane, first);
    if (panel.weights_are_e4m3) {
      widen_e4m3(row, count, block.codes[lane]);
    } else if (count == block_columns) {  // a constant size lets the copy be inlined
      for (Index k = 0; k < block_columns; k += 2 * lanes) {
        std::memcpy(&block.codes[lane][k], row + 2 * k, sizeof(Halves));
      }
    } else {
      std::memcpy(block.codes[lane], row, 2 * count);
    }
  }
}

/// Asks for one step's share of the block that starts at a column. Asked for all at once, the lines
/// would queue up while nothing is computed.
[[gnu::always_inline]] inline void prefetch_share(const Panel& panel, Index first, int step) {
  constexpr int line_bytes = 64;
  constexpr int step_lanes = (lanes + block_steps - 1) / block_steps;
  if (first >= panel.columns) first += (lanes - 1) * panel.columns;  // into the next panel
  for (int lane = step * step_lanes; lane < smaller((step + 1) * step_lanes, lanes); ++lane) {
    for (Index byte = 0; byte < block_columns * element_bytes(panel); byte += line_bytes) {
      __builtin_prefetch(weights_at(panel, lane, first) + byte, 0, 2);
    }
  }
}

/// The smallest non-zero and the largest BF16 magnitude among the weights so far.
struct Extremes {
  /// Adding this keeps the order of the other sizes, and takes zero to the top.
  static constexpr std::uint16_t wrap = 0x7FFF;

  Halves wrapped_least = Halves{} + wrap;
  Halves most{};

  void include(Halves sizes) {
    using Unsigned [[gnu::vector_size(4 * lanes)]] = std::uint16_t;
    wrapped_least = smaller(wrapped_least, as<Halves>(as<Unsigned>(sizes) + wrap));
    most = larger(most, sizes);
  }

  bool suit_floats(ExponentRange inputs) const {
    int lowest = wrap;
    int highest = 0;
    for (int i = 0; i < 2 * lanes; ++i) {
      lowest = smaller<int>(lowest, wrapped_least[i]);
      highest = larger<int>(highest, most[i]);
    }
    const ExponentRange weights{((lowest + 0x10000 - wrap) >> 7) - 127, (highest >> 7) - 127};
    return smaller(inputs.least, weights.least) > -127 && weights.most < 128 &&
           inputs.most <= FloatSteps::largest_input_exponent &&
           inputs.least + weights.least >= -FloatSteps::safe_exponent &&
           inputs.most + weights.most <= FloatSteps::safe_exponent;
  }
};

[[gnu::always_inline]] inline StepWeights load_step(const WeightBlock& block, int step,
                                                    Extremes& extremes) {
  Words pairs[8];
  load_transposed(&block.codes[0][16 * step], sizeof block.codes[0], pairs);
  StepWeights w;
  for (int pair = 0; pair < 8; ++pair) {
    w.values[2 * pair] = as<Floats>(pairs[pair] << 16);
    w.values[2 * pair + 1] = as<Floats>(pairs[pair] & 0xFFFF0000);
    const Halves sizes = as<Halves>(pairs[pair]) & 0x7FFF;
    w.exponents[pair] = sizes >> 7;
    extremes.include(sizes);
  }
  return w;
}

Floats fused_multiply_add(Floats a, float b, Floats c) {
  float sums[lanes];
#pragma GCC unroll 1  // left as a loop, it becomes one instruction
  for (int lane = 0; lane < lanes; ++lane) sums[lane] = __builtin_fmaf(a[lane], b, c[lane]);
  return as<Floats>(sums);
}

/// `rows` is panel.rows. Where it is the constant 1, the weights never leave the registers.
template <class Steps>
[[gnu::always_inline]] inline Extremes multiply_with(Steps& advance, const Panel& panel,
                                                     Index rows) {
  const Index blocks = (panel.columns + block_columns - 1) / block_columns;
  const Index steps = (panel.columns + 15) / 16;
  const bool blockwise = panel.input_scales != nullptr;
  Floats chains[panel_rows];
  Floats totals[panel_rows];
  for (Index row = 0; row < rows; ++row) {
    chains[row] = Floats{} + panel.start;
    totals[row] = Floats{};
  }

  Extremes extremes;
  WeightBlock weights;
  for (Index block = 0; block < blocks; ++block) {
    load_block(panel, block * block_columns, weights);
    for (int step = 0; step < block_steps && block * block_steps + step < steps; ++step) {
      prefetch_share(panel, (block + 2) * block_columns, step);
      advance(chains, panel.steps + (block * block_steps + step) * rows, rows,
              load_step(weights, step, extremes));
    }
    for (Index row = 0; blockwise && row < rows; ++row) {
      const float scale = panel.input_scales[row * blocks + block] * panel.weight_scales[block];
      totals[row] = fused_multiply_add(chains[row], scale, totals[row]);
      chains[row] = Floats{};
    }
  }

  for (Index row = 0; row < rows; ++row) {
    std::memcpy(panel.result + row * panel.result_stride, blockwise ? &totals[row] : &chains[row],
                panel.outputs * sizeof(float));
  }
  return extremes;
}

void multiply(const Panel& panel) {
  FloatSteps quick;
  const Extremes extremes =
      panel.rows == 1 ? multiply_with(quick, panel, 1) : multiply_with(quick, panel, panel.rows);
  bool valid = extremes.suit_floats(panel.input_range);
  for (int lane = 0; lane < lanes; ++lane)
    valid &= quick.largest_size[lane] < FloatSteps::suspect_size;
  const float start = __builtin_fabsf(panel.start);
  if (valid && (start == 0 || (start >= 0x1p-100F && start <= 0x1p100F))) return;

  IntegerSteps general;
  multiply_with(general, panel, panel.rows);
}

}  // namespace

const PanelKernel STEP5_KERNEL{instruction_set, lanes, multiply, multiply_nvfp4};

}  // namespace step5::cpu
