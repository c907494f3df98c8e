// Parts of the sm100 kernel and of the model, each alone, for tests/sm100/test_sm100_parts.py.
#include "kernels/sm100/exp2.cuh"

namespace {

__global__ void exponentiate(float2* values, int pairs) {
  int const i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < pairs) values[i] = fae::sm100::polynomial_exp2(values[i]);
}

}  // namespace

extern "C" int polynomial_exp2(float2* values, int pairs) {
  exponentiate<<<(pairs + 255) / 256, 256>>>(values, pairs);
  return cudaDeviceSynchronize();
}

#ifdef FAE_TCGEN05_MODEL

#include <cute/arch/mma_sm90_gmma.hpp>

namespace {

namespace gmma = cute::SM90::GMMA;

constexpr int kTileWords = 8192;
constexpr int kWidth = 128;

// This thread's part of an A whose row r has its only 1 in column r.
__device__ void make_identity(uint32_t (&a)[4], int element_bytes) {
  uint32_t const one = element_bytes == 2 ? 0x3c00 : 0x38;
  for (int i = 0; i < 4; ++i) {
    int const row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + i % 2 * 8;
    unsigned const byte = row * element_bytes - (i / 2 * 16 + threadIdx.x % 4 * 4);
    a[i] = byte < 4 ? one << 8 * byte : 0;
  }
}

// `by_wgmma` gets the identity times B, as (64, kWidth), and `by_model` gets B as (kWidth, 8)
// words.
template <class Atom, bool kIsMnMajor, int kElementBytes>
__global__ void read_both_ways(uint32_t const* words, uint64_t descriptor, float* by_wgmma,
                               uint32_t* by_model) {
  __shared__ __align__(1024) uint32_t tile[kTileWords];
  for (int i = threadIdx.x; i < kTileWords; i += blockDim.x) tile[i] = words[i];
  fae::fence_async_proxy();
  __syncthreads();
  descriptor += cute::cast_smem_ptr_to_uint(tile) / 16;

  fae::sm100::model::SharedOperand const b(descriptor, kIsMnMajor, kElementBytes);
  for (int i = 0; i < 8; ++i) by_model[8 * threadIdx.x + i] = b.word(threadIdx.x, 4 * i);

  // Hopper's descriptor lacks the version. Its codes for the swizzles are half Blackwell's, but
  // begin one bit higher.
  uint64_t const for_hopper = descriptor & ~(uint64_t(1) << 46);
  uint32_t a[4];
  make_identity(a, kElementBytes);
  float sums[kWidth / 2] = {};
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    (cute::warpgroup_fence_operand(sums[kIndex]), ...);
    cute::warpgroup_arrive();
    Atom::fma(a[0], a[1], a[2], a[3], for_hopper, sums[kIndex]...);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    (cute::warpgroup_fence_operand(sums[kIndex]), ...);
  }(std::make_index_sequence<kWidth / 2>{});
  fae::TileCoord const coord = {int(threadIdx.x / 32 * 16), 0};
#pragma unroll
  for (int i = 0; i < kWidth / 2; ++i) {
    by_wgmma[coord.lane_row(fae::half_of(i)) * kWidth + coord.lane_col() + fae::col_of(i)] =
        sums[i];
  }
}

template <gmma::Major kMajor>
using Fp16Atom = gmma::MMA_64x128x16_F32F16F16_RS<gmma::Major::K, kMajor>;

}  // namespace

// wgmma cannot read e4m3 that is MN-major.
extern "C" int read_operand(uint32_t const* words, uint64_t descriptor, int is_mn_major,
                            int is_e4m3, float* by_wgmma, uint32_t* by_model) {
  auto const kernel = is_e4m3 ? read_both_ways<gmma::MMA_64x128x32_F32E4M3E4M3_RS_TN<>, false, 1>
                      : is_mn_major ? read_both_ways<Fp16Atom<gmma::Major::MN>, true, 2>
                                    : read_both_ways<Fp16Atom<gmma::Major::K>, false, 2>;
  kernel<<<1, kWidth>>>(words, descriptor, by_wgmma, by_model);
  return cudaDeviceSynchronize();
}

#endif
