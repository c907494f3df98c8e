// The pass before a backward kernel: delta = sum(dout * out) - dlse for every row, and zeros in
// everything that the kernel adds to. It needs no geometry, as the delta of an unused row is never
// read.
#include "common/fragment.cuh"
#include "common/launch.cuh"
#include "common/passes.h"
#include "common/sync.cuh"

namespace fae {
namespace {

constexpr int kThreads = 256;
constexpr int kLanesPerRow = 8;  // 16 bytes each: a whole cache line
constexpr int kRowsPerBlock = kThreads / kLanesPerRow;
constexpr int kMaxChunksPerLane = 256 / 8 / kLanesPerRow;

template <DType kDType>
FAE_DEVICE float dot(uint4 a, uint4 b) {
  uint32_t const a_words[] = {a.x, a.y, a.z, a.w};
  uint32_t const b_words[] = {b.x, b.y, b.z, b.w};
  float sum = 0.f;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float2 const x = unpack_pair<kDType>(a_words[i]);
    float2 const y = unpack_pair<kDType>(b_words[i]);
    sum = fmaf(x.x, y.x, fmaf(x.y, y.y, sum));
  }
  return sum;
}

// Each block zeroes its own run of `count` values.
template <class T>
FAE_DEVICE void zero_share(T* values, int64_t count, int share) {
  int64_t const begin = int64_t(blockIdx.x) * share;
  for (int i = threadIdx.x; i < share && begin + i < count; i += kThreads) values[begin + i] = {};
}

struct Shares {
  int row_blocks;  // per batch entry and head
  int dq_vectors;
  int turns;
};

FAE_PORTABLE int64_t turn_count(BackwardParams const& p) {
  return p.dq_turns ? p.turns_of(p.dq_acc.heads, 0) - p.dq_turns : 0;
}

template <DType kDType>
__global__ void __launch_bounds__(kThreads)
    backward_start(__grid_constant__ BackwardParams const p, Shares const shares) {
  // Heads are innermost, as they usually are in memory.
  int const head = blockIdx.x % p.geometry.q.heads;
  int const row_block = blockIdx.x / p.geometry.q.heads;
  int const batch = row_block / shares.row_blocks;
  int const row = row_block % shares.row_blocks * kRowsPerBlock + threadIdx.x / kLanesPerRow;
  bool const exists = row < p.geometry.q.rows;
  wait_for_earlier_kernels();

  uint4 out[kMaxChunksPerLane] = {}, dout[kMaxChunksPerLane] = {};
#pragma unroll
  for (int i = 0; i < kMaxChunksPerLane; ++i) {
    int const col = 8 * (i * kLanesPerRow + threadIdx.x % kLanesPerRow);
    if (exists && col < p.out.cols) {
      out[i] = __ldcs(reinterpret_cast<uint4 const*>(p.out.at(batch, row, head) + col));
      dout[i] = *reinterpret_cast<uint4 const*>(p.dout.at(batch, row, head) + col);
    }
  }

  zero_share(reinterpret_cast<float4*>(p.dq_acc.data), p.dq_acc.floats() / 4, shares.dq_vectors);
  zero_share(p.dq_turns, turn_count(p), shares.turns);

  float delta = 0.f;
#pragma unroll
  for (int i = 0; i < kMaxChunksPerLane; ++i) {
    if (8 * i * kLanesPerRow < p.out.cols) delta += dot<kDType>(out[i], dout[i]);
  }
  delta = quad_sum(delta + __shfl_xor_sync(kWholeWarp, delta, 4));
  if (exists && threadIdx.x % kLanesPerRow == 0) {
    p.delta(batch, head, row) = p.dlse ? delta - p.dlse(batch, head, row) : delta;
  }
}

}  // namespace

cudaError_t launch_backward_start(BackwardParams const& params, cudaStream_t stream) {
  Side const& queries = params.geometry.q;
  int const row_blocks = div_up(queries.rows, kRowsPerBlock);
  int64_t const blocks =
      int64_t(queries.offsets ? 1 : params.geometry.batch) * row_blocks * queries.heads;
  if (blocks == 0) return cudaSuccess;
  auto const share = [&](int64_t count) { return int((count + blocks - 1) / blocks); };
  // Whole cache lines, so that no two blocks write to one.
  int const dq_vectors = params.first_turn_stores ? 0 : 8 * share(params.dq_acc.floats() / 32);
  Shares const shares = {row_blocks, dq_vectors, share(turn_count(params))};
  LaunchShape const shape = {
      .blocks = dim3(blocks), .threads = kThreads, .overlap = params.overlap_launches};
  return params.dtype == DType::fp16
             ? launch<backward_start<DType::fp16>>(shape, stream, params, shares)
             : launch<backward_start<DType::bf16>>(shape, stream, params, shares);
}

}  // namespace fae
