#include "ref_cuda/bench/cublas.hpp"

#include <dlfcn.h>
#include <library_types.h>

#include "ref_cpu/base/error.hpp"

namespace step5::cuda {
namespace {

/// What NVIDIA recommends for Hopper.
constexpr std::size_t cublas_workspace_bytes = std::size_t{32} << 20;

// From cublas_api.h, which a toolkit need not have.
constexpr int plain = 0;
constexpr int transposed = 1;
constexpr int compute_in_fp32 = 68;
constexpr int default_algorithm = -1;

/// Never closed, since it registers device code.
void* cublas_library() {
  static void* const library =
      dlopen(fmt::format("libcublas.so.{}", CUDART_VERSION / 1000).c_str(), RTLD_LAZY);
  return library;
}

template <class... Arguments>
bool cublas_succeeds(const char* name, Arguments... arguments) {
  void* function = dlsym(cublas_library(), name);
  return function != nullptr &&
         reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
}

template <class... Arguments>
void call_cublas(const char* name, Arguments... arguments) {
  if (!cublas_succeeds(name, arguments...)) throw EnvironmentError("cuda: {} failed", name);
}

}  // namespace

Cublas::Cublas(const Stream& stream) {
  if (cublas_library() == nullptr) return;
  void* handle = nullptr;
  call_cublas("cublasCreate_v2", &handle);
  handle_.reset(handle, [](void* owned) { cublas_succeeds("cublasDestroy_v2", owned); });
  workspace_ = stream.allocate(cublas_workspace_bytes);
  call_cublas("cublasSetStream_v2", handle, stream.queue().stream);
  call_cublas("cublasSetWorkspace_v2", handle, workspace_.as(), cublas_workspace_bytes);
}

void Cublas::linear(const Bf16* x, const Bf16* w, Index rows, Index inputs, Index outputs,
                    Bf16* y) const {
  const float one = 1;
  const float zero = 0;
  const int m = static_cast<int>(outputs);
  const int k = static_cast<int>(inputs);
  call_cublas("cublasGemmEx", handle_.get(), transposed, plain, m, static_cast<int>(rows), k, &one,
              w, CUDA_R_16BF, k, x, CUDA_R_16BF, k, &zero, y, CUDA_R_16BF, m, compute_in_fp32,
              default_algorithm);
}

}  // namespace step5::cuda
