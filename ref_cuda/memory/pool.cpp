#include "ref_cuda/memory/pool.hpp"

#include "ref_cpu/base/error.hpp"

namespace step5::cuda {
namespace {

constexpr Index largest_spare = 4 * mebibyte;
constexpr Index most_spare_bytes = 32 * mebibyte;

}  // namespace

Index free_device_bytes() {
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "asking for the device's memory");
  return static_cast<Index>(free);
}

Pool::Pool(cudaStream_t stream, Index budget) : stream_(stream), budget_(budget) {
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  check(cudaGetDevice(&properties.location.id), "finding the device");
  cudaMemPool_t pool = nullptr;
  check(cudaMemPoolCreate(&pool, &properties), "creating a memory pool");
  pool_.reset(pool);
  // The pool keeps what is freed, so that a warm pass never waits for the driver.
  auto kept = static_cast<std::uint64_t>(budget);
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept),
        "setting up the memory pool");
}

// Releases cannot throw. They fail only on a broken device, which the next checked call reports.

Pool::~Pool() {
  free_spares();
  cudaStreamSynchronize(stream_);
}

void Pool::free_spares() {
  for (const auto& [bytes, blocks] : spares_) {
    for (std::byte* block : blocks) cudaFreeAsync(block, stream_);
  }
  spares_.clear();
  spare_bytes_ = 0;
}

void Pool::give_back(std::byte* block, Index bytes) {
  taken_ -= bytes;
  if (bytes > largest_spare) {
    cudaFreeAsync(block, stream_);
    return;
  }
  spares_[bytes].push_back(block);
  spare_bytes_ += bytes;
  if (spare_bytes_ > most_spare_bytes) free_spares();
}

std::byte* Pool::take(Index bytes) {
  if (bytes > room()) {
    throw EnvironmentError(
        "cuda: out of device memory: {} MiB more are needed, {} of the budget's {} MiB are left",
        ceil_div(bytes, mebibyte), room() / mebibyte, budget_ / mebibyte);
  }
  void* block = nullptr;
  if (const auto found = spares_.find(bytes); found != spares_.end() && !found->second.empty()) {
    block = found->second.back();
    found->second.pop_back();
    spare_bytes_ -= bytes;
  } else {
    if (bytes > room() - spare_bytes_) free_spares();
    const cudaError_t status = cudaMallocFromPoolAsync(&block, bytes, pool_.get(), stream_);
    if (status == cudaErrorMemoryAllocation) {
      throw EnvironmentError("cuda: out of device memory: {} MiB more are needed, {} MiB are free",
                             ceil_div(bytes, mebibyte), free_device_bytes() / mebibyte);
    }
    check(status, "allocating device memory");
  }
  taken_ += bytes;
  return static_cast<std::byte*>(block);
}

Index Pool::peak_bytes() const {
  std::uint64_t bytes = 0;
  check(cudaMemPoolGetAttribute(pool_.get(), cudaMemPoolAttrReservedMemHigh, &bytes),
        "asking for the memory pool's size");
  return static_cast<Index>(bytes);
}

}  // namespace step5::cuda
