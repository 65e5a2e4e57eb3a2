// Matrix products with dot16's bits, on vector instructions and threads.
#pragma once

#include <memory>

#include "ref_cpu/checkpoint/weight.hpp"
#include "ref_cpu/vector/panel.hpp"

namespace step5::cpu {

/// The kernels that this CPU can run, fastest first. The portable one is always there.
std::vector<const PanelKernel*> available_kernels();

/// The fastest, or the one named by the environment variable STEP5_CPU_KERNEL.
const PanelKernel& default_kernel();

/// Rows of BF16 inputs, laid out once for any number of products.
class PackedRows {
 public:
  /// `values` is [rows, columns].
  PackedRows(std::span<const float> values, Index columns);

  Index rows() const { return rows_; }
  /// The input half of a panel, for the rows from tile · panel_rows on.
  Panel tile(Index tile) const;

 private:
  Index rows_;
  Index columns_;
  std::shared_ptr<Step[]> steps_;
  std::vector<ExponentRange> ranges_;
};

/// Breaks a product into chains of 128, joined by acc = fma(chain, input · weight scale, acc).
struct BlockScales {
  std::vector<float> inputs;   ///< [row, block]
  std::vector<float> weights;  ///< [output / 128, block]
};

/// x · Wᵀ as [rows, outputs], not rounded. W is BF16 or E4M3.
std::vector<float> multiply(const PanelKernel& kernel, const PackedRows& x, const Matrix& w,
                            const BlockScales* scales = nullptr);

/// One dot16 step through a kernel, for comparing it with hardware results.
float dot16_on(const PanelKernel& kernel, float acc, std::span<const float> a,
               std::span<const float> b);

}  // namespace step5::cpu
