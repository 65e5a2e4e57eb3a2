#include "ref_cuda/memory/courier.hpp"

#include <unistd.h>

#include <cstring>
#include <fstream>
#include <map>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/parallel.hpp"

namespace step5::cuda {
namespace {

/// The threads fill a few stages at once while the copy engine empties the others.
constexpr Index stages_at_once = 4;
constexpr std::size_t ring_stages = 6 * stages_at_once;
constexpr Index staging_tasks_per_stage = 16;

/// The process's shared, read-only file mappings, as end by start. Only whole ones are pinned,
/// since the driver refuses any copy that begins in pinned memory and ends outside it.
std::map<std::uintptr_t, std::uintptr_t> file_mappings() {
  std::map<std::uintptr_t, std::uintptr_t> mappings;
  std::ifstream listing("/proc/self/maps");
  std::uintptr_t start = 0;
  std::uintptr_t end = 0;
  char dash = 0;
  std::string rest;
  while (listing >> std::hex >> start >> dash >> end && std::getline(listing, rest)) {
    if (rest.starts_with(" r--s")) mappings[start] = end;
  }
  return mappings;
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
  if (obstacle.empty()) {
    // Later the host never looks at them, and a look would hold up the next copy.
    for (const MatrixLayout& layout : layouts) {
      parallel_for(layout.count, [&](Index matrix) { require_sound_scales(layout, matrix); });
    }
    return;
  }
  pinned_.clear();
  if (transfer == Transfer::pinned) {
    throw EnvironmentError("cuda: the experts cannot be pinned: {}", obstacle);
  }
}

std::string Courier::pin(std::span<const MatrixLayout> layouts, Index most_bytes) {
  const auto mappings = file_mappings();
  std::map<std::uintptr_t, std::uintptr_t> shards;
  for (const MatrixLayout& layout : layouts) {
    for (const Plane& plane : layout.planes) {
      const auto address = reinterpret_cast<std::uintptr_t>(plane.read(0, 1).data);
      auto found = mappings.upper_bound(address);
      if (found == mappings.begin() || address >= (--found)->second) {
        return fmt::format("{} is not mapped from a file", plane.stored.spec.name);
      }
      shards.insert(*found);
    }
  }
  for (const auto& [start, end] : shards) most_bytes -= static_cast<Index>(end - start);
  if (most_bytes < 0) return "they are too large";

  for (const auto& [start, end] : shards) {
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
    if (part == 0) require_sound_scales(layout, deliveries[stage].matrix);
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
