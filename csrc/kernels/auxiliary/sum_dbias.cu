// The second pass of a dbias kernel whose terms were split among CTAs. It adds their fp32 partials
// in a fixed order, which makes the result deterministic, and stores dbias.
#include "common/attention/dbias_store.cuh"
#include "common/params/auxiliary.h"
#include "common/ptx/sync.cuh"
#include "common/util/launch.cuh"

namespace fae {
namespace {

constexpr int kThreads = 256;
constexpr int kVectorCols = DbiasTarget::kPartialRowMultiple;
static_assert(kVectorCols * sizeof(float) == sizeof(float4));

// Many splits mean few sums, so several neighbouring lanes then share each vector of them.
int lanes_per_vector(int splits) {
  constexpr int kLoadsPerLane = 8;
  return std::bit_ceil(unsigned(min(ceil_div(splits, kLoadsPerLane), 32)));
}

FAE_PORTABLE int vectors_per_split(BiasGradient const& dbias) {
  return int(dbias.target.split_bytes / sizeof(float4));
}

template <DType kDType>
FAE_DEVICE void store_vector(BiasGradient const& dbias, bool is_fp32, int vector,
                             float const (&sums)[kVectorCols]) {
  auto const [batch, heads, rows, cols] = dbias.sizes;
  int const vectors_per_row = ceil_div(cols, kVectorCols);
  int const row = floor_div(vector, vectors_per_row);
  int const head = floor_div(row, rows);
  int const col = (vector - row * vectors_per_row) * kVectorCols;
  char* const first = &dbias.bytes(head / heads, head % heads, row - head * rows, col);
#pragma unroll
  for (int i = 0; i < kVectorCols; ++i) {
    if (col + i < cols) {
      dbias::store_value<kDType>(first + i * dbias.bytes.strides[3], sums[i], is_fp32);
    }
  }
}

template <DType kDType>
__global__ void __launch_bounds__(kThreads)
    sum_dbias(__grid_constant__ BiasGradient const dbias, bool is_fp32, int lanes) {
  int const vectors = vectors_per_split(dbias);
  int const vector = floor_div(blockIdx.x * kThreads + threadIdx.x, lanes);
  int const first_split = threadIdx.x & (lanes - 1);
  int const splits = vector < vectors ? dbias.schedule.splits : 0;
  auto const* const partials = reinterpret_cast<float4 const*>(dbias.target.bytes.data);
  pdl_wait_and_launch_dependents();

  float sums[kVectorCols] = {};
#pragma unroll 4
  for (int split = first_split; split < splits; split += lanes) {
    float4 const part = partials[split * vectors + vector];
    sums[0] += part.x;
    sums[1] += part.y;
    sums[2] += part.z;
    sums[3] += part.w;
  }
  for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
  }
  if (vector < vectors && first_split == 0) store_vector<kDType>(dbias, is_fp32, vector, sums);
}

}  // namespace

cudaError_t launch_sum_dbias(BackwardParams const& params, cudaStream_t stream) {
  BiasGradient const& dbias = params.dbias;
  if (dbias.schedule.splits == 1) return cudaSuccess;
  int const lanes = lanes_per_vector(dbias.schedule.splits);
  LaunchShape const shape = {.grid = dim3(ceil_div(vectors_per_split(dbias) * lanes, kThreads)),
                             .threads = kThreads,
                             .use_pdl = params.use_pdl};
  bool const is_fp32 = params.bias.is_fp32;
  return params.dtype == DType::fp16
             ? launch<sum_dbias<DType::fp16>>(shape, stream, dbias, is_fp32, lanes)
             : launch<sum_dbias<DType::bf16>>(shape, stream, dbias, is_fp32, lanes);
}

}  // namespace fae
