// How a CTA finds its splits under the stream-K schedule (schedule/stream_k.h).
//
// The sequences' lengths are known only on the device. Every CTA adds up the iterations of all
// sequences for itself, which costs less than a scheduling kernel before this one would.
#pragma once

#include "common/params/inference.h"
#include "common/ptx/workarounds.cuh"
#include "common/util/warp.cuh"

namespace fae::decode {

// The first sequence with iterations in a CTA's range, and the number of that sequence's first
// iteration.
struct RangeStart {
  SequenceWork sequence_work;
  int offset;
};

FAE_DEVICE SequenceWork sequence_work_of(InferenceParams const& params,
                                         StreamKSchedule const& stream_k, int batch) {
  return stream_k.sequence_work(params.layout, params.window,
                                params.cache_layout().sequence(batch));
}

// The next two functions find `start`, and return the number of iterations of the whole call. That
// number is 0 if cu_seqlens is unusable.

// A single sequence needs no prefix sum over the CTA, which saves 0.5 us (H200).
FAE_DEVICE int scan_one_sequence(InferenceParams const& params, StreamKSchedule const& stream_k,
                                 RangeStart& start) {
  start = {sequence_work_of(params, stream_k, 0), 0};
  bool const is_valid = params.layout.q.extent_is_valid(0) & params.layout.k.extent_is_valid(0);
  return is_valid ? start.sequence_work.iterations() : 0;
}

// Each thread adds up a run of sequences. After a prefix sum, the thread whose run holds the start
// of the range steps back through its run to the right sequence.
template <int kThreads>
FAE_DEVICE int scan_sequences(InferenceParams const& params, StreamKSchedule const& stream_k,
                              RangeStart& start) {
  __shared__ RangeStart found;
  BatchLayout const& layout = params.layout;
  int const run = ceil_div(layout.batch, kThreads);
  Range const mine = Range{0, run}.shifted(threadIdx.x * run).clamped({0, layout.batch});
  SequenceWork sequence_work = {};
  unsigned iterations = 0;  // bad offsets may make it wrap
  bool extents_valid = true;
#pragma unroll 1
  for (int batch = mine.begin; batch < mine.end; ++batch) {
    sequence_work = sequence_work_of(params, stream_k, batch);
    extents_valid &= layout.q.extent_is_valid(batch) & layout.k.extent_is_valid(batch);
    iterations += sequence_work.iterations();
  }
  unsigned total = 0;
  unsigned const run_offset = cta_exclusive_sum<kThreads>(iterations, total);

  unsigned const begin =
      CtaRanges{stream_k.ranges, int(total)}[stream_k.range_of(blockIdx.x)].begin;
  if (extents_valid && begin - run_offset < iterations) {
    unsigned offset = run_offset + iterations - sequence_work.iterations();
    while (__builtin_expect(offset > begin && sequence_work.sequence.batch > mine.begin, false)) {
      sequence_work = sequence_work_of(params, stream_k, sequence_work.sequence.batch - 1);
      offset -= sequence_work.iterations();
    }
    found = {sequence_work, int(offset)};
  }
  extents_valid = __syncthreads_and(extents_valid);
  start = found;
  return extents_valid ? total : 0;
}

// Called by the whole CTA. Calls `visit(split, ranges)` for each split of this CTA, in order.
template <int kThreads, int kSegment = kMaxRows, class Visit>
FAE_DEVICE void for_each_own_split(InferenceParams const& params, StreamKSchedule const& stream_k,
                                   Visit visit) {
  RangeStart start;
  int const iterations = params.layout.batch == 1
                             ? scan_one_sequence(params, stream_k, start)
                             : scan_sequences<kThreads>(params, stream_k, start);
  // With a uniform count, ptxas can tell that a warp stays together in the loops below.
  CtaRanges const ranges = {stream_k.ranges, uniform_by_reduction(iterations)};
  Range const mine = ranges[stream_k.range_of(blockIdx.x)];
  if (mine.empty()) return;

  auto [sequence_work, offset] = start;
  while (true) {
    stream_k.for_each_split<kSegment>(sequence_work, offset, mine,
                                      stream_k.head_in_cluster(blockIdx.x),
                                      [&](KvSplit const& split) { visit(split, ranges); });
    offset += sequence_work.iterations();
    if (offset >= mine.end) return;
    sequence_work = sequence_work_of(params, stream_k, sequence_work.sequence.batch + 1);
  }
}

}  // namespace fae::decode
