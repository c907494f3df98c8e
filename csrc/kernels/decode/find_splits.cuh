// How a block finds its pieces of the line (schedule/stream_k.h). Every block measures the whole
// line, which costs less than a kernel before it would.
#pragma once

#include "common/params/inference.h"
#include "common/util/warp.cuh"

namespace fae {

// The first stretch that reaches into a block's share of the line.
struct LineStart {
  Stretch stretch;
  int offset;
};

FAE_DEVICE Stretch stretch_of(InferenceParams const& params, DecodeLine const& line, int batch) {
  return line.stretch(params.geometry, params.window, params.cache_geometry().sequence(batch));
}

// These two return the line's length, which is 0 if cu_seqlens_q is unusable.

// One sequence needs no sum over the block, which saves 0.5 us (H200).
FAE_DEVICE int measure_alone(InferenceParams const& params, DecodeLine const& line,
                             LineStart& start) {
  start = {stretch_of(params, line, 0), 0};
  return params.geometry.q.room_is_valid(0) ? start.stretch.length() : 0;
}

// Each thread takes a run of sequences.
template <int kThreads>
FAE_DEVICE int measure_together(InferenceParams const& params, DecodeLine const& line,
                                LineStart& start) {
  __shared__ LineStart found;
  Geometry const& geometry = params.geometry;
  int const run = div_up(geometry.batch, kThreads);
  Range const mine = Range{0, run}.shifted(threadIdx.x * run).clamped({0, geometry.batch});
  Stretch stretch = {};
  unsigned length = 0;  // bad offsets may make it wrap
  bool rooms_valid = true;
#pragma unroll 1
  for (int batch = mine.begin; batch < mine.end; ++batch) {
    stretch = stretch_of(params, line, batch);
    rooms_valid &= geometry.q.room_is_valid(batch);
    length += stretch.length();
  }
  unsigned total = 0;
  unsigned const run_offset = sum_before<kThreads>(length, total);

  unsigned const begin = EvenShares{line.shares, int(total)}[line.share_of(blockIdx.x)].begin;
  if (rooms_valid && begin - run_offset < length) {
    unsigned offset = run_offset + length - stretch.length();
    while (__builtin_expect(offset > begin && stretch.sequence.batch > mine.begin, false)) {
      stretch = stretch_of(params, line, stretch.sequence.batch - 1);
      offset -= stretch.length();
    }
    found = {stretch, int(offset)};
  }
  rooms_valid = __syncthreads_and(rooms_valid);
  start = found;
  return rooms_valid ? total : 0;
}

// By the whole block. `visit` gets each piece and the EvenShares.
template <int kThreads, int kSegment = kMaxRows, class Visit>
FAE_DEVICE void for_each_own_piece(InferenceParams const& params, DecodeLine const& line,
                                   Visit visit) {
  LineStart start;
  int const length = params.geometry.batch == 1 ? measure_alone(params, line, start)
                                                : measure_together<kThreads>(params, line, start);
  // The reduction proves to ptxas that a warp stays together.
  EvenShares const shares = {line.shares, __reduce_max_sync(kWholeWarp, length)};
  Range const mine = shares[line.share_of(blockIdx.x)];
  if (mine.empty()) return;

  auto [stretch, offset] = start;
  while (true) {
    line.for_each_piece<kSegment>(stretch, offset, mine, line.member_of(blockIdx.x),
                                  [&](Piece const& piece) { visit(piece, shares); });
    offset += stretch.length();
    if (offset >= mine.end) return;
    stretch = stretch_of(params, line, stretch.sequence.batch + 1);
  }
}

}  // namespace fae
