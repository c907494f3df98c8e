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

using namespace decode;

constexpr int kSlotThreads = 64;  // more would not fit on an SM beside two decode blocks
constexpr int kThreads = 2 * kSlotThreads;
constexpr int kLoadsAtOnce = 4;  // the time goes to waiting for L2

// Over the lanes whose indices differ only from bit `low_bits` up.
FAE_DEVICE Partial combined_across_lanes(Partial const& mine, int low_bits, float c) {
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
  float const row_max = reduce(mine.weight.row_max, [](float a, float b) { return fmaxf(a, b); });
  float const own_sum = mine.sum_at(row_max, c);
  Partial added = {{row_max, sum(own_sum)}};
  mine.add_to(added, own_sum);
  auto const [x, y, z, w] = added.mean;
  return {added.weight, {sum(x), sum(y), sum(z), sum(w)}};
}

// Of the pieces in every `step`-th of the item's shares, from `share` on. A load too many repeats
// the last piece without its sum, which is quicker than a branch.
FAE_DEVICE Partial gather_some(InferenceParams const& params, Range shares, Quad quad, int share,
                               int step) {
  StreamKSchedule const& stream_k = params.stream_k;
  Partial parts[kLoadsAtOnce];
#pragma unroll
  for (int i = 0; i < kLoadsAtOnce; ++i, share += step) {
    int const slot = stream_k.slot_of(min(share, shares.end - 1), stream_k.member_of(blockIdx.x),
                                      i == 0 && share == shares.begin);
    parts[i] = SlotQuad(params, slot, quad).load();
    if (share >= shares.end) parts[i].weight.sum = 0.f;
  }
  return combined(parts, params.score.exp_scale_log2);
}

FAE_DEVICE Partial gather(InferenceParams const& params, Range shares, Quad quad, int share,
                          int step) {
  pdl_wait();
  Partial total = gather_some(params, shares, quad, share, step);
#pragma unroll 1
  while (__builtin_expect((share += kLoadsAtOnce * step) < shares.end, false)) {
    total = combined({total, gather_some(params, shares, quad, share, step)},
                     params.score.exp_scale_log2);
  }
  return total;
}

// A team of lanes takes one Quad, and its members take different pieces.
template <DType kDType>
FAE_DEVICE void combine_splits(InferenceParams const& params, PackedRows const& item,
                               Range shares) {
  int const splits = shares.size();
  // A warp has at least two teams, so that a piece is read in whole sectors.
  int const team_bits = max(5 - bits_for(ceil_div(splits, kLoadsAtOnce)), 1);
  int const quad_bits = bits_for(params.out.cols / 4);
  int const quads = item.rows.size() << quad_bits;
  int const warp = threadIdx.x % kSlotThreads / 32 * splits + params.stream_k.range_of(blockIdx.x) -
                   shares.begin;
  int const member = lane_index() >> team_bits;
  int const team = lane_index() - (member << team_bits);

#pragma unroll 1
  for (int first = warp << team_bits; first < quads;
       first += kSlotThreads / 32 * splits << team_bits) {
    Quad quad = Quad::at(first + team, quad_bits);
    bool const exists = first + team < quads && quad.col < params.out.cols;
    if (!exists) quad = {};
    ResultQuad const result(params, item, quad);
    Partial total = gather(params, shares, quad, shares.begin + member, 32 >> team_bits);
    if (team_bits < 5) total = combined_across_lanes(total, team_bits, params.score.exp_scale_log2);
    if (member == 0 && exists) result.store<kDType>(total, params.score);
  }
}

FAE_DEVICE void check_and_fill(InferenceParams const& params) {
  CacheLayout const layout = params.cache_layout();
  bool const reports = params.error_word && blockIdx.x == params.stream_k.ctas();
  auto const report = [&](fae_index_error error) {
    if (reports && error != FAE_INDEX_OK) *params.error_word = error;
  };
  bool const extents_valid = extents_are_valid<kThreads>(layout, report);
  for (int b = threadIdx.x; reports && extents_valid && b < layout.batch; b += kThreads) {
    if (!layout.is_valid(b)) report(layout.fault(b));
  }
  fill_padding<kThreads>(layout, layout.q, {{params.out}, params.lse}, extents_valid,
                         params.stream_k.ctas());
}

template <DType kDType>
__global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    combine(__grid_constant__ InferenceParams const params) {
  see_inputs();
  pdl_launch_dependents();
  if (blockIdx.x < params.stream_k.ctas()) {
    PackedRows item;
    Range shares = {};
    for_each_own_split<kThreads>(params, params.stream_k, [&](KvSplit const& split, CtaRanges all) {
      if (split.is_whole || split.opens_item != (threadIdx.x >= kSlotThreads)) return;
      item = split.item;
      shares = all.meeting(split.place);
    });
    if (!shares.empty()) combine_splits<kDType>(params, item, shares);
  } else {
    check_and_fill(params);
  }
  pdl_wait();
}

}  // namespace

cudaError_t launch_combine(InferenceParams const& params, cudaStream_t stream) {
  bool const fills = params.schedule.varlen && !params.schedule.queue;
  int const fill_blocks = fills ? ctas_to_fill(params.layout, params.layout.q.rows) : 0;
  LaunchShape const shape = {.grid = dim3(params.stream_k.ctas() + fill_blocks),
                             .threads = kThreads,
                             .use_pdl = params.use_pdl};
  return params.dtype == DType::fp16 ? launch<combine<DType::fp16>>(shape, stream, params)
                                     : launch<combine<DType::bf16>>(shape, stream, params);
}

}  // namespace fae
