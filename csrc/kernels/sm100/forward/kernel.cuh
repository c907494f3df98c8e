// The Blackwell forward kernel. It has never run on a Blackwell GPU: docs/blackwell.md says how it
// is tested instead.
//
// The design is that of FlashAttention 4 and of CUTLASS's Blackwell attention kernel. There is one
// persistent CTA per SM, and S, P and O stay in tensor memory (TMEM). A work tile consists of two
// query tiles of 128 rows, so that the tensor cores can work on one while the other is in softmax.
//
//   warps  role             file            job
//   0-7    softmax          softmax.cuh     S -> P, with a warpgroup for each query tile
//   8-11   correction       correction.cuh  rescales O when needed, and runs the epilogue
//   12     MMA              mma.cuh         issues every QK and PV
//   13     producer of K/V  producer.cuh    TMA loads; also fetches the work tiles
//   14     producer of Q    producer.cuh    TMA loads
//
// A step handles one KV tile for both query tiles (0 and 1 below). The steps run on from one work
// tile to the next without draining the pipeline.
//
//   tensor cores | QK0 QK1 |        | PV0 QK0 | PV1 QK1 | PV0 QK0 | PV1 QK1 |
//   softmax 0        |  S0 -> P0    |         |S0 -> P0 |         |S0 -> P0 |
//   softmax 1              |  S1 -> P1        |         |S1 -> P1 |         |S1 -> P1
//   correction                                   | O0 |    | O1 |    | O0 |
//
//   pipeline  written by  read by          a stage is empty again when
//   work      K/V warp    all other roles  each is done with the work tile
//   q         Q warp      QK               the work tile's last QK is done
//   k, v      K/V warp    QK, PV           both query tiles' MMAs are done
//   score     QK          softmax          P has taken the place of S, and PV may start
//   scale     softmax     correction       the factor for O has been read
//   out       PV          correction       O has been rescaled, or read by the epilogue
#pragma once

#include "kernels/sm100/forward/correction.cuh"
#include "kernels/sm100/forward/mma.cuh"
#include "kernels/sm100/forward/producer.cuh"
#include "kernels/sm100/forward/softmax.cuh"

namespace fae::sm100 {

// Registers per thread, by warpgroup. Every thread starts with 128.
inline constexpr int kSoftmaxRegisters = 200;
inline constexpr int kCorrectionRegisters = 64;
inline constexpr int kOtherRegisters = 512 - kQueryTiles * kSoftmaxRegisters - kCorrectionRegisters;

// The whole CTA calls this. The address reaches the other warps through `in_smem`.
FAE_DEVICE Tmem allocate_tmem(Tmem& in_smem, int warp) {
  if (warp == kMmaWarp) {
    hw::tmem_alloc(in_smem.base, Tmem::kCols);
    hw::fence_before_thread_sync();
  }
  __syncthreads();
  return {uint32_t(uniform(in_smem.base))};
}

template <class Cfg>
__global__ void __launch_bounds__(kThreads, 1)
    forward(__grid_constant__ InferenceParams const params,
            __grid_constant__ typename ForwardConfig<Cfg>::Maps const maps) {
  auto& shared = start_cta<typename ForwardConfig<Cfg>::SharedStorage>(params.schedule);
  int const warp = uniform(threadIdx.x / 32);
  Tmem const tmem = allocate_tmem(shared.tmem, warp);
  if (warp < kCorrectionWarp) {
    hw::reg_alloc<kSoftmaxRegisters>();
    ForwardSoftmax<Cfg>(params, shared, tmem, warp).run();
  } else if (warp < kMmaWarp) {
    hw::reg_dealloc<kCorrectionRegisters>();
    ForwardCorrection<Cfg>(maps.out, shared, tmem, warp).run();
  } else {
    hw::reg_dealloc<kOtherRegisters>();
    ForwardProducer<Cfg> const producer = {params, maps, shared};
    if (warp == kLoadKvWarp) producer.load_kv();
    if (warp == kLoadQWarp) producer.load_q();
    if (warp == kEmptyWarp) hw::run_empty_warp();
    if (warp == kMmaWarp) {
      ForwardMma<Cfg>(shared, tmem).run();
      hw::fence_after_thread_sync();
      hw::tmem_dealloc(tmem.base, Tmem::kCols);
    }
  }
}

template <class Cfg>
cudaError_t launch_forward(InferenceParams const& params, cudaStream_t stream) {
  using Config = ForwardConfig<Cfg>;
  typename Config::Maps maps = {};
  if (cudaError_t const error = maps.q.init(params.q, params.q)) return error;
  if (cudaError_t const error = maps.k.init(params.k, params.q)) return error;
  if (cudaError_t const error = maps.v.init(params.v, params.q)) return error;
  if (cudaError_t const error = maps.out.init(params.out, params.q)) return error;
  for (CUtensorMap* map : {&maps.q.map, &maps.k.map, &maps.v.map, &maps.out.map}) {
    hw::confine_to_tensor(*map);
  }
  return hw::launch<forward<Cfg>>({.grid = dim3(params.schedule.ctas),
                                   .threads = kThreads,
                                   .smem_bytes = sizeof(typename Config::SharedStorage)},
                                  stream, params, maps);
}

}  // namespace fae::sm100
