#include "ref_cuda/kernels/types.hpp"

#include "ref_cpu/base/error.hpp"

namespace step5::cuda {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  throw EnvironmentError("cuda: {} failed: {}", action, cudaGetErrorString(status));
}

}  // namespace step5::cuda
