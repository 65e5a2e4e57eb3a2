#include "ref_cuda/memory/staging.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>

namespace step5::cuda {
namespace {

/// The threads fill a few stages at once while the copy engine empties the others.
constexpr Index stages_at_once = 8;
constexpr std::size_t ring_stages = 3 * stages_at_once;
constexpr Index staging_tasks_per_stage = 16;

void stage_rows(const Plane& plane, const Matrix& rows, Index first, Index end, std::byte* to) {
  if (!plane.is_padded()) {
    std::memcpy(to + first * plane.pitch, rows.row_bytes(first), (end - first) * plane.pitch);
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

void StagingRing::send(const MatrixLayout& layout, std::span<const Delivery> deliveries,
                       cudaStream_t copies, SideWork& meanwhile) {
  for (Index done = 0; done < std::ssize(deliveries); done += stages_at_once) {
    const Index count = std::min(stages_at_once, std::ssize(deliveries) - done);
    send_at_once(layout, deliveries.subspan(done, count), copies, meanwhile);
  }
}

void StagingRing::claim_stage() {
  if (stages_.size() < ring_stages) {
    stages_.push_back({stream_.allocate_on_host(stage_bytes_), Event()});
    return;
  }
  std::rotate(stages_.begin(), stages_.begin() + 1, stages_.end());
  stages_.back().emptied.wait();
}

void StagingRing::send_at_once(const MatrixLayout& layout, std::span<const Delivery> deliveries,
                               cudaStream_t copies, SideWork& meanwhile) {
  std::vector<Matrix> sources;  // each delivery's planes
  for (const Delivery& delivery : deliveries) {
    for (const Plane& plane : layout.planes) {
      sources.push_back(plane.read(delivery.matrix * layout.outputs, layout.outputs));
    }
    claim_stage();
  }

  const auto stages = stages_.end() - std::ssize(deliveries);
  const Index planes = std::ssize(layout.planes);
  constexpr Index parts = staging_tasks_per_stage;
  std::array<std::atomic<Index>, stages_at_once> parts_done{};
  // The thread that completes a stage sends it, so the link starts after the first. One more task
  // for each stage checks its scales.
  meanwhile.do_among(std::ssize(deliveries) * (parts + 1), parts, [&](Index task) {
    const Index stage = task / (parts + 1);
    const Index part = task % (parts + 1);
    if (part == parts) return require_sound_scales(layout, deliveries[stage].matrix);
    std::byte* buffer = stages[stage].buffer.as();
    for (Index i = 0; i < planes; ++i) {
      stage_rows(layout.planes[i], sources[stage * planes + i], layout.outputs * part / parts,
                 layout.outputs * (part + 1) / parts, buffer + layout.planes[i].offset);
    }
    if (++parts_done.at(stage) < parts) return;
    check(
        cudaMemcpyAsync(deliveries[stage].to, buffer, layout.bytes, cudaMemcpyHostToDevice, copies),
        "copying an expert to the device");
    stages[stage].emptied.record(copies);
  });
}

}  // namespace step5::cuda
