#include "ref_cuda/bench/stopwatch.hpp"
#include "ref_cuda/timings.hpp"

namespace step5::cuda {

double pinned_bytes_per_second() {
  constexpr Index bytes = 512 * mebibyte;
  const Stream stream(false);
  const Memory host = stream.allocate_on_host(bytes);
  const Memory device = drawn(stream, "link", DType::f32, bytes / size_of(DType::f32));
  stream.copy(host, device, bytes);
  return bytes / device_seconds(stream, [&] { stream.copy(device, host, bytes); });
}

Index device_bytes_in_use() {
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "asking for the device's memory");
  return static_cast<Index>(total - free);
}

}  // namespace step5::cuda
