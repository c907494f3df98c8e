// Kernels that copy 128 ints from `in` to `out`, each with one mistake that `is_faulty` turns on.
#include <cuda_runtime.h>

#include <cstdint>

#include "common/util/launch.cuh"

namespace {

constexpr int kCount = 128;

#define PTX(...) asm volatile(__VA_ARGS__ : "memory")

__device__ uint32_t address(void const* shared) { return __cvta_generic_to_shared(shared); }

__device__ void init(uint64_t& barrier, int count) {
  if (threadIdx.x == 0)
    PTX("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address(&barrier)), "r"(count));
  __syncthreads();
}

__device__ void wait(uint64_t& barrier, int parity) {
  PTX("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }" ::
          "r"(address(&barrier)),
      "r"(parity));
}

__device__ void start_copy(int* to, int const* from) {
  PTX("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address(to)), "l"(from));
}

__device__ void start_bulk_load(int* to, int const* from, uint64_t& barrier, int expected_bytes) {
  if (threadIdx.x != 0) return;
  PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address(&barrier)),
      "r"(expected_bytes));
  PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 512, [%2];" ::
          "r"(address(to)),
      "l"(from), "r"(address(&barrier)));
}

__device__ void start_bulk_store(int* to, int const* from) {
  PTX("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 512;" ::"l"(to), "r"(address(from)));
  PTX("cp.async.bulk.commit_group;" ::);
}

__device__ void publish() {
  PTX("fence.proxy.async;" ::);
  __syncthreads();
}

// Both operands are the tile's first 128 bytes, over and over.
__device__ void start_mma(float (&sum)[4], int const* tile) {
  uint64_t const descriptor = address(tile) >> 4;
  PTX("wgmma.fence.sync.aligned;"
      "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;"
      "wgmma.commit_group.sync.aligned;" : "+f"(sum[0]),
      "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3]) : "l"(descriptor));
}

__device__ void finish_mma(float (&sum)[4]) {
  PTX("wgmma.wait_group.sync.aligned 0;" : "+f"(sum[0]) :);
}

__shared__ __align__(128) int tile[kCount];
__shared__ uint64_t barrier;

}  // namespace

#define SPECIMEN_OF_SHAPE(name, ...)                                                    \
  __device__ void name##_body(int const* in, int* out, bool is_faulty, int i);          \
  __global__ void name##_kernel(int const* in, int* out, bool is_faulty) {              \
    name##_body(in, out, is_faulty, threadIdx.x);                                       \
  }                                                                                     \
  extern "C" int name(int const* in, int* out, int is_faulty) {                         \
    return fae::launch<name##_kernel>({__VA_ARGS__}, nullptr, in, out, is_faulty != 0); \
  }                                                                                     \
  __device__ void name##_body(int const* in, int* out, bool is_faulty, int i)
#define SPECIMEN(name) SPECIMEN_OF_SHAPE(name, 1, kCount)

SPECIMEN(no_copy_wait) {
  start_copy(&tile[i], &in[i]);
  PTX("cp.async.commit_group;" ::);
  if (is_faulty) PTX("cp.async.wait_group 1;" ::);
  if (!is_faulty) PTX("cp.async.wait_group 0;" ::);
  out[i] = tile[i];
}

SPECIMEN(copy_after_its_arrival) {
  init(barrier, kCount);
  if (!is_faulty) start_copy(&tile[i ^ 64], &in[i ^ 64]);
  PTX("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address(&barrier)));
  if (is_faulty) start_copy(&tile[i], &in[i]);
  wait(barrier, 0);
  out[i] = tile[i];
}

SPECIMEN(exit_during_copy) {
  out[i] = in[i];
  start_copy(&tile[i], &in[i]);
  if (!is_faulty) PTX("cp.async.wait_all;" ::);
}

SPECIMEN(no_barrier) {
  tile[i ^ 64] = in[i ^ 64];
  if (!is_faulty) __syncthreads();
  out[i] = static_cast<int volatile*>(tile)[i];
}

SPECIMEN(wrong_parity) {
  init(barrier, 1);
  start_bulk_load(tile, in, barrier, sizeof(tile));
  __syncthreads();
  wait(barrier, is_faulty);
  out[i] = tile[i];
}

SPECIMEN(wrong_byte_count) {
  init(barrier, 1);
  start_bulk_load(tile, in, barrier, sizeof(tile) + 16 * is_faulty);
  wait(barrier, 0);
  out[i] = tile[i];
}

SPECIMEN(no_barrier_init) {
  if (!is_faulty) init(barrier, 1);
  wait(barrier, 1);
  out[i] = in[i];
}

SPECIMEN(no_proxy_fence) {
  tile[i] = in[i];
  is_faulty ? __syncthreads() : publish();
  if (i == 0) start_bulk_store(out, tile);
  PTX("cp.async.bulk.wait_group.read 0;" ::);
}

SPECIMEN(no_store_wait) {
  tile[i] = in[i];
  publish();
  if (i == 0) start_bulk_store(out, tile);
  if (!is_faulty) PTX("cp.async.bulk.wait_group.read 0;" ::);
  __syncthreads();
  tile[i] = 0;
}

SPECIMEN(operand_overwritten) {
  float sum[4] = {};
  tile[i] = 0;
  publish();
  start_mma(sum, tile);
  if (!is_faulty) finish_mma(sum);
  __syncthreads();
  tile[i] = in[i];
  finish_mma(sum);
  out[i] = tile[i] + int(sum[0]);
}

SPECIMEN(accumulator_read_early) {
  float sum[4] = {};
  tile[i] = 0;
  publish();
  start_mma(sum, tile);
  if (!is_faulty) finish_mma(sum);
  out[i] = in[i] + int(sum[0]);
}

SPECIMEN(short_barrier) {
  if (i < 64 || !is_faulty) PTX("bar.sync 1, 128;" ::);
  out[i] = in[i];
}

// Lane 0 waits for the last lane, which must get its turn.
SPECIMEN(absent_lane) {
  int volatile* const flags = tile;
  flags[i] = 0;
  __syncwarp();
  if (i % 32 == 31 && !is_faulty) flags[i - 31] = 1;
  while (i % 32 == 0 && !flags[i]) {
  }
  out[i] = __shfl_xor_sync(~0u, in[i ^ 1], 1);
}

SPECIMEN(global_overrun) { out[i] = in[i + is_faulty]; }

SPECIMEN(misaligned_load) {
  out[i] = *reinterpret_cast<int const*>(reinterpret_cast<char const*>(in + i) + is_faulty);
}

SPECIMEN(shared_overrun) {
  int volatile* const mine = tile + i + 4096 * is_faulty;
  *mine = in[i];
  out[i] = *mine;
}

SPECIMEN(local_overrun) {
  int volatile copies[8];
  copies[in[i] % 8 + 64 * is_faulty] = in[i];
  out[i] = copies[in[i] % 8];
}

SPECIMEN(trapping) {
  if (is_faulty) __trap();
  out[i] = in[i];
}

SPECIMEN(endless_loop) {
  do static_cast<int volatile*>(out)[i] = in[i];
  while (is_faulty);
}

SPECIMEN(unknown_instruction) {
  if (is_faulty) PTX("pmevent 1;" ::);
  out[i] = in[i];
}

SPECIMEN_OF_SHAPE(no_grid_wait, .grid = 1, .threads = kCount, .use_pdl = true) {
  if (!is_faulty) PTX("griddepcontrol.wait;" ::);
  out[i] = in[i];
}

SPECIMEN_OF_SHAPE(no_grid_wait_at_the_end, .grid = 1, .threads = kCount, .use_pdl = true) {
  __threadfence();
  out[i] = in[i];
  if (!is_faulty) PTX("griddepcontrol.wait;" ::);
}

// The first launch leaves `in` reversed in `out`, and the second turns it back.
__global__ void early_read_kernel(int const* in, int* out, bool is_second, bool is_faulty) {
  __threadfence();
  if (!is_faulty) PTX("griddepcontrol.wait;" ::);
  int const value = (is_second ? out : in)[threadIdx.x];
  PTX("griddepcontrol.wait;" ::);
  __syncthreads();
  out[kCount - 1 - threadIdx.x] = value;
}

extern "C" int early_read(int const* in, int* out, int is_faulty) {
  fae::LaunchShape const shape = {.grid = 1, .threads = kCount, .use_pdl = true};
  fae::launch<early_read_kernel>(shape, nullptr, in, out, false, false);
  return fae::launch<early_read_kernel>(shape, nullptr, in, out, true, is_faulty != 0);
}

SPECIMEN_OF_SHAPE(too_much_shared_memory, 1, kCount, (is_faulty ? 228 : 200) * 1024) {
  out[i] = in[i];
}

SPECIMEN_OF_SHAPE(peer_has_exited, .grid = 2, .threads = kCount, .cluster_size = 2) {
  tile[i] = blockIdx.x == 1 ? in[i] : 0;
  PTX("barrier.cluster.arrive; barrier.cluster.wait;" ::);
  if (blockIdx.x == 0) {
    for (int nap = 0; nap < 1000; ++nap) __nanosleep(100);
    out[i] = static_cast<int*>(__cluster_map_shared_rank(tile, 1))[i];
  }
  if (!is_faulty) PTX("barrier.cluster.arrive; barrier.cluster.wait;" ::);
}
