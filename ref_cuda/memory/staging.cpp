#include "ref_cuda/memory/staging.hpp"

#include <algorithm>
#include <cstring>

#include "ref_cpu/base/parallel.hpp"

namespace step5::cuda {
namespace {

/// The threads fill a few stages at once while the copy engine empties the others.
constexpr Index stages_at_once = 4;
constexpr std::size_t ring_stages = 6 * stages_at_once;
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
                       cudaStream_t copies) {
  for (Index done = 0; done < std::ssize(deliveries); done += stages_at_once) {
    const Index count = std::min(stages_at_once, std::ssize(deliveries) - done);
    send_at_once(layout, deliveries.subspan(done, count), copies);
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
                               cudaStream_t copies) {
  std::vector<Matrix> sources;  // each delivery's planes
  for (const Delivery& delivery : deliveries) {
    for (const Plane& plane : layout.planes) {
      sources.push_back(plane.read(delivery.matrix * layout.outputs, layout.outputs));
    }
    claim_stage();
  }

  const auto stages = stages_.end() - std::ssize(deliveries);
  const Index planes = std::ssize(layout.planes);
  parallel_for(std::ssize(deliveries) * staging_tasks_per_stage, [&](Index task) {
    const Index stage = task / staging_tasks_per_stage;
    const Index part = task % staging_tasks_per_stage;
    if (part == 0) require_sound_scales(layout, deliveries[stage].matrix);
    for (Index i = 0; i < planes; ++i) {
      stage_rows(layout.planes[i], sources[stage * planes + i],
                 layout.outputs * part / staging_tasks_per_stage,
                 layout.outputs * (part + 1) / staging_tasks_per_stage,
                 stages[stage].buffer.as() + layout.planes[i].offset);
    }
  });

  for (Index i = 0; i < std::ssize(deliveries); ++i) {
    check(cudaMemcpyAsync(deliveries[i].to, stages[i].buffer.as(), layout.bytes,
                          cudaMemcpyHostToDevice, copies),
          "copying an expert to the device");
    stages[i].emptied.record(copies);
  }
}

}  // namespace step5::cuda
