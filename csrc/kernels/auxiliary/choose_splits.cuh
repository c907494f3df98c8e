// How the prepare kernel chooses the split length of a varlen batch (schedule/split_kv.h). The
// sums are taken in a fixed order, so the same batch is always split in the same way.
#pragma once

#include "common/schedule/split_kv.h"
#include "common/util/warp.cuh"

namespace fae {

// Called by the whole CTA, whose first `warps` warps have loads. Sums them lane by lane.
template <int kThreads>
__device__ BatchLoad sum_over_warps(BatchLoad const& mine, int warps) {
  __shared__ float words[kThreads][sizeof(BatchLoad) / sizeof(float)];
  auto* const loads = reinterpret_cast<BatchLoad*>(words);
  __syncthreads();
  loads[threadIdx.x] = mine;
  __syncthreads();
  BatchLoad sum;
#pragma unroll 4
  for (int warp = 0; warp < warps; ++warp) sum.add(loads[32 * warp + lane_index()]);
  return sum;
}

// A struct of 32-bit words, as another lane has it.
template <class T>
FAE_DEVICE T from_lane(T value, int lane) {
  auto* const words = reinterpret_cast<uint32_t*>(&value);
#pragma unroll
  for (int i = 0; i < sizeof(T) / 4; ++i) words[i] = __shfl_sync(kWholeWarp, words[i], lane);
  return value;
}

// Called by the whole CTA. `load_of(b)` is the SequenceLoad of sequence b.
template <int kThreads, class LoadOf>
__device__ int choose_split_length(SplitKv const& split_kv, int batch, LoadOf load_of) {
  // Neighbouring sequences go to different warps, which all have work even in a small batch.
  constexpr int kWarps = kThreads / 32;
  int const warps = min(batch, kWarps);
  auto const load_in = [&](int first) {
    int const b = first + lane_index() * kWarps + threadIdx.x / 32;
    return b < batch ? load_of(b) : SequenceLoad{};
  };
  SequenceLoad const first_load = load_in(0);
  auto const for_each_load = [&](auto visit) {
#pragma unroll 1
    for (int first = 0; first < batch; first += kThreads)
      visit(first == 0 ? first_load : load_in(first));
  };

  BatchLoad whole;
  for_each_load([&](SequenceLoad own) { whole.add(split_kv.load_with(own, SplitKv::kNoSplit)); });
  whole = sum_over_warps<kThreads>(whole, warps);
#pragma unroll 1
  for (int distance = 1; distance < min(32, ceil_div(batch, kWarps)); distance *= 2)
    whole.add(from_lane(whole, lane_index() ^ distance));
  whole = from_lane(whole, 0);
  if (!split_kv.may_pay(whole)) return SplitKv::kNoSplit;

  // Each lane tries one candidate on all of its warp's sequences.
  static_assert(SplitKv::kCandidates == 32);
  int const length = split_kv.candidate(lane_index(), whole);
  BatchLoad split;
  for_each_load([&](SequenceLoad own) {
    for (unsigned todo = __ballot_sync(kWholeWarp, own.work_tiles > 0); todo; todo &= todo - 1)
      split.add(split_kv.load_with(from_lane(own, __ffs(todo) - 1), length));
  });
  // Positive floats have the order of their bits.
  unsigned const score = __float_as_uint(split_kv.score(sum_over_warps<kThreads>(split, warps)));
  unsigned const winners = __ballot_sync(kWholeWarp, score == __reduce_min_sync(kWholeWarp, score));
  return __shfl_sync(kWholeWarp, length, __ffs(winners) - 1);
}

}  // namespace fae
