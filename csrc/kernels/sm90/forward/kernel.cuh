// The Hopper forward kernel for fp16 and bf16. It follows FlashAttention 3, and is persistent, with
// one CTA per SM. A work tile is a tile of queries, past which the K and V tiles stream, last to
// first. For each KV tile, a step computes S = Q K', P = softmax(S) and O += P V.
//
// The kernel is warp-specialised. The producer warpgroup (producer.cuh) moves data with TMA: it has
// a K warp, a V warp, a Q warp that also fetches the work tiles, and an epilogue warp that stores
// O. Two to four consumer warpgroups (consumer.cuh) compute, on 64 query rows each.
//
// Three kinds of overlap keep the tensor cores busy:
//
//   1. A consumer issues QK for one KV tile together with PV for the tile before, and runs the
//      softmax while that PV runs.
//   2. The consumers ping-pong: they issue their MMAs in rotation, so that the softmax of one also
//      overlaps the MMAs of the others.
//   3. The steps do not pause between work tiles. The first QK of work tile b is issued with the
//      last PV of work tile a, whose output is stored while another consumer has the tensor cores.
//
// With two consumers, and a1 for step 1 of work tile a:
//
//   issued by     | consumer 0   | consumer 1   | consumer 0   | consumer 1   |
//   tensor cores  | QK a1  PV a0 | QK a1  PV a0 | QK b0  PV a1 | QK b0  PV a1 |
//   consumer 0    |        softmax a1           |        softmax b0, store a  |
//   consumer 1                   |        softmax a1           |        softmax b0, store a
//
// The warps communicate through pipelines in shared memory (pipeline/pipeline.cuh):
//
//   pipeline  written by    read by          a stage is empty again when
//   work      Q warp        all other warps  the work tile's output is stored
//   q         Q warp        one consumer     Q is in registers, or else its last QK is done
//   k         K warp        all consumers    QK is done
//   v         V warp        all consumers    PV is done
//   bias      K warp        half of them     it is in registers
//   out       one consumer  epilogue warp    TMA has read it (if shared, the previous consumer's O)
//
// Where the two CTAs of a cluster read the same keys (Schedule::multicast), one loads K for both
// and the other V, by TMA multicast.
//
// The prefill kernel is this one with K and V from a KV cache (pipeline/paged_kv.cuh), which may
// be e4m3 (widen_kv.cuh). It can also split the keys and interleave the heads of a group
// (split_work_tile.cuh). The kernels for attn_mask and attn_bias are this one with the KV tiles
// from a list (listed_producer.cuh).
#pragma once

#include "kernels/sm90/forward/consumer.cuh"
#include "kernels/sm90/forward/listed_producer.cuh"

namespace fae::sm90 {

template <class Cfg>
__global__ void __launch_bounds__(ForwardConfig<Cfg>::kThreads, 1)
    forward(__grid_constant__ ParamsOf<Cfg> const params,
            __grid_constant__ typename ForwardConfig<Cfg>::Maps const maps) {
  using Config = ForwardConfig<Cfg>;
  auto& shared = init_cta<typename Config::SharedStorage>(params.schedule);
  if constexpr (kIsPrefill<Cfg>) {
    // In a mixed batch, the last CTAs leave their SMs to decode (schedule/sm_partition.h).
    bool const is_mixed = params.stream_k.ctas() > 0;
    if (is_mixed) pdl_wait_and_launch_dependents();
    if (is_mixed && blockIdx.x + params.schedule.queue->sms_for_decode >= gridDim.x) {
      if (uniform(threadIdx.x / 32) == 0) WorkCounter(params.schedule).retire();
      return;
    }
  } else {
    pdl_wait_and_launch_dependents();
  }
  int const warp = uniform(threadIdx.x / 32);
  if (warp < kWarpgroupWarps) {
    cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    if constexpr (kIsPrefill<Cfg>) start_prefill_warp(params.schedule, warp == 2);
    using Producer =
        std::conditional_t<Cfg::kListsTiles, ListedProducer<Cfg>, ForwardProducer<Cfg>>;
    Producer const producer = {params, maps, shared};
    if (warp == 0) producer.load_k();
    if (warp == 1) producer.load_v();
    if (warp == 2) producer.fetch_work_and_load_q();
    if (warp == 3) producer.store_outputs();
  } else if (kWidensKv<Cfg> && warp >= kWarpgroupWarps + Config::kConsumerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<Config::kWidenerRegisters>();
    pdl_wait();
    if constexpr (kWidensKv<Cfg>) KvWidener<Cfg>(params, shared, warp % kWarpgroupWarps).run();
  } else {
    cutlass::arch::warpgroup_reg_alloc<Config::kConsumerRegisters>();
    if constexpr (kIsPrefill<Cfg>) pdl_wait();
    bool const kv_needs_fence = kIsPrefill<Cfg> && !kWidensKv<Cfg> && maps.go_by_rows();
    typename EpilogueOf<Cfg>::LocalMemory local;
    ForwardConsumer<Cfg>(params, shared, warp - kWarpgroupWarps, kv_needs_fence, local).run();
  }
}

template <class Cfg>
cudaError_t launch_forward(ParamsOf<Cfg> const& params, cudaStream_t stream) {
  using Config = ForwardConfig<Cfg>;
  typename Config::Maps maps = {};
  if constexpr (kIsPrefill<Cfg>) {
    if (cudaError_t const error = maps.init_for_cache(params)) return error;
  } else {
    if (cudaError_t const error = maps.init(params)) return error;
  }
  if (cudaError_t const error = maps.out.init(params.out, params.q)) return error;
  if (cudaError_t const error = maps.bias.init(params)) return error;
  return launch<forward<Cfg>>(launch_shape_of<Config>(params), stream, params, maps);
}

}  // namespace fae::sm90
