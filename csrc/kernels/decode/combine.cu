// The kernel after decode. While that runs, each block finds out which pieces its decode block
// leaves in slots. An item's rows are shared among the blocks of all its pieces, so the work is
// even however finely it was split. The order of the sums is fixed. Any further blocks fill gaps.
#include "common/params/auxiliary.h"
#include "common/ptx/sync.cuh"
#include "common/util/launch.cuh"
#include "kernels/decode/epilogue.cuh"
#include "kernels/decode/find_splits.cuh"
#include "kernels/fill_padding.cuh"

namespace fae {
namespace {

constexpr int kSlotThreads = 64;  // more would not fit on an SM beside two decode blocks
constexpr int kThreads = 2 * kSlotThreads;
constexpr int kLoadsAtOnce = 4;  // the time goes to waiting for L2

// Over the lanes whose indices differ only from bit `low_bits` up.
FAE_DEVICE Partial joined_across_lanes(Partial const& mine, int low_bits, float c) {
  auto const reduce = [&](float value, auto combine) {
#pragma unroll
    for (int bit = 1; bit < 5; ++bit) {
      float const other = __shfl_xor_sync(kWholeWarp, value, 1 << bit);
      if (bit >= low_bits) value = combine(value, other);
    }
    return value;
  };
  auto const sum = [&](float value) {
    return reduce(value, [](float a, float b) { return a + b; });
  };
  float const reference =
      reduce(mine.weight.reference, [](float a, float b) { return fmaxf(a, b); });
  float const own_sum = mine.sum_at(reference, c);
  Partial added = {{reference, sum(own_sum)}};
  mine.add_to(added, own_sum);
  auto const [x, y, z, w] = added.mean;
  return {added.weight, {sum(x), sum(y), sum(z), sum(w)}};
}

// Of the pieces in every `step`-th of the item's shares, from `share` on. A load too many repeats
// the last piece without its sum, which is quicker than a branch.
FAE_DEVICE Partial gather_some(InferenceParams const& params, Range shares, Quad quad, int share,
                               int step) {
  DecodeLine const& line = params.line;
  Partial parts[kLoadsAtOnce];
#pragma unroll
  for (int i = 0; i < kLoadsAtOnce; ++i, share += step) {
    int const slot = line.slot_of(lesser(share, shares.end - 1), line.member_of(blockIdx.x),
                                  i == 0 && share == shares.begin);
    parts[i] = SlotQuad(params, slot, quad).load();
    if (share >= shares.end) parts[i].weight.sum = 0.f;
  }
  return joined(parts, params.score.unit_log2);
}

FAE_DEVICE Partial gather(InferenceParams const& params, Range shares, Quad quad, int share,
                          int step) {
  wait_for_previous_kernel();
  Partial total = gather_some(params, shares, quad, share, step);
#pragma unroll 1
  while (__builtin_expect((share += kLoadsAtOnce * step) < shares.end, false)) {
    total = joined({total, gather_some(params, shares, quad, share, step)}, params.score.unit_log2);
  }
  return total;
}

// A team of lanes takes one Quad, and its members take different pieces.
template <DType kDType>
FAE_DEVICE void join_pieces(InferenceParams const& params, PackedRows const& item, Range shares) {
  int const pieces = shares.size();
  // A warp has at least two teams, so that a piece is read in whole sectors.
  int const team_bits = greater(5 - bits_for(div_up(pieces, kLoadsAtOnce)), 1);
  int const quad_bits = bits_for(params.out.cols / 4);
  int const quads = item.rows.size() << quad_bits;
  int const warp =
      threadIdx.x % kSlotThreads / 32 * pieces + params.line.share_of(blockIdx.x) - shares.begin;
  int const member = lane_index() >> team_bits;
  int const team = lane_index() - (member << team_bits);

#pragma unroll 1
  for (int first = warp << team_bits; first < quads;
       first += kSlotThreads / 32 * pieces << team_bits) {
    Quad quad = Quad::at(first + team, quad_bits);
    bool const exists = first + team < quads && quad.col < params.out.cols;
    if (!exists) quad = {};
    ResultQuad const result(params, item, quad);
    Partial total = gather(params, shares, quad, shares.begin + member, 32 >> team_bits);
    if (team_bits < 5) total = joined_across_lanes(total, team_bits, params.score.unit_log2);
    if (member == 0 && exists) result.store<kDType>(total, params.score);
  }
}

FAE_DEVICE void check_and_fill(InferenceParams const& params) {
  CacheGeometry const geometry = params.cache_geometry();
  bool const reports = params.error_word && blockIdx.x == params.line.blocks();
  auto const report = [&](fae_index_error error) {
    if (reports && error != FAE_INDEX_OK) *params.error_word = error;
  };
  bool const rooms_valid = rooms_are_valid<kThreads>(geometry, report);
  for (int b = threadIdx.x; reports && rooms_valid && b < geometry.batch; b += kThreads) {
    if (!geometry.is_valid(b)) report(geometry.fault(b));
  }
  fill_gaps<kThreads>(geometry, geometry.q, {{params.out}, params.lse}, rooms_valid,
                      params.line.blocks());
}

template <DType kDType>
__global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    join(__grid_constant__ InferenceParams const params) {
  see_inputs();
  let_next_kernel_start();
  if (blockIdx.x < params.line.blocks()) {
    PackedRows item;
    Range shares = {};
    for_each_own_piece<kThreads>(params, params.line, [&](Piece const& piece, EvenShares all) {
      if (piece.is_whole || piece.opens_item != (threadIdx.x >= kSlotThreads)) return;
      item = piece.item;
      shares = all.meeting(piece.place);
    });
    if (!shares.empty()) join_pieces<kDType>(params, item, shares);
  } else {
    check_and_fill(params);
  }
  wait_for_previous_kernel();
}

}  // namespace

cudaError_t launch_join(InferenceParams const& params, cudaStream_t stream) {
  bool const fills = params.schedule.ragged && !params.schedule.queue;
  int const fill_blocks = fills ? blocks_to_fill(params.geometry, params.geometry.q.rows) : 0;
  LaunchShape const shape = {.blocks = dim3(params.line.blocks() + fill_blocks),
                             .threads = kThreads,
                             .overlap = params.overlap_launches};
  return params.dtype == DType::fp16 ? launch<join<DType::fp16>>(shape, stream, params)
                                     : launch<join<DType::bf16>>(shape, stream, params);
}

}  // namespace fae
