// The Hopper forward kernel for FP8 (e4m3) q, k and v. Like the 16-bit kernel in
// sm90/forward/kernel.cuh it is persistent, with one producer warpgroup and a consumer warpgroup
// for each 64 query rows, and k and v may lie in a KV cache. Two facts about the FP8 tensor cores
// make the rest differ.
//
// First, they read V only with its keys contiguous, so each V tile must be transposed
// (transpose_v.cuh). Two producer warps do that for each work tile that reads it. A large dense
// call instead transposes each tile once, into the transposed-V cache (vt_cache.cuh).
//
// Second, their accumulators keep only about 14 bits. So each tile's PV starts from zero and is
// then added to O in fp32 (promotion). That addition also applies V's descale and the scale of the
// tile's P (softmax.cuh).
//
// PV reuses the registers of the scores, in slices of Cfg::kPvCols columns. A consumer therefore
// does one thing at a time, and all overlap comes from the other consumers:
//
//   consumer 0   | QK 0 | softmax 0 | PV 0, add | QK 1 | softmax 1 | PV 1, add |
//   consumer 1           | QK 0 | softmax 0 | PV 0, add | QK 1 | softmax 1 |
//   consumer 2                   | QK 0 | softmax 0 | PV 0, add | QK 1 |
//
// Three consumers fit up to head size 128. Where there are two, they ping-pong at the softmax.
//
// The kernel is bound by the instructions other than MMAs. A running MMA moves its accumulators
// through the register file, which leaves the warps about a quarter of their issue slots (H200).
//
//   pipeline  written by         read by            a stage is empty again when
//   work      K warp             all other warps    the work tile's output is stored
//   q         V warp             one consumer       its last QK (with two stages, its loop) ends
//   k         K warp             all consumers      QK is done; the stage also holds the descales
//   raw       V warp             transposing warps  the untransposed V tile has been transposed
//   v         transposing warps  all consumers      PV is done
//
// With the transposed-V cache, the V warp fills the v pipeline directly and the K warp loads Q. Of
// the other two producer warps, one fills the cache. The other is an epilogue warp, which also
// takes over the work pipeline: that gains 1 to 2% at head size 256 (H200), where the K warp is
// only two stages ahead. The consumers take turns to hand it O in chunks of columns, through one
// buffer in the space of the raw stages:
//
//   out       one consumer       epilogue warp      the previous consumer's chunk has been stored
#pragma once

#include "kernels/sm90/forward/fp8/consumer.cuh"
#include "kernels/sm90/forward/fp8/producer.cuh"
#include "kernels/sm90/forward/fp8/vt_cache.cuh"

namespace fae::sm90 {

template <class Cfg>
__global__ void __launch_bounds__(Fp8Config<Cfg>::kThreads, 1)
    fp8(__grid_constant__ InferenceParams const params,
        __grid_constant__ typename Fp8Config<Cfg>::Maps const maps) {
  using Config = Fp8Config<Cfg>;
  bool const uses_vt_cache = params.vt_cache.are_used();
  auto& shared =
      start_cta<typename Config::SharedStorage>(params.schedule, params.is_cache, uses_vt_cache);
  int const warp = uniform(threadIdx.x / 32);
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    Fp8Producer<Cfg> const producer = {params, maps, shared};
    VtCacheProducer<Cfg> const vt_cache = {params, maps, shared};
    if (uses_vt_cache) {
      if (warp == 0) producer.load_k_and_q();
      if (warp == 1) vt_cache.load_vt();
      if (warp == 2) vt_cache.fill_cache();
      if (warp == 3) producer.fetch_work_and_store_outputs();
    } else {
      if (warp == 0) producer.fetch_work_and_load_k();
      if (warp == 1) producer.load_v_and_q();
      if (warp >= 2) producer.transpose_v(warp - 2);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    Fp8Consumer<Cfg>(params, maps, shared, warp - kWarpgroupWarps).run();
  }
}

template <class Cfg>
cudaError_t launch_fp8(InferenceParams const& params, cudaStream_t stream) {
  using Config = Fp8Config<Cfg>;
  typename Config::Maps maps = {};
  if (cudaError_t const error = params.is_cache ? maps.init_for_cache(params) : maps.init(params)) {
    return error;
  }
  if (params.vt_cache.are_used()) {
    if (cudaError_t const error = prepare_vt_cache<Cfg>(params, maps, stream)) return error;
  }
  return launch<fp8<Cfg>>(launch_shape_of<Config>(params), stream, params, maps);
}

}  // namespace fae::sm90
