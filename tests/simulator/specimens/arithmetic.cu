// Instructions whose results the tests compare with torch's or the host's.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdio>
#include <cute/tensor_impl.hpp>
// After tensor_impl.hpp, which it assumes.
#include <cute/atom/mma_traits_sm90_gmma.hpp>

namespace gmma = cute::SM90::GMMA;

__global__ void round_kernel(float2 const* in, __half2* f16, __nv_bfloat162* bf16, uint16_t* e4m3,
                             __half2* widened) {
  int const i = blockIdx.x * blockDim.x + threadIdx.x;
  f16[i] = __float22half2_rn(in[i]);
  bf16[i] = __float22bfloat162_rn(in[i]);
  e4m3[i] = __nv_cvt_float2_to_fp8x2(in[i], __NV_SATFINITE, __NV_E4M3);
  widened[i] = __nv_cvt_fp8x2_to_halfraw2(e4m3[i], __NV_E4M3);
}

extern "C" void round_pairs(float2 const* in, __half2* f16, __nv_bfloat162* bf16, uint16_t* e4m3,
                            __half2* widened, int pairs) {
  round_kernel<<<pairs / 128, 128>>>(in, f16, bf16, e4m3, widened);
}

// CuTe's own layouts say where each value goes. a is 64 x 32, b is 16 x 32 and d is 64 x 16.
__global__ void e4m3_kernel(uint8_t const* a, uint8_t const* b, float* d) {
  using namespace cute;
  using Atom = gmma::MMA_64x16x32_F32E4M3E4M3_RS_TN<>;
  __shared__ __align__(1024) uint8_t memory[16 * 32];
  auto const layout = tile_to_shape(gmma::Layout_K_SW32_Atom<uint8_t>{}, Shape<_16, _32>{});
  auto tile = make_tensor(make_smem_ptr(memory), layout);
  for (int i = threadIdx.x; i < 16 * 32; i += 128) tile(i / 32, i % 32) = b[i];
  asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();

  uint32_t left[4] = {};
  for (int v = 0; v < 16; ++v) {
    int const at = MMA_Traits<Atom>::ALayout{}(threadIdx.x, v);
    left[v / 4] |= a[at % 64 * 32 + at / 64] << v % 4 * 8;
  }
  float s[8];
  warpgroup_arrive();
  Atom::fma(left[0], left[1], left[2], left[3], gmma::make_gmma_desc<gmma::Major::K>(tile), s[0],
            s[1], s[2], s[3], s[4], s[5], s[6], s[7], gmma::ScaleOut::Zero);
  warpgroup_commit_batch();
  warpgroup_wait<0>();
  for (int v = 0; v < 8; ++v) {
    warpgroup_fence_operand(s[v]);
    int const at = MMA_Traits<Atom>::CLayout{}(threadIdx.x, v);
    d[at % 64 * 16 + at / 64] = s[v];
  }
}

extern "C" void multiply_e4m3(uint8_t const* a, uint8_t const* b, float* d) {
  e4m3_kernel<<<1, 128>>>(a, b, d);
}

__device__ __constant__ int kPrimes[4] = {2, 3, 5, 7};

// Which lanes call this, and which case they take, depends on their data.
__host__ __device__ __noinline__ int64_t mix(int64_t a, int64_t b, int which) {
  uint32_t const x = a, y = b;
  switch (which) {
    case 0:
      return a / b;
    case 1:
      return a % b;
    case 2:
      return int(x) / int(y);
    case 3:
      return x % y;
    case 4:
      return uint64_t(a) >> (y & 63);
    case 5:
      return int(x) >> (y & 31);
    case 6:
      return x << (y & 31) | x >> (-y & 31);
    case 7:
      return int16_t(x) * int8_t(y);
    case 8:
      return uint64_t(x) * y >> 32;
    case 9:
      return a / 1000003;
    case 10:
      return (x >> 7 & 0x1F) | (y & ~0xFFu);
    case 11:
      return int64_t(float(int(x)) / 3.f);
    case 12:
      return int64_t(double(a) * 0.3);
    case 13:
      return x >> 24 | (x >> 8 & 0xFF00) | (x << 8 & 0xFF0000) | x << 24;
    default:
      return int(x) < int(y) ? a : b;
  }
}

__global__ void mix_kernel(int64_t const* a, int64_t const* b, int64_t* out) {
  int const i = threadIdx.x;
  out[i] = i % 7 ? mix(a[i], b[i], i % 15) : kPrimes[i % 4];
  if (i == 1) printf("%d%% of %s is %.1f, not %lld\n", 50, "five", 2.5, 1ll << 40);
}

extern "C" void mix_on_both(int64_t const* a, int64_t const* b, int64_t* out, int64_t* expected,
                            int count) {
  mix_kernel<<<1, count>>>(a, b, out);
  int const primes[] = {2, 3, 5, 7};
  for (int i = 0; i < count; ++i) expected[i] = i % 7 ? mix(a[i], b[i], i % 15) : primes[i % 4];
}
