// The benchmark's lines for single kernels: ref_cuda's timings, with their floors, peers and
// targets.
#include <fmt/core.h>

#include "tools/bench/gpu.hpp"

namespace step5::bench {
namespace {

constexpr double microseconds = 1e6;

Measurement line_of(const Gpu& gpu, const cuda::Timing& timing) {
  const bool skipped = std::isnan(timing.peer_seconds);
  return {.work = timing.work,
          .unit = "µs",
          .ours = microseconds * timing.seconds,
          .peer = skipped ? "skipped: no " + timing.peer : timing.peer,
          .peers = timing.peer.empty() ? NAN : microseconds * timing.peer_seconds,
          .floor = microseconds * floor_seconds(gpu.ceilings(), timing.bytes, timing.operations)};
}

std::vector<Measurement> product_lines(const Gpu& gpu, const std::vector<cuda::Timing>& timings,
                                       double least_speedup, double most_nvfp4_floors) {
  constexpr double least_large_floor = 9;  // µs on an H100; a launch alone takes half of that
  std::vector<Measurement> lines;
  for (const cuda::Timing& timing : timings) {
    lines.push_back(line_of(gpu, timing));
    if (timing.peer == "cuBLAS") lines.back().least_speedup = least_speedup;

    const bool is_large = microseconds * timing.bytes / h100.bytes >= least_large_floor;
    if (is_large && timing.work.find("NVFP4") != std::string::npos)
      lines.back().most_time = most_nvfp4_floors * lines.back().floor;
  }
  return lines;
}

/// Repeats the last line beside each engine's kernels.
void add_engines(Gpu& gpu, std::vector<Measurement>& lines, const std::string& work) {
  const Measurement ours = lines.back();
  for (const std::string engine : {"vLLM", "SGLang"}) {
    lines.push_back({.work = fmt::format("{}, beside {}", ours.work, engine),
                     .unit = ours.unit,
                     .ours = ours.ours,
                     .floor = ours.floor});
    gpu.add_peer(lines.back(), fmt::format("{} {}", engine, work), "engine_kernels.py");
  }
}

}  // namespace

std::vector<Measurement> few_row_products(Gpu& gpu) {
  return product_lines(gpu, cuda::time_few_row_products(), 1, 1.4);
}

std::vector<Measurement> attention_kernels(Gpu& gpu) {
  std::vector<Measurement> lines;
  for (const cuda::Timing& timing : cuda::time_attention()) {
    Measurement& line = lines.emplace_back(line_of(gpu, timing));
    if (line.work == cuda::causal_attention_work) {
      gpu.add_peer(line, "attention");
      line.least_speedup = 0.85;
    } else if (line.work == cuda::sparse_prefill_work) {
      line.most_time = 24'000 * h100.operations / gpu.ceilings().operations;
      add_engines(gpu, lines, "attention-prefill");
    } else if (line.work == cuda::sparse_query_work) {
      add_engines(gpu, lines, "attention-decode");
    }
  }
  return lines;
}

std::vector<Measurement> many_row_products(Gpu& gpu) {
  return product_lines(gpu, cuda::time_many_row_products(), 0.9, 1.5);
}

std::vector<Measurement> indexer_kernels(Gpu& gpu) {
  std::vector<Measurement> lines;
  for (const cuda::Timing& timing : cuda::time_indexer()) {
    Measurement& line = lines.emplace_back(line_of(gpu, timing));
    if (line.work == cuda::longest_query_work) {
      gpu.add_peer(line, "topk-4");
      line.most_time = 60 * h100.bytes / gpu.ceilings().bytes;

      add_engines(gpu, lines, "indexer-decode");
    } else if (line.work == cuda::indexer_prefill_work) {
      add_engines(gpu, lines, "indexer-prefill");
    } else if (line.work == cuda::selection_work) {
      gpu.add_peer(line, "topk-4096");
      line.least_speedup = 2;
    }
  }
  return lines;
}

}  // namespace step5::bench
