#include "ref_cuda/memory/courier.hpp"

#include <unistd.h>

#include <cstring>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/parallel.hpp"

namespace step5::cuda {
namespace {

/// The threads fill a few stages at once while the copy engine empties the others.
constexpr Index stages_at_once = 4;
constexpr std::size_t ring_stages = 6 * stages_at_once;
constexpr Index staging_tasks_per_stage = 16;

struct Extent {
  std::uintptr_t start;
  std::uintptr_t end;
};

/// The pages of a plane, if its source hands out the stored bytes themselves.
std::optional<Extent> mapped_pages(const Plane& plane) {
  const Index rows = plane.stored.spec.rows();
  const Matrix first = plane.read(0, 1);
  const Matrix last = plane.read(rows - 1, 1);
  if (first.owner != last.owner || first.row_bytes(rows - 1) != last.data) return std::nullopt;
  const auto page = static_cast<std::uintptr_t>(sysconf(_SC_PAGESIZE));
  return Extent{reinterpret_cast<std::uintptr_t>(first.data) / page * page,
                (reinterpret_cast<std::uintptr_t>(last.row_bytes(1)) + page - 1) / page * page};
}

/// Neighbouring tensors share a page, which can be pinned only once.
std::vector<Extent> merged(std::vector<Extent> extents) {
  std::ranges::sort(extents, {}, &Extent::start);
  std::vector<Extent> result;
  for (const Extent& extent : extents) {
    if (result.empty() || extent.start >= result.back().end) result.push_back(extent);
    result.back().end = std::max(result.back().end, extent.end);
  }
  return result;
}

void stage_rows(const Plane& plane, const Matrix& rows, Index first, Index end, std::byte* to) {
  for (Index row = first; row < end; ++row) {
    if (plane.pitch == plane.row_bytes) {
      std::memcpy(to + first * plane.pitch, rows.row_bytes(first), (end - first) * plane.pitch);
      return;
    }
    std::memcpy(to + row * plane.pitch, rows.row_bytes(row), plane.row_bytes);
    std::memset(to + row * plane.pitch + plane.row_bytes, 0, plane.pitch - plane.row_bytes);
  }
}

}  // namespace

Courier::Courier(const Stream& stream, std::span<const MatrixLayout> layouts, Transfer transfer)
    : stream_(stream) {
  for (const MatrixLayout& layout : layouts) stage_bytes_ = std::max(stage_bytes_, layout.bytes);
  if (transfer == Transfer::staged || std::ranges::all_of(layouts, is_drawn)) return;
  const Index half_of_memory = sysconf(_SC_PHYS_PAGES) / 2 * sysconf(_SC_PAGESIZE);
  const std::string obstacle =
      pin(layouts, transfer == Transfer::pinned ? INT64_MAX : half_of_memory);
  if (obstacle.empty()) return;
  pinned_.clear();
  if (transfer == Transfer::pinned) {
    throw EnvironmentError("cuda: the experts cannot be pinned: {}", obstacle);
  }
}

std::string Courier::pin(std::span<const MatrixLayout> layouts, Index most_bytes) {
  std::vector<Extent> extents;
  for (const MatrixLayout& layout : layouts) {
    for (const Plane& plane : layout.planes) {
      const std::optional<Extent> pages = mapped_pages(plane);
      if (!pages) return fmt::format("{} is not mapped from a file", plane.stored.spec.name);
      extents.push_back(*pages);
    }
  }
  extents = merged(std::move(extents));
  for (const auto [start, end] : extents) most_bytes -= static_cast<Index>(end - start);
  if (most_bytes < 0) return "they are too large";

  for (const auto [start, end] : extents) {
    auto* pages = reinterpret_cast<std::byte*>(start);  // NOLINT(performance-no-int-to-ptr)
    const cudaError_t status = cudaHostRegister(pages, end - start, cudaHostRegisterReadOnly);
    if (status != cudaSuccess) return cudaGetErrorString(status);
    pinned_.emplace_back(pages);
  }
  return "";
}

void Courier::wait_for(const Event& event) {
  for (const Lane& lane : lanes_) event.hold_back(lane.stream.get());
}

Queue Courier::next_lane() { return {.stream = lanes_.at(turn_++ % lanes_.size()).stream.get()}; }

Index Courier::deliver(const MatrixLayout& layout, std::span<const Delivery> deliveries) {
  Index bytes = 0;
  if (is_pinned() || is_drawn(layout)) {
    for (const auto [matrix, to] : deliveries)
      bytes += load_matrix(next_lane(), layout, matrix, to);
  } else {
    for (Index done = 0; done < std::ssize(deliveries); done += stages_at_once) {
      const Index count = std::min(stages_at_once, std::ssize(deliveries) - done);
      bytes += deliver_through_ring(layout, deliveries.subspan(done, count));
    }
  }
  for (const Lane& lane : lanes_) {
    lane.delivered.record(lane.stream.get());
    lane.delivered.hold_back(stream_.queue().stream);
  }
  return bytes;
}

Index Courier::deliver_through_ring(const MatrixLayout& layout,
                                    std::span<const Delivery> deliveries) {
  std::vector<Matrix> sources;  // each delivery's planes
  Index bytes = 0;
  for (const Delivery& delivery : deliveries) {
    for (const Plane& plane : layout.planes) {
      sources.push_back(plane.read(delivery.matrix * layout.outputs, layout.outputs));
      bytes += std::ssize(sources.back().bytes());
    }
    if (ring_.size() < ring_stages) {
      ring_.push_back({stream_.allocate_on_host(stage_bytes_), Event()});
    } else {
      std::rotate(ring_.begin(), ring_.begin() + 1, ring_.end());
      ring_.back().emptied.wait();
    }
  }

  const auto stages = ring_.end() - std::ssize(deliveries);
  const Index planes = std::ssize(layout.planes);
  parallel_for(std::ssize(deliveries) * staging_tasks_per_stage, [&](Index task) {
    const Index stage = task / staging_tasks_per_stage;
    const Index part = task % staging_tasks_per_stage;
    for (Index i = 0; i < planes; ++i) {
      stage_rows(layout.planes[i], sources[stage * planes + i],
                 layout.outputs * part / staging_tasks_per_stage,
                 layout.outputs * (part + 1) / staging_tasks_per_stage,
                 stages[stage].buffer.as() + layout.planes[i].offset);
    }
  });

  for (Index i = 0; i < std::ssize(deliveries); ++i) {
    cudaStream_t lane = next_lane().stream;
    check(cudaMemcpyAsync(deliveries[i].to, stages[i].buffer.as(), layout.bytes,
                          cudaMemcpyHostToDevice, lane),
          "copying an expert to the device");
    stages[i].emptied.record(lane);
  }
  return bytes;
}

}  // namespace step5::cuda
