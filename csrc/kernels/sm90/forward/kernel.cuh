// The Hopper forward kernel: one persistent block per SM, with a warpgroup that copies and two to
// four that compute, on 64 query rows each.
//
// A math group starts QK for one key tile together with PV for the tile before, and does the
// softmax while PV runs. The groups take turns, so each softmax also overlaps the others' MMAs.
// The stream of steps does not stop between items: the first QK of item b goes with the last PV of
// item a, whose output is then stored while another group has the tensor cores.
//
//   tensor cores  | QK a1  PV a0 | QK a1  PV a0 | QK b0  PV a1 | QK b0  PV a1 |
//   group 0       |        softmax a1           |        softmax b0, store a  |
//   group 1                      |        softmax a1           |        softmax b0, store a
//
//   ring   written by   read by           a stage is free again when
//   feed   Q's warp     all other warps   the item's output is stored
//   q      Q's warp     one math group    Q is in registers, or else its last QK is done
//   k      K's warp     all math groups   QK is done
//   v      V's warp     all math groups   PV is done
//   out    math group   the storing warp  TMA has read it, or the other group's if they share it
//
// All groups walk all of an item's key tiles. One that sees nothing of a tile only takes its turn.
// A step is careful if it masks or opens an item, and otherwise steady (consumer.cuh).
// Where two blocks walk the same keys (Schedule::paired), one loads K for both and the other V.
//
// The prefill kernel is the same, with K and V from a cache (pipeline/paged_kv_stream.cuh).
#pragma once

#include "kernels/sm90/forward/consumer.cuh"
#include "kernels/sm90/forward/producer.cuh"

namespace fae::sm90 {

template <class Cfg>
__global__ void __launch_bounds__(ForwardConfig<Cfg>::kThreads, 1)
    forward(__grid_constant__ ParamsOf<Cfg> const params,
            __grid_constant__ typename ForwardConfig<Cfg>::Maps const maps) {
  using Config = ForwardConfig<Cfg>;
  auto& shared = start_cta<typename Config::SharedStorage>(params.schedule);
  if constexpr (Config::kReadsCache) {
    bool const is_mixed = params.stream_k.ctas() > 0;
    if (is_mixed && blockIdx.x + params.schedule.queue->sms_for_decode >= gridDim.x) {
      if (uniform(threadIdx.x / 32) == 0) WorkCounter(params.schedule).retire();
      return;
    }
  }
  int const warp = uniform(threadIdx.x / 32);
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    ForwardProducer<Cfg> const copy = {params, maps, shared};
    if (warp == 0) copy.load_keys();
    if (warp == 1) copy.load_values();
    if (warp == 2) copy.claim_items();
    if (warp == 3) copy.store_outputs();
  } else {
    cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    bool const keys_need_fence = Config::kReadsCache && maps.go_by_rows();
    typename ForwardConsumer<Cfg>::Promoted promoted;
    ForwardConsumer<Cfg>(params, shared, warp - kWarpgroupWarps, keys_need_fence, promoted).run();
  }
}

template <class Cfg>
cudaError_t launch_forward(ParamsOf<Cfg> const& params, cudaStream_t stream) {
  using Config = ForwardConfig<Cfg>;
  typename Config::Maps maps = {};
  if constexpr (Config::kReadsCache) {
    if (cudaError_t const error = maps.init_for_cache(params)) return error;
  } else {
    if (cudaError_t const error = maps.init(params)) return error;
  }
  if (cudaError_t const error = maps.out.init(params.out, params.q)) return error;
  return launch<forward<Cfg>>(launch_shape_of<Config>(params), stream, params, maps);
}

}  // namespace fae::sm90
