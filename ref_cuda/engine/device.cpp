// Finding the device, and finding out how its tensor cores round.
#include "ref_cuda/engine/device.hpp"

#include <dlfcn.h>

#include <array>
#include <optional>

#include "ref_cpu/base/error.hpp"
#include "ref_cpu/formats/dot16.hpp"
#include "ref_cuda/engine/probe.hpp"
#include "ref_cuda/kernels/kernels.hpp"
#include "ref_cuda/kernels/wgmma_probe.hpp"
#include "ref_cuda/memory/tensor.hpp"

namespace step5::cuda {
namespace {

constexpr Index probe_cases = 4096;

std::string version_text(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

/// The runtime knows only which CUDA version the driver supports. The driver's own number comes
/// from its management library, where that is installed.
std::string driver_version() {
  const auto close = [](void* handle) { dlclose(handle); };
  const std::unique_ptr<void, decltype(close)> library(dlopen("libnvidia-ml.so.1", RTLD_LAZY));
  const auto succeeds = [&]<class... Args>(const char* name, Args... args) {
    void* function = library ? dlsym(library.get(), name) : nullptr;
    return function != nullptr && reinterpret_cast<int (*)(Args...)>(function)(args...) == 0;
  };
  if (succeeds("nvmlInit_v2")) {
    std::array<char, 96> text{};
    const bool known = succeeds("nvmlSystemGetDriverVersion", text.data(), unsigned{text.size()});
    succeeds("nvmlShutdown");
    if (known) return text.data();
  }
  int supported = 0;
  check(cudaDriverGetVersion(&supported), "asking for the driver's version");
  return "for CUDA " + version_text(supported);
}

void require_device() {
  const std::string reason = unavailable_reason();
  if (!reason.empty()) throw EnvironmentError("the cuda back end cannot run: {}", reason);
}

/// Without a form, by mma.sync or its emulation.
std::vector<float> run_steps(const Stream& stream, std::optional<kernels::WgmmaForm> form,
                             std::span<const float> acc, std::span<const float> a,
                             std::span<const float> b) {
  const auto to_device = [&](std::span<const float> values, Index width, DType type) {
    Rows rows(position_range(0, std::ssize(acc)), width);
    if (values.size() != rows.values().size()) {
      throw InputError("dot16: {} operands, expected {}", values.size(), rows.values().size());
    }
    std::ranges::copy(values, rows.values().begin());
    return upload(stream, rows, type);
  };
  const Tensor sums = to_device(acc, 1, DType::f32);
  const Tensor left = to_device(a, dot16_width, DType::bf16);
  const Tensor right = to_device(b, dot16_width, DType::bf16);
  const Tensor y = allocate(stream, sums.places, 1, DType::f32);
  if (form) {
    kernels::wgmma_steps(stream.queue(), *form, sums.f32(), left.bf16(), right.bf16(), y.rows(),
                         y.f32());
  } else {
    kernels::dot16_steps(stream.queue(), sums.f32(), left.bf16(), right.bf16(), y.rows(), y.f32());
  }
  const Rows results = download(stream, y);
  return {results.values().begin(), results.values().end()};
}

bool tensor_cores_match() {
  static const bool match = probe_mismatches(probe_cases) == 0;
  return match;
}

}  // namespace

Index probe_mismatches(Index count) {
  using enum kernels::WgmmaForm;
  const Stream stream(false);
  const auto mismatches = [&](std::optional<kernels::WgmmaForm> form, const Dot16Cases& cases) {
    return cases.mismatches(run_steps(stream, form, cases.acc, cases.a, cases.b));
  };
  const Dot16Cases cases = hard_dot16_cases(count);
  const Index of_warps = mismatches(std::nullopt, cases);
  if (!stream.queue().hopper) return of_warps;
  return of_warps + mismatches(shared, cases) + mismatches(registers, cases) +
         mismatches(fp16_registers, hard_e4m3_cases(count));
}

std::string unavailable_reason() {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) return "no NVIDIA driver";
  int devices = 0;
  cudaError_t status = cudaGetDeviceCount(&devices);
  if (status == cudaSuccess) status = kernels::find_device_code();
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

Device describe_device() {
  require_device();
  int device = 0;
  int runtime = 0;
  cudaDeviceProp properties{};
  check(cudaGetDevice(&device), "finding the device");
  check(cudaGetDeviceProperties(&properties, device), "asking for the device's name");
  check(cudaRuntimeGetVersion(&runtime), "asking for the runtime's version");
  return {properties.name, driver_version(), version_text(runtime), tensor_cores_match()};
}

bool needs_emulation(Dot16 mode) {
  require_device();
  return mode == Dot16::emulated || !tensor_cores_match();
}

std::vector<float> dot16_steps(Dot16 mode, std::span<const float> acc, std::span<const float> a,
                               std::span<const float> b) {
  return run_steps(Stream(needs_emulation(mode)), std::nullopt, acc, a, b);
}

}  // namespace step5::cuda
