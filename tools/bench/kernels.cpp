// The benchmark's lines for single kernels: ref_cuda's timings, with their floors, peers and
// targets.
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
                                       double least_speedup) {
  std::vector<Measurement> lines;
  for (const cuda::Timing& timing : timings) {
    lines.push_back(line_of(gpu, timing));
    if (timing.peer == "cuBLAS") lines.back().least_speedup = least_speedup;
  }
  return lines;
}

}  // namespace

std::vector<Measurement> few_row_products(Gpu& gpu) {
  return product_lines(gpu, cuda::time_few_row_products(), 1);
}

std::vector<Measurement> attention_kernels(Gpu& gpu) {
  std::vector<Measurement> lines;
  for (const cuda::Timing& timing : cuda::time_attention()) {
    Measurement& line = lines.emplace_back(line_of(gpu, timing));
    if (line.work == cuda::causal_attention_work) {
      gpu.add_peer(line, "attention");
      line.least_speedup = 0.5;
    }
  }
  return lines;
}

std::vector<Measurement> many_row_products(Gpu& gpu) {
  return product_lines(gpu, cuda::time_many_row_products(), 0.9);
}

std::vector<Measurement> indexer_kernels(Gpu& gpu) {
  std::vector<Measurement> lines;
  for (const cuda::Timing& timing : cuda::time_indexer()) {
    Measurement& line = lines.emplace_back(line_of(gpu, timing));
    if (line.work == cuda::longest_query_work) {
      gpu.add_peer(line, "topk-4");
      line.most_time = 60 * h100.bytes / gpu.ceilings().bytes;
    } else if (line.work == cuda::selection_work) {
      gpu.add_peer(line, "topk-4096");
      line.least_speedup = 2;
    }
  }
  return lines;
}

}  // namespace step5::bench
