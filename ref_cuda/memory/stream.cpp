#include "ref_cuda/memory/stream.hpp"

#include <limits>

#include "ref_cpu/base/error.hpp"
#include "ref_cuda/kernels/kernels.hpp"

namespace step5::cuda {
namespace {

constexpr Index mebibyte = 1 << 20;

Index attribute_of(int device, cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, device), "asking for the device's limits");
  return value;
}

[[noreturn]] void refuse_memory(Index bytes) {
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "asking for the device's memory");
  throw EnvironmentError(
      "cuda: out of device memory: {} MiB more are needed, {} of {} MiB are free",
      ceil_div(bytes, mebibyte), free / mebibyte, total / mebibyte);
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  throw EnvironmentError("cuda: {} failed: {}", action, cudaGetErrorString(status));
}

// Releases cannot throw. They fail only on a broken device, which the next checked call reports.

void Stream::Destroy::operator()(cudaStream_t stream) const {
  cudaStreamSynchronize(stream);
  cudaStreamDestroy(stream);
}

void Stream::Destroy::operator()(cudaMemPool_t pool) const { cudaMemPoolDestroy(pool); }

Stream::Stream(bool emulated) {
  int device = 0;
  check(cudaGetDevice(&device), "finding the device");

  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location = {cudaMemLocationTypeDevice, device};
  cudaMemPool_t pool = nullptr;
  check(cudaMemPoolCreate(&pool, &properties), "creating a memory pool");
  pool_.reset(pool);
  // The pool keeps what is freed, so that a warm pass never waits for the driver.
  std::uint64_t kept = std::numeric_limits<std::uint64_t>::max();
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept),
        "setting up the memory pool");

  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  stream_.reset(stream);
  queue_ = {stream,
            emulated,
            attribute_of(device, cudaDevAttrMultiProcessorCount),
            attribute_of(device, cudaDevAttrMaxSharedMemoryPerBlockOptin),
            !emulated && kernels::has_hopper_code(),
            [this](Index bytes) { return allocate(bytes).owner(); }};
}

Memory Stream::allocate(Index bytes) const {
  if (bytes == 0) return {};
  void* data = nullptr;
  const cudaError_t status = cudaMallocFromPoolAsync(&data, bytes, pool_.get(), stream_.get());
  if (status == cudaErrorMemoryAllocation) refuse_memory(bytes);
  check(status, "allocating device memory");
  return Memory({static_cast<std::byte*>(data),
                 [stream = stream_.get()](std::byte* owned) { cudaFreeAsync(owned, stream); }});
}

void Stream::write(const Memory& to, std::span<const std::byte> bytes) const {
  if (bytes.empty()) return;
  check(cudaMemcpyAsync(to.as(), bytes.data(), bytes.size(), cudaMemcpyHostToDevice, stream_.get()),
        "copying to the device");
}

void Stream::read(const Memory& from, std::span<std::byte> bytes) const {
  if (bytes.empty()) return;
  check(
      cudaMemcpyAsync(bytes.data(), from.as(), bytes.size(), cudaMemcpyDeviceToHost, stream_.get()),
      "copying from the device");
  wait();
}

void Stream::wait() const { check(cudaStreamSynchronize(stream_.get()), "waiting for the device"); }

void Stream::copy(const Memory& to, const Memory& from, Index bytes) const {
  if (bytes == 0) return;
  check(cudaMemcpyAsync(to.as(), from.as(), bytes, cudaMemcpyDeviceToDevice, stream_.get()),
        "copying on the device");
}

void Stream::fill(const Memory& to, std::uint8_t byte, Index bytes) const {
  check(cudaMemsetAsync(to.as(), byte, bytes, stream_.get()), "filling device memory");
}

PaddedRows Stream::padded(const Memory& dense, Index rows, Index row_bytes) const {
  const Index pitch = ceil_div(row_bytes, chunk_bytes) * chunk_bytes;
  if (pitch == row_bytes || rows == 0) return {dense, pitch};
  const Memory wider = allocate(rows * pitch);
  fill(wider, 0, rows * pitch);
  check(cudaMemcpy2DAsync(wider.as(), pitch, dense.as(), row_bytes, row_bytes, rows,
                          cudaMemcpyDeviceToDevice, stream_.get()),
        "padding rows");
  return {wider, pitch};
}

}  // namespace step5::cuda
