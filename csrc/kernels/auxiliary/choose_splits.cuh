// How the prepare kernel chooses the split length of a varlen batch (schedule/split_kv.h). The
// sums are taken in a fixed order, so the same batch is always split in the same way.
#pragma once

#include "common/schedule/split_kv.h"
#include "common/util/warp.cuh"

namespace fae {

template <int kThreads>
class SplitChooser {
  static constexpr int kWarps = kThreads / 32;
  static_assert(SplitKv::kCandidates == 32, "each lane tries one");

 public:
  FAE_DEVICE SplitChooser(SplitKv const& split_kv, int batch)
      : split_kv_(split_kv), batch_(batch) {}

  // Called by the whole CTA. `load_of(b)` is the SequenceLoad of sequence b, and is asked of thread
  // b % kThreads. Both rounds run the same code, since the time goes to fetching instructions.
  template <class LoadOf>
  FAE_DEVICE int choose(LoadOf load_of) const {
    int length = SplitKv::kNoSplit;
    BatchLoad load;
#pragma unroll 1
    for (bool is_whole = true;; is_whole = false) {
      load = load_with(length, load_of);
      if (!is_whole) break;
      if (!split_kv_.may_pay(load)) return SplitKv::kNoSplit;
      length = split_kv_.candidate(lane_index(), load);
    }
    // Positive floats have the order of their bits.
    unsigned const score = __float_as_uint(split_kv_.score(load));
    unsigned const winners =
        __ballot_sync(kWholeWarp, score == __reduce_min_sync(kWholeWarp, score));
    return __shfl_sync(kWholeWarp, length, __ffs(winners) - 1);
  }

 private:
  // The whole batch with this lane's length. The warps divide the sequences.
  template <class LoadOf>
  FAE_DEVICE BatchLoad load_with(int length, LoadOf load_of) const {
    __shared__ SequenceLoad sequences[kThreads];
    __shared__ float words[kThreads][sizeof(BatchLoad) / sizeof(float)];
    auto* const of_threads = reinterpret_cast<BatchLoad*>(words);
    BatchLoad mine;
#pragma unroll 1
    for (int first = 0; first < batch_; first += kThreads) {
      int const count = min(batch_ - first, kThreads);
      __syncthreads();
      if (threadIdx.x < count) sequences[threadIdx.x] = load_of(first + threadIdx.x);
      __syncthreads();
#pragma unroll 2
      for (int i = threadIdx.x / 32; i < count; i += kWarps)
        mine.add(split_kv_.load_with(sequences[i], length));
    }
    of_threads[threadIdx.x] = mine;
    __syncthreads();
    BatchLoad sum;
#pragma unroll 1
    for (int warp = 0; warp < min(batch_, kWarps); ++warp)
      sum.add(of_threads[32 * warp + lane_index()]);
    return sum;
  }

  SplitKv const& split_kv_;
  int batch_;
};

}  // namespace fae
