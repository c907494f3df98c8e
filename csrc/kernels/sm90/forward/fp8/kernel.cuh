// The Hopper forward kernel for e4m3 q, k and v. Blocks, items and rings are as in
// sm90/forward/kernel.cuh, and k and v may lie in a cache. Two facts about the e4m3 tensor cores
// make the rest differ.
//
// They read V only with its keys contiguous, so each tile is transposed (transpose_v.cuh): by two
// warps for each item that reads it, or in a large dense call once for all (vt_cache.cuh).
// And their sums keep only about 14 bits, so each tile's PV starts from zero, and is then added to
// O in fp32. That addition also applies V's descale and the scale of the tile's P
// (softmax.cuh).
//
// PV passes through the registers of the scores, in pieces of Row::kPvCols columns. So a math group
// does one thing at a time, and the overlap comes from the other groups:
//
//   group 0   | QK 0 | softmax 0 | PV 0, add | QK 1 | softmax 1 | PV 1, add |
//   group 1           | QK 0 | softmax 0 | PV 0, add | QK 1 | softmax 1 |
//   group 2                   | QK 0 | softmax 0 | PV 0, add | QK 1 |
//
// Three groups fit up to head size 128. Two take turns at softmax.
//
// What limits the kernel is the number of other instructions. A running MMA moves its sums through
// the register file, which leaves the warps about a quarter of their issue slots (H200).
//
//   ring   written by          read by             a stage is free again when
//   feed   K's warp            all other warps     the item's output is stored
//   q      V's warp            one math group      its last QK, or with two stages its walk, ends
//   k      K's warp            all math groups     QK is done; the stage also holds the descales
//   raw    V's warp            transposing warps   the tile is transposed
//   v      transposing warps   all math groups     PV is done
//
// With slots, V's warp fills the v ring itself and K's warp loads Q. Of the other two, one writes
// the slots and one stores the outputs, which pass through the room of the raw stages:
//
//   out    one math group      the storing warp    the group before has had its strip stored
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
  bool const uses_slots = params.vt_cache.are_used();
  auto& shared =
      start_cta<typename Config::SharedStorage>(params.schedule, params.is_cache, uses_slots);
  int const warp = uniform(threadIdx.x / 32);
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    Fp8Producer<Cfg> const copy = {params, maps, shared};
    Fp8Slots<Cfg> const slots = {params, maps, shared};
    if (warp == 0) copy.load_keys();
    if (uses_slots) {
      if (warp == 1) slots.load_values();
      if (warp == 2) slots.write_strips();
      if (warp == 3) copy.store_outputs();
    } else {
      if (warp == 1) copy.load_values_and_queries();
      if (warp >= 2) copy.transpose_values(warp - 2);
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
  if (cudaError_t const error = params.is_cache ? maps.init_for_cache(params) : maps.init(params))
    return error;
  if (params.vt_cache.are_used()) {
    if (cudaError_t const error = prepare_slots<Cfg>(params, maps, stream)) return error;
  }
  return launch<fp8<Cfg>>(launch_shape_of<Config>(params), stream, params, maps);
}

}  // namespace fae::sm90
