// The speed of single kernels, for `step5 bench`. Each is first checked against the bits of the cpu
// back end, and an EnvironmentError reports a difference. This header needs no CUDA Toolkit.
#pragma once

#include <string>
#include <vector>

#include "ref_cpu/base/index.hpp"

namespace step5::cuda {

/// Medians, measured on the device.
struct Timing {
  std::string work;
  double seconds = 0;
  double bytes = 0;         ///< the fewest that must pass through device memory
  double operations = 0;    ///< on the tensor cores; two for a multiply-add
  std::string peer;         ///< empty if the peer is measured elsewhere
  double peer_seconds = 0;  ///< NaN if the peer cannot run here
};

/// From pinned host memory to the device, in one long copy.
double pinned_bytes_per_second();
/// By every process, the driver's own share included.
Index device_bytes_in_use();

/// The rates that no kernel is expected to pass by much.
struct Ceilings {
  double bytes = 0;       ///< a second, read plus written, in a large copy
  double operations = 0;  ///< a second, in a large cuBLAS product; NaN without cuBLAS
};

Ceilings measure_ceilings();

/// A decode step's products: BF16 beside cuBLAS; NVFP4, the router and the experts without a peer.
std::vector<Timing> time_few_row_products();

/// A prefill's: dense BF16 beside cuBLAS; the router and the experts without a peer.
std::vector<Timing> time_many_row_products();

/// Over windows and over chosen regions, in a prefill and in a decode step.
std::vector<Timing> time_attention();
constexpr const char* causal_attention_work = "attention, 4096 tokens, causal";

constexpr const char* sparse_prefill_work = "attention, 32768 tokens, 513 regions";
constexpr const char* sparse_query_work = "attention, one query at 32768 tokens";

/// Scores and selection, from one query to a long prefill; and selection alone.
std::vector<Timing> time_indexer();
constexpr const char* longest_query_work = "indexer, one query at 1M tokens";

constexpr const char* indexer_prefill_work = "indexer, prefill of 32768 tokens";
constexpr const char* selection_work = "selection, 4096 rows of 131072";

}  // namespace step5::cuda
