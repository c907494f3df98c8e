#include "common/pipeline/tensor_map.h"

#include <cudaTypedefs.h>

namespace fae {
namespace {

// Looked up at run time, so that the library loads on a machine without a driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault,
                                   nullptr);
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

cudaError_t encode_tensor_map(CUtensorMap& map, TensorView const& rows, int box_rows,
                              int box_cols) {
  static auto const encoder = find_encoder();
  if (!encoder) return cudaErrorCallRequiresNewerDriver;

  constexpr cuuint64_t kAxis = cuuint64_t(1) << kOffsetAxisBits;
  cuuint64_t const sizes[] = {cuuint64_t(rows.cols), cuuint64_t(box_rows), kAxis, kAxis};
  cuuint64_t const stride_bytes[] = {cuuint64_t(2 * rows.row_stride), 16, 16 * kAxis};
  cuuint32_t const box[] = {cuuint32_t(box_cols), cuuint32_t(box_rows), 1, 1};
  cuuint32_t const steps[] = {1, 1, 1, 1};
  CUtensorMapSwizzle const swizzle = box_cols == 64   ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : box_cols == 32 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                      : CU_TENSOR_MAP_SWIZZLE_32B;
  auto const encode = [&] {
    return encoder(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, rows.data, sizes, stride_bytes, box,
                   steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = encode();
  // The driver wants a current context, which a new thread lacks until it has set its device.
  int device;
  if (result == CUDA_ERROR_INVALID_CONTEXT && cudaGetDevice(&device) == cudaSuccess &&
      cudaSetDevice(device) == cudaSuccess) {
    result = encode();
  }
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace fae
