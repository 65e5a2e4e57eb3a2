#include "ref_cuda/memory/courier.hpp"

#include <unistd.h>

#include <cstring>
#include <fstream>
#include <map>
#include <set>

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

/// Copies from pinned memory. One by one they would leave the link idle for a tenth of the time.
/// initcheck does not see what a batch writes, so the staging ring does without.
class CopyBatch {
 public:
  void add(std::byte* to, std::span<const std::byte> from) {
    to_.push_back(to);
    from_.push_back(from.data());
    sizes_.push_back(from.size());
  }

  void start(cudaStream_t stream) const {
    constexpr const char* action = "copying experts to the device";
#if CUDART_VERSION >= 13000
    cudaMemcpyAttributes attributes{};
    attributes.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
    std::size_t first = 0;
    check(cudaMemcpyBatchAsync(to_.data(), from_.data(), sizes_.data(), sizes_.size(), &attributes,
                               &first, 1, stream),
          action);
#else
    for (std::size_t i = 0; i < sizes_.size(); ++i) {
      check(cudaMemcpyAsync(to_[i], from_[i], sizes_[i], cudaMemcpyHostToDevice, stream), action);
    }
#endif
  }

 private:
  std::vector<void*> to_;
  std::vector<const void*> from_;
  std::vector<std::size_t> sizes_;
};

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
    std::set<const std::byte*> seen;  // stacks may share their bytes
    for (const MatrixLayout& layout : layouts) {
      if (!seen.insert(layout.planes.back().read(0, 1).data).second) continue;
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

void Courier::wait_for(const Event& event) { event.hold_back(copies_.get()); }

Index Courier::deliver(const MatrixLayout& layout, std::span<const Delivery> deliveries) {
  Index bytes = 0;
  if (is_pinned() || is_drawn(layout)) {
    bytes = deliver_directly(layout, deliveries);
  } else {
    for (Index done = 0; done < std::ssize(deliveries); done += stages_at_once) {
      const Index count = std::min(stages_at_once, std::ssize(deliveries) - done);
      bytes += deliver_through_ring(layout, deliveries.subspan(done, count));
    }
  }
  delivered_.record(copies_.get());
  delivered_.hold_back(stream_.queue().stream);
  return bytes;
}

Index Courier::deliver_directly(const MatrixLayout& layout, std::span<const Delivery> deliveries) {
  const auto is_padded = [](const Plane& plane) { return plane.pitch != plane.row_bytes; };
  Index bytes = 0;
  if (is_drawn(layout) || std::ranges::any_of(layout.planes, is_padded)) {
    for (const auto [matrix, to] : deliveries)
      bytes += load_matrix({copies_.get()}, layout, matrix, to);
    return bytes;
  }
  CopyBatch batch;
  for (const auto [matrix, to] : deliveries) {
    for (const Plane& plane : layout.planes) {
      const Matrix rows = plane.read(matrix * layout.outputs, layout.outputs);
      batch.add(to + plane.offset, rows.bytes());
      bytes += std::ssize(rows.bytes());
    }
  }
  batch.start(copies_.get());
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
    check(cudaMemcpyAsync(deliveries[i].to, stages[i].buffer.as(), layout.bytes,
                          cudaMemcpyHostToDevice, copies_.get()),
          "copying an expert to the device");
    stages[i].emptied.record(copies_.get());
  }
  return bytes;
}

}  // namespace step5::cuda
