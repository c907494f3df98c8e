// The Blackwell forward kernel: one persistent block per SM, with two query tiles of 128 rows in
// flight. It has never run on a Blackwell GPU; docs/blackwell.md says what stands in for that.
//
// S, P and O stay in tensor memory. One warp starts all MMAs, so that the tensor cores work for one
// query tile while the other's warpgroup does its softmax. Another warpgroup rescales O when it
// must, and stores it. The stream of steps does not stop between items.
//
//   tensor cores | QK0 QK1 |        | PV0 QK0 | PV1 QK1 | PV0 QK0 | PV1 QK1 |
//   softmax 0        |  S0 -> P0    |         |S0 -> P0 |         |S0 -> P0 |
//   softmax 1              |  S1 -> P1        |         |S1 -> P1 |         |S1 -> P1
//   correction                                   | O0 |    | O1 |    | O0 |
//
//   ring    written by  read by          a stage is free again when
//   feed    K's warp    all other roles  each is done with the item
//   q       Q's warp    QK               the item's last QK is done
//   k, v    K's warp    QK, PV           both query tiles' MMAs are done
//   score   QK          softmax          P has taken the place of S, and PV may start
//   factor  softmax     correction       it has been read
//   out     PV          correction       O has been rescaled, or read for the output
#pragma once

#include "kernels/sm100/forward/correction.cuh"
#include "kernels/sm100/forward/mma.cuh"
#include "kernels/sm100/forward/producer.cuh"
#include "kernels/sm100/forward/softmax.cuh"

namespace fae::sm100 {

// For each thread of a warpgroup. All start with 128.
inline constexpr int kSoftmaxRegisters = 200;
inline constexpr int kCorrectionRegisters = 64;
inline constexpr int kOtherRegisters = 512 - kQueryTiles * kSoftmaxRegisters - kCorrectionRegisters;

// By the whole block. `slot` is in shared memory.
FAE_DEVICE TensorMemory allocate_tensor_memory(TensorMemory& slot, int warp) {
  if (warp == kMmaWarp) {
    hw::allocate(slot.base, TensorMemory::kCols);
    hw::fence_before_sync();
  }
  __syncthreads();
  return {uint32_t(uniform(slot.base))};
}

template <class Cfg>
__global__ void __launch_bounds__(kThreads, 1)
    forward(__grid_constant__ InferenceParams const params,
            __grid_constant__ typename ForwardConfig<Cfg>::Maps const maps) {
  auto& shared = start_cta<typename ForwardConfig<Cfg>::SharedStorage>(params.schedule);
  int const warp = uniform(threadIdx.x / 32);
  TensorMemory const memory = allocate_tensor_memory(shared.tensor_memory, warp);
  if (warp < kCorrectionWarp) {
    hw::take_registers<kSoftmaxRegisters>();
    ForwardSoftmax<Cfg>(params, shared, memory, warp).run();
  } else if (warp < kMmaWarp) {
    hw::keep_registers<kCorrectionRegisters>();
    ForwardCorrection<Cfg>(maps.out, shared, memory, warp).run();
  } else {
    hw::keep_registers<kOtherRegisters>();
    ForwardProducer<Cfg> const copy = {params, maps, shared};
    if (warp == kKeyWarp) copy.load_keys_and_values();
    if (warp == kQueryWarp) copy.load_queries();
    if (warp == kSpareWarp) hw::run_spare_warp();
    if (warp == kMmaWarp) {
      ForwardMma<Cfg>(shared, memory).run();
      hw::fence_after_sync();
      hw::deallocate(memory.base, TensorMemory::kCols);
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
  for (CUtensorMap* map : {&maps.q.map, &maps.k.map, &maps.v.map, &maps.out.map}) hw::confine(*map);
  return hw::launch<forward<Cfg>>({.grid = dim3(params.schedule.ctas),
                                   .threads = kThreads,
                                   .smem_bytes = sizeof(typename Config::SharedStorage)},
                                  stream, params, maps);
}

}  // namespace fae::sm100
