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

/// Sizes count two-byte elements, and strides bytes.
struct Axis {
  Index size;
  Index stride;
  int box;
};

CUtensorMapSwizzle swizzle_for(cuuint32_t row_bytes) {
  if (row_bytes == box_row_bytes) return CU_TENSOR_MAP_SWIZZLE_128B;
  return row_bytes == box_row_bytes / 2 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_NONE;
}

CUtensorMap encode_map(const std::byte* data, CUtensorMapL2promotion promotion,
                       std::initializer_list<Axis> axes) {
  constexpr int most_axes = 4;
  cuuint64_t sizes[most_axes];
  cuuint64_t strides[most_axes];
  cuuint32_t box[most_axes];
  const cuuint32_t steps[most_axes] = {1, 1, 1, 1};
  int rank = 0;
  for (const Axis& axis : axes) {
    sizes[rank] = axis.size;
    strides[rank] = axis.stride;
    box[rank++] = axis.box;
  }
  CUtensorMap map;
  const CUresult status =
      map_encoder()(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, const_cast<std::byte*>(data), sizes,
                    strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_for(2 * box[0]),
                    promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(status == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue, "describing a matrix");
  return map;
}

}  // namespace

CUtensorMap box_map(Operand first, Index rows, int box_rows, Index count, Index stride,
                    int row_bytes) {
  return encode_map(first.data, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                    {{first.pitch / 2, 2, row_bytes / 2},
                     {rows, first.pitch, box_rows},
                     {count, count > 1 ? stride : rows * first.pitch, 1}});
}

CUtensorMap slab_map(Operand first, Index rows, Slabs box, Index count, Index stride) {
  // Fetching 256 bytes at a time streams a tenth slower.
  return encode_map(first.data, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                    {{box.row_bytes / 2, 2, box.row_bytes / 2},
                     {rows, first.pitch, box.rows},
                     {first.pitch / box.row_bytes, box.row_bytes, box.count},
                     {count, count > 1 ? stride : rows * first.pitch, 1}});
}

}  // namespace step5::cuda::kernels
