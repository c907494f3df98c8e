// How a block finds its pieces of the line (schedule/stream_k.h). Every block measures the whole
// line, which costs less than a kernel before it would.
#pragma once

#include "common/params/inference.h"
#include "common/util/warp.cuh"

namespace fae::decode {

// The first stretch that reaches into a block's share of the line.
struct LineStart {
  SequenceWork sequence_work;
  int offset;
};

FAE_DEVICE SequenceWork sequence_work_of(InferenceParams const& params,
                                         StreamKSchedule const& stream_k, int batch) {
  return stream_k.sequence_work(params.layout, params.window,
                                params.cache_layout().sequence(batch));
}

// These two return the line's length, which is 0 if cu_seqlens_q is unusable.

// One sequence needs no sum over the block, which saves 0.5 us (H200).
FAE_DEVICE int measure_alone(InferenceParams const& params, StreamKSchedule const& stream_k,
                             LineStart& start) {
  start = {sequence_work_of(params, stream_k, 0), 0};
  return params.layout.q.extent_is_valid(0) ? start.sequence_work.length() : 0;
}

// Each thread takes a run of sequences.
template <int kThreads>
FAE_DEVICE int measure_together(InferenceParams const& params, StreamKSchedule const& stream_k,
                                LineStart& start) {
  __shared__ LineStart found;
  BatchLayout const& layout = params.layout;
  int const run = ceil_div(layout.batch, kThreads);
  Range const mine = Range{0, run}.shifted(threadIdx.x * run).clamped({0, layout.batch});
  SequenceWork sequence_work = {};
  unsigned length = 0;  // bad offsets may make it wrap
  bool extents_valid = true;
#pragma unroll 1
  for (int batch = mine.begin; batch < mine.end; ++batch) {
    sequence_work = sequence_work_of(params, stream_k, batch);
    extents_valid &= layout.q.extent_is_valid(batch);
    length += sequence_work.length();
  }
  unsigned total = 0;
  unsigned const run_offset = cta_exclusive_sum<kThreads>(length, total);

  unsigned const begin =
      CtaRanges{stream_k.ranges, int(total)}[stream_k.range_of(blockIdx.x)].begin;
  if (extents_valid && begin - run_offset < length) {
    unsigned offset = run_offset + length - sequence_work.length();
    while (__builtin_expect(offset > begin && sequence_work.sequence.batch > mine.begin, false)) {
      sequence_work = sequence_work_of(params, stream_k, sequence_work.sequence.batch - 1);
      offset -= sequence_work.length();
    }
    found = {sequence_work, int(offset)};
  }
  extents_valid = __syncthreads_and(extents_valid);
  start = found;
  return extents_valid ? total : 0;
}

// By the whole block. `visit` gets each piece and the CtaRanges.
template <int kThreads, int kSegment = kMaxRows, class Visit>
FAE_DEVICE void for_each_own_split(InferenceParams const& params, StreamKSchedule const& stream_k,
                                   Visit visit) {
  LineStart start;
  int const length = params.layout.batch == 1 ? measure_alone(params, stream_k, start)
                                              : measure_together<kThreads>(params, stream_k, start);
  // The reduction proves to ptxas that a warp stays together.
  CtaRanges const shares = {stream_k.ranges, __reduce_max_sync(kWholeWarp, length)};
  Range const mine = shares[stream_k.range_of(blockIdx.x)];
  if (mine.empty()) return;

  auto [sequence_work, offset] = start;
  while (true) {
    stream_k.for_each_split<kSegment>(sequence_work, offset, mine, stream_k.member_of(blockIdx.x),
                                      [&](KvSplit const& split) { visit(split, shares); });
    offset += sequence_work.length();
    if (offset >= mine.end) return;
    sequence_work = sequence_work_of(params, stream_k, sequence_work.sequence.batch + 1);
  }
}

}  // namespace fae::decode
