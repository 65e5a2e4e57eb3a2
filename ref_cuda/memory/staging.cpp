#include "ref_cuda/memory/staging.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace step5::cuda {
namespace {

/// The threads fill a few stages at once while the copy engine empties the others.
constexpr Index stages_at_once = 12;
constexpr std::size_t ring_stages = 2 * stages_at_once;
constexpr Index staging_tasks_per_stage = 16;

/// Only the copy engine reads a stage, so it is written past the caches, and from four pages at
/// once. To change pages after every line would be five times as slow on an AMD EPYC. `to` is
/// aligned to a chunk.
void copy_past_caches(std::byte* to, const std::byte* from, Index bytes) {
  Index done = 0;
#ifdef __SSE2__
  constexpr Index line = 64;
  constexpr Index run = 4 * line;
  constexpr Index ahead = 1024;
  const Index quarter = bytes / (4 * run) * run;
  const auto copy_line = [&](Index at) {
    if (at + ahead < bytes) __builtin_prefetch(from + at + ahead, 0, 2);
    for (Index byte = at; byte < at + line; byte += chunk_bytes) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + byte),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + byte)));
    }
  };
  for (Index first = 0; first < quarter; first += run) {
    for (Index start = first; start < 4 * quarter; start += quarter) {
      for (Index at = start; at < start + run; at += line) copy_line(at);
    }
  }
  _mm_sfence();
  done = 4 * quarter;
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

void stage_rows(const Plane& plane, const Matrix& rows, Index first, Index end, std::byte* to) {
  if (!plane.is_padded()) {
    copy_past_caches(to + first * plane.pitch, rows.row_bytes(first), (end - first) * plane.pitch);
    return;
  }
  for (Index row = first; row < end; ++row) {
    std::memcpy(to + row * plane.pitch, rows.row_bytes(row), plane.row_bytes);
    std::memset(to + row * plane.pitch + plane.row_bytes, 0, plane.pitch - plane.row_bytes);
  }
}

}  // namespace

void StagingRing::widen_to(Index bytes) {
  if (bytes <= stage_bytes_) return;
  stages_.clear();
  stage_bytes_ = bytes;
}

void StagingRing::send(std::span<const Delivery> deliveries, cudaStream_t copies,
                       SideWork& meanwhile, const std::function<void()>& then) {
  for (SideWork none; std::ssize(deliveries) > stages_at_once;
       deliveries = deliveries.subspan(stages_at_once)) {
    send_at_once(deliveries.first(stages_at_once), copies, none, [] {});
  }
  send_at_once(deliveries, copies, meanwhile, then);
}

void StagingRing::claim_stage() {
  if (stages_.size() < ring_stages) {
    stages_.push_back({stream_.allocate_on_host(stage_bytes_), Event()});
    return;
  }
  std::rotate(stages_.begin(), stages_.begin() + 1, stages_.end());
  stages_.back().emptied.wait();
}

void StagingRing::send_at_once(std::span<const Delivery> deliveries, cudaStream_t copies,
                               SideWork& meanwhile, const std::function<void()>& then) {
  std::array<std::vector<Matrix>, stages_at_once> sources;  // each delivery's planes
  for (std::size_t i = 0; i < deliveries.size(); ++i) {
    const MatrixLayout& layout = *deliveries[i].layout;
    for (const Plane& plane : layout.planes)
      sources.at(i).push_back(plane.read(deliveries[i].matrix * layout.outputs, layout.outputs));
    claim_stage();
  }

  const auto stages = stages_.end() - std::ssize(deliveries);
  constexpr Index parts = staging_tasks_per_stage;
  std::array<std::atomic<Index>, stages_at_once> parts_done{};
  std::atomic<std::size_t> sent = 0;
  // The thread that completes a stage sends it, so the link starts after the first. One more task
  // for each stage checks its scales.
  meanwhile.do_among(std::ssize(deliveries) * (parts + 1), [&](Index task) {
    const Index stage = task / (parts + 1);
    const Index part = task % (parts + 1);
    const MatrixLayout& layout = *deliveries[stage].layout;
    if (part == parts) return require_sound_scales(layout, deliveries[stage].matrix);
    std::byte* buffer = stages[stage].buffer.as();
    for (std::size_t i = 0; i < layout.planes.size(); ++i) {
      stage_rows(layout.planes[i], sources.at(stage)[i], layout.outputs * part / parts,
                 layout.outputs * (part + 1) / parts, buffer + layout.planes[i].offset);
    }
    if (++parts_done.at(stage) < parts) return;
    check(
        cudaMemcpyAsync(deliveries[stage].to, buffer, layout.bytes, cudaMemcpyHostToDevice, copies),
        "copying an expert to the device");
    stages[stage].emptied.record(copies);
    if (++sent == deliveries.size()) then();
  });
}

}  // namespace step5::cuda
