#include <cmath>

#include "ref_cuda/bench/cublas.hpp"
#include "ref_cuda/bench/stopwatch.hpp"
#include "ref_cuda/engine/device.hpp"
#include "ref_cuda/timings.hpp"

namespace step5::cuda {
namespace {

double copy_rate(const Stream& stream) {
  constexpr Index bytes = Index{1} << 30;
  const Memory from = drawn(stream, "copied", DType::bf16, bytes / size_of(DType::bf16));
  const Memory to = stream.allocate(bytes);
  return 2.0 * bytes / device_seconds(stream, [&] { stream.copy(to, from, bytes); });
}

double cublas_rate(const Stream& stream) {
  const Cublas cublas(stream);
  if (!cublas) return NAN;
  constexpr Index rows = 4096;
  constexpr Index inputs = 4096;
  constexpr Index outputs = 13824;
  const Memory x = drawn(stream, "x", DType::bf16, rows * inputs);
  const Memory w = drawn(stream, "w", DType::bf16, outputs * inputs);
  const Memory y = stream.allocate(rows * outputs * size_of(DType::bf16));
  return 2.0 * rows * inputs * outputs / device_seconds(stream, [&] {
           cublas.linear(x.as<Bf16>(), w.as<Bf16>(), rows, inputs, outputs, y.as<Bf16>());
         });
}

}  // namespace

Ceilings measure_ceilings() {
  const Stream stream(needs_emulation(Dot16::probed));
  return {copy_rate(stream), cublas_rate(stream)};
}

}  // namespace step5::cuda
