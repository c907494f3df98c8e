// Finds the mean of each head's keys, which the quantiser subtracts before rounding to e4m3.
//
// The keys of real models share a large vector. It adds the same amount to all scores of a row, so
// softmax ignores it, but it uses up e4m3's four significant bits. Subtracting any vector is exact
// in that sense, so the mean of a sample of the keys is enough.
#include "common/attention/rotary.cuh"
#include "common/params/quantize.h"
#include "common/ptx/sync.cuh"
#include "common/util/launch.cuh"

namespace fae {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kSamples = 128;  // their noise adds 0.4% to the keys' rounding error
static_assert(kMaxFp8HeadDim <= 32 * Channels::kCount, "a warp reads a key with one load a lane");
static_assert(kThreads == KeyMeans::kMaxCols, "each channel of the mean has its own thread");

// Called by the whole CTA.
FAE_DEVICE float cta_sum(float x, float (&of_warps)[kWarps]) {
#pragma unroll
  for (int apart = 16; apart > 0; apart /= 2) x += __shfl_xor_sync(kWholeWarp, x, apart);
  if (lane_index() == 0) of_warps[threadIdx.x / 32] = x;
  __syncthreads();
  float total = 0.f;
#pragma unroll
  for (float const of_warp : of_warps) total += of_warp;
  return total;
}

// A mean is not subtracted if it adds less than a tenth to the rounding error, or if chance could
// explain it. The results are then those of a call that never looks for a mean.
FAE_DEVICE bool is_worth_subtracting(float square_of_mean, float mean_of_squares, int samples) {
  float const variance = mean_of_squares - square_of_mean;
  return samples > 1 && square_of_mean > variance * (1.f / 8 + 8.f / samples);
}

// Empty if the index tensors are bad, which the quantiser reports.
FAE_DEVICE Span keys_of(BatchLayout const& layout, int batch) {
  return layout.k.extent_is_valid(batch) && layout.k.seqused_is_valid(batch) ? layout.k.span(batch)
                                                                             : Span{0, 0};
}

// A CTA takes one head of one sequence. A warp takes one sampled key at a time, and a lane eight of
// its channels.
template <DType kDType>
__global__ void __launch_bounds__(kThreads) key_mean(__grid_constant__ QuantizeParams const p) {
  __shared__ float sums_of_warps[kWarps][KeyMeans::kMaxCols];
  __shared__ float scratch[2][kWarps];
  pdl_wait_and_launch_dependents();
  int const batch = blockIdx.x / p.layout.k.heads, head = blockIdx.x % p.layout.k.heads;
  int const warp = threadIdx.x / 32, col = lane_index() * Channels::kCount;
  Span const keys = keys_of(p.layout, batch);
  int const samples = min(keys.len, kSamples);

  uint4 chunks[kSamples / kWarps] = {};
#pragma unroll
  for (int i = 0; i < kSamples / kWarps; ++i) {
    int const nth = i * kWarps + warp;
    int const row = keys.start + int64_t(nth) * max(keys.len, kSamples) / kSamples;
    if (nth < samples && col < p.k.from.cols) {
      chunks[i] = *reinterpret_cast<uint4 const*>(p.k.from.at(batch, row, head) + col);
    }
  }
  Channels sums = {};
  float squares = 0.f;
#pragma unroll
  for (uint4 const chunk : chunks) {
    Channels const key = Channels::from<kDType>(chunk);
#pragma unroll
    for (int c = 0; c < Channels::kCount; ++c) {
      // Through the mean, an infinity or a NaN in one key would reach every row.
      float const x = fabsf(key.v[c]) < kInfinity ? key.v[c] : 0.f;
      sums.v[c] += x;
      squares = fmaf(x, x, squares);
    }
  }
#pragma unroll
  for (int c = 0; c < Channels::kCount; ++c) sums_of_warps[warp][col + c] = sums.v[c];
  float const weight = 1.f / max(samples, 1);
  float const mean_of_squares = cta_sum(squares, scratch[0]) * weight;

  // From here on a thread has one channel.
  float mean = 0.f;
#pragma unroll
  for (auto const& of_warp : sums_of_warps) mean += of_warp[threadIdx.x] * weight;
  float const square_of_mean = cta_sum(mean * mean, scratch[1]);
  if (threadIdx.x < p.key_means.cols) {
    p.key_means.of(blockIdx.x)[threadIdx.x] = pack_pair<DType::bf16>(mean, 0.f);
  }
  if (threadIdx.x == 0) {
    p.key_means.is_used[blockIdx.x] =
        is_worth_subtracting(square_of_mean, mean_of_squares, samples);
  }
}

}  // namespace

cudaError_t launch_key_mean(QuantizeParams const& p, cudaStream_t stream) {
  int const ctas = p.layout.batch * p.layout.k.heads;
  if (ctas == 0) return cudaSuccess;
  LaunchShape const shape = {.grid = dim3(ctas), .threads = kThreads, .use_pdl = p.use_pdl};
  return p.dtype == DType::fp16 ? launch<key_mean<DType::fp16>>(shape, stream, p)
                                : launch<key_mean<DType::bf16>>(shape, stream, p);
}

}  // namespace fae
