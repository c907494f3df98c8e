// The one simulated GPU, and its driver: contexts, and the encoder of tensor maps.
#include <cuda.h>

#include <cstring>
#include <map>

#include "machine/tensor_map.h"
#include "runtime/state.h"

namespace sim {
namespace {

Type element_of(CUtensorMapDataType type) {
  // In the order of the enumeration.
  constexpr char const* kNames[] = {"u8",  "u16", "u32", "s32", "u64",
                                    "s64", "f16", "f32", "f64", "bf16"};
  if (size_t(type) >= std::size(kNames)) SIM_FAIL("tensor maps of type %d are not simulated", type);
  return *type_named(kNames[type]);
}

void require(bool holds, char const* rule) {
  if (!holds) SIM_FAIL("cuTensorMapEncodeTiled refuses the map: %s", rule);
}

CUresult encode_tiled(CUtensorMap* result, CUtensorMapDataType type, cuuint32_t rank, void* base,
                      cuuint64_t const* sizes, cuuint64_t const* stride_bytes,
                      cuuint32_t const* box, cuuint32_t const* steps,
                      CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                      CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  cudaError_t const error = guarded(cudaErrorInvalidValue, [&] {
    require(u64(result) % 64 == 0, "the map must be aligned to 64 bytes");
    require(1 <= rank && rank <= TensorMap::kMaxRank, "the rank must be 1 to 5");
    require(base && u64(base) % 16 == 0, "the address must be aligned to 16 bytes, and not null");
    require(interleave == CU_TENSOR_MAP_INTERLEAVE_NONE, "interleaving is not simulated");
    require(swizzle <= CU_TENSOR_MAP_SWIZZLE_128B, "this swizzle is not simulated");
    TensorMap map = {.magic = TensorMap::kMagic,
                     .base = u64(base),
                     .element = element_of(type),
                     .swizzle_bytes = 16u << swizzle,
                     .rank = rank,
                     .fills_with_nan = fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE};
    require(!map.fills_with_nan || map.element.is_float(), "only floats can be filled with NaN");
    for (u32 axis = 0; axis < rank; ++axis) {
      require(1 <= sizes[axis] && sizes[axis] <= u64(1) << 32, "sizes must be 1 to 2^32");
      require(1 <= box[axis] && box[axis] <= 256, "the box's sizes must be 1 to 256");
      require(steps[axis] == 1, "element strides other than 1 are not simulated");
      map.last_index[axis] = sizes[axis] - 1;
      map.box[axis] = box[axis];
      if (axis == 0) continue;
      u64 const stride = map.stride_bytes[axis] = stride_bytes[axis - 1];
      require(stride % 16 == 0 && stride < u64(1) << 40,
              "strides must be multiples of 16 bytes, and below 2^40");
    }
    u32 const row_bytes = box[0] * map.element.bytes();
    require(row_bytes % 16 == 0, "the box's rows must be multiples of 16 bytes");
    require(swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || row_bytes <= map.swizzle_bytes,
            "the box's rows must not be wider than the swizzle");
    std::memcpy(result, &map, sizeof(map));
  });
  return error ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

// Contexts differ only in their kernels' attributes. A CUcontext holds the id, and all threads
// share the current one.

CUresult create_context(CUcontext* context, unsigned, CUdevice) {
  state().context = ++state().contexts_made;
  *context = reinterpret_cast<CUcontext>(state().context);
  return CUDA_SUCCESS;
}

CUresult get_context(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(state().context);
  return CUDA_SUCCESS;
}

CUresult set_context(CUcontext context) {
  state().context = u64(context);
  return CUDA_SUCCESS;
}

CUresult get_context_id(CUcontext context, unsigned long long* id) {
  *id = context ? u64(context) : state().context;
  return CUDA_SUCCESS;
}

void* driver_function(std::string_view name) {
  static std::map<std::string_view, void*> const functions = {
      {"cuCtxCreate", reinterpret_cast<void*>(create_context)},
      {"cuCtxGetCurrent", reinterpret_cast<void*>(get_context)},
      {"cuCtxSetCurrent", reinterpret_cast<void*>(set_context)},
      {"cuCtxGetId", reinterpret_cast<void*>(get_context_id)},
      {"cuTensorMapEncodeTiled", reinterpret_cast<void*>(encode_tiled)}};
  return functions.contains(name) ? functions.at(name) : nullptr;
}

int value_of(cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      return state().settings.capability / 10;
    case cudaDevAttrComputeCapabilityMinor:
      return state().settings.capability % 10;
    case cudaDevAttrMultiProcessorCount:
      return state().settings.sm_count;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return kMaxSharedBytesPerBlock;
    default:
      SIM_FAIL("device attribute %d is not simulated", attribute);
  }
}

}  // namespace
}  // namespace sim

using namespace sim;

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return device == 0 ? cudaSuccess : note_error(cudaErrorInvalidDevice);
}

cudaError_t cudaDeviceReset() {
  state().context = ++state().contexts_made;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return guarded(cudaErrorInvalidValue, [&] { *value = value_of(attribute); });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  std::strcpy(properties->name, "The simulated GPU");
  properties->major = value_of(cudaDevAttrComputeCapabilityMajor);
  properties->minor = value_of(cudaDevAttrComputeCapabilityMinor);
  properties->multiProcessorCount = value_of(cudaDevAttrMultiProcessorCount);
  properties->sharedMemPerBlockOptin = value_of(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(char const* symbol, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = driver_function(symbol);
  if (status)
    *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

}  // extern "C"
