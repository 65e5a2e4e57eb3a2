#include "ref_cuda/memory/stream.hpp"

#include "ref_cpu/base/error.hpp"
#include "ref_cuda/kernels/kernels.hpp"

namespace step5::cuda {
namespace {

/// Longer copies are left to the driver.
constexpr Index longest_kernel_copy = mebibyte;

Index attribute_of(int device, cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, device), "asking for the device's limits");
  return value;
}

}  // namespace

// Releases cannot throw. They fail only on a broken device, which the next checked call reports.

void DestroyStream::operator()(cudaStream_t stream) const {
  cudaStreamSynchronize(stream);
  cudaStreamDestroy(stream);
}

OwnedStream new_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return OwnedStream(stream);
}

Stream::Stream(bool emulated, Index budget) : stream_(new_stream()), pool_(stream_.get(), budget) {
  int device = 0;
  check(cudaGetDevice(&device), "finding the device");
  queue_ = {stream_.get(),
            emulated,
            attribute_of(device, cudaDevAttrMultiProcessorCount),
            attribute_of(device, cudaDevAttrMaxSharedMemoryPerBlockOptin),
            !emulated && kernels::has_hopper_code(),
            [this](Index bytes) { return allocate(bytes).owner(); },
            [this] { return pool_.room(); }};
}

Memory Stream::allocate(Index bytes) const {
  if (bytes == 0) return {};
  return Memory(
      {pool_.take(bytes), [this, bytes](std::byte* owned) { pool_.give_back(owned, bytes); }});
}

Memory Stream::allocate_on_host(Index bytes) const {
  if (bytes == 0) return {};
  void* data = nullptr;
  const cudaError_t status = cudaHostAlloc(&data, bytes, cudaHostAllocMapped);
  if (status == cudaErrorMemoryAllocation) {
    throw EnvironmentError("cuda: out of host memory: {} MiB cannot be pinned",
                           ceil_div(bytes, mebibyte));
  }
  check(status, "allocating pinned memory");
  return Memory({static_cast<std::byte*>(data), [stream = stream_.get()](std::byte* owned) {
                   cudaStreamSynchronize(stream);
                   cudaFreeHost(owned);
                 }});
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
  const auto ends =
      reinterpret_cast<std::uintptr_t>(to.as()) | reinterpret_cast<std::uintptr_t>(from.as());
  if (bytes <= longest_kernel_copy && (ends | bytes) % chunk_bytes == 0) {
    return kernels::copy_chunks(queue_, from.as(), bytes, to.as());
  }
  check(cudaMemcpyAsync(to.as(), from.as(), bytes, cudaMemcpyDefault, stream_.get()),
        "copying rows");
}

void Stream::fill(const Memory& to, std::uint8_t byte, Index bytes) const {
  check(cudaMemsetAsync(to.as(), byte, bytes, stream_.get()), "filling device memory");
}

PaddedRows Stream::padded(const Memory& dense, Index rows, Index row_bytes) const {
  const Index pitch = round_up(row_bytes, chunk_bytes);
  if (pitch == row_bytes || rows == 0) return {dense, pitch};
  const Memory wider = allocate(rows * pitch);
  fill(wider, 0, rows * pitch);
  check(cudaMemcpy2DAsync(wider.as(), pitch, dense.as(), row_bytes, row_bytes, rows,
                          cudaMemcpyDefault, stream_.get()),
        "padding rows");
  return {wider, pitch};
}

}  // namespace step5::cuda
