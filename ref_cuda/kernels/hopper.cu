#include <cudaTypedefs.h>

#include "ref_cuda/kernels/hopper.cuh"

namespace step5::cuda::kernels {
namespace {

/// Looked up at run time, so that the program starts on a machine without a driver.
PFN_cuTensorMapEncodeTiled_v12000 map_encoder() {
  static void* const function = [] {
    void* found = nullptr;
#if CUDART_VERSION >= 12050
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, 0),
          "finding the driver's tensor maps");
#else
    check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &found, 0),
          "finding the driver's tensor maps");
#endif
    if (found == nullptr) check(cudaErrorSymbolNotFound, "finding the driver's tensor maps");
    return found;
  }();
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

CUtensorMap box_map(Operand first, Index rows, int box_rows, Index count, Index stride) {
  const auto size = [](Index value) { return static_cast<cuuint64_t>(value); };
  const cuuint64_t sizes[] = {size(first.pitch / 2), size(rows), size(count)};
  const cuuint64_t strides[] = {size(first.pitch), size(count > 1 ? stride : rows * first.pitch)};
  const cuuint32_t box[] = {box_row_bytes / 2, static_cast<cuuint32_t>(box_rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status = map_encoder()(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, const_cast<std::byte*>(first.data), sizes, strides,
      box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(status == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue, "describing a matrix");
  return map;
}

}  // namespace step5::cuda::kernels
