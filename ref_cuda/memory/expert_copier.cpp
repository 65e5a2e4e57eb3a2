#include "ref_cuda/memory/expert_copier.hpp"

#include <unistd.h>

#include <fstream>
#include <map>
#include <set>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/base/parallel.hpp"

namespace step5::cuda {
namespace {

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
    if (sizes_.empty()) return;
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

}  // namespace

ExpertCopier::ExpertCopier(const Stream& stream, StagingRing& ring,
                           std::span<const MatrixLayout> layouts, Transfer transfer)
    : stream_(stream), ring_(ring) {
  for (const MatrixLayout& layout : layouts) ring_.widen_to(layout.bytes);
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

std::string ExpertCopier::pin(std::span<const MatrixLayout> layouts, Index most_bytes) {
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

void ExpertCopier::wait_for(const Event& event) { event.hold_back(copies_.get()); }

void ExpertCopier::deliver(std::span<const Delivery> deliveries, SideWork& meanwhile,
                           const std::function<void()>& use) {
  if (deliveries.empty()) return meanwhile.do_beside(use);
  const auto then = [&] {
    delivered_.record(copies_.get());
    delivered_.hold_back(stream_.queue().stream);
    use();
  };
  if (!is_pinned() && !is_drawn(*deliveries.front().layout))
    return ring_.send(deliveries, copies_.get(), meanwhile, then);
  meanwhile.do_beside([&] {
    deliver_directly(deliveries);
    then();
  });
}

void ExpertCopier::deliver_directly(std::span<const Delivery> deliveries) {
  CopyBatch batch;
  for (const auto [layout, matrix, to] : deliveries) {
    if (is_drawn(*layout) || std::ranges::any_of(layout->planes, &Plane::is_padded)) {
      load_matrix({copies_.get()}, *layout, matrix, to);
      continue;
    }
    for (const Plane& plane : layout->planes) {
      batch.add(to + plane.offset, plane.read(matrix * layout->outputs, layout->outputs).bytes());
    }
  }
  batch.start(copies_.get());
}

}  // namespace step5::cuda
