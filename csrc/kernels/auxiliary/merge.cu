// The kernel of fae_merge: combines results of attention over disjoint sets of keys, each weighted
// by its lse, into the result over all of them.
//
// A warp takes one head of one query. A lane takes a chunk of four columns at a time, and reads it
// in every part before it writes it, because the merged result may be one of the parts.
#include <algorithm>

#include "common/attention/softmax_state.cuh"
#include "common/params/auxiliary.h"
#include "common/util/launch.cuh"

namespace fae {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kMaxCtas = 8192;

template <DType kDType>
FAE_DEVICE float4 widen(uint2 words) {
  float2 const low = unpack_pair<kDType>(words.x);
  float2 const high = unpack_pair<kDType>(words.y);
  return {low.x, low.y, high.x, high.y};
}

template <DType kDType>
FAE_DEVICE uint2 narrow(float4 values) {
  return {pack_pair<kDType>(values.x, values.y), pack_pair<kDType>(values.z, values.w)};
}

FAE_DEVICE float4 load_chunk(char const* row, int chunk, int dtype) {
  if (dtype == FAE_FLOAT32) return reinterpret_cast<float4 const*>(row)[chunk];
  uint2 const words = reinterpret_cast<uint2 const*>(row)[chunk];
  return dtype == FAE_FLOAT16 ? widen<DType::fp16>(words) : widen<DType::bf16>(words);
}

FAE_DEVICE void store_chunk(char* row, int chunk, int dtype, float4 values) {
  if (dtype == FAE_FLOAT32) {
    reinterpret_cast<float4*>(row)[chunk] = values;
  } else {
    reinterpret_cast<uint2*>(row)[chunk] =
        dtype == FAE_FLOAT16 ? narrow<DType::fp16>(values) : narrow<DType::bf16>(values);
  }
}

FAE_DEVICE void merge_row(MergeParams const& params, int batch, int row, int head) {
  Partial total;
  for (int chunk = lane_index(); chunk < params.cols / 4; chunk += 32) {
    total = {};
    for (int index = 0; index < params.count; ++index) {
      Result const& part = params.parts[index];
      float4 const out = load_chunk(&part.out(batch, row, head), chunk, params.part_dtype);
      total = combined({total, {SoftmaxState::of_lse(part.lse(batch, head, row)), out}}, kLog2E);
    }
    store_chunk(&params.merged.out(batch, row, head), chunk, params.merged_dtype, total.out);
  }
  __syncwarp();  // the other lanes may still be reading the lse that this overwrites
  if (params.merged.lse && lane_index() == 0) {
    params.merged.lse(batch, head, row) = total.state.lse(1.f);
  }
}

__global__ void __launch_bounds__(kThreads) merge(__grid_constant__ MergeParams const params) {
  int64_t const count = int64_t(params.batch) * params.rows * params.heads;
  int const first = blockIdx.x * kWarps + threadIdx.x / 32;
  for (int64_t index = first; index < count; index += gridDim.x * kWarps) {
    int64_t const token = index / params.heads;
    merge_row(params, token / params.rows, token % params.rows, index % params.heads);
  }
}

}  // namespace

cudaError_t launch_merge(MergeParams const& params, cudaStream_t stream) {
  int64_t const count = int64_t(params.batch) * params.rows * params.heads;
  if (count == 0) return cudaSuccess;
  int const ctas = std::min<int64_t>((count + kWarps - 1) / kWarps, kMaxCtas);
  return launch<merge>({.grid = dim3(ctas), .threads = kThreads}, stream, params);
}

}  // namespace fae
