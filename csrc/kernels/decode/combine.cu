// The combine step of split-KV decode: merges the partial results of each work tile that the decode
// kernel split, weighted by their softmax sums, and writes out and lse.
//
// With PDL this kernel starts while the decode kernel still runs. CTA i repeats the search of
// decode CTA i to learn which partial results that CTA leaves, and only then waits. Half of its
// threads serve the decode CTA's first split, and half its last. A work tile's rows are divided
// among the CTAs of all its splits, so the work is even however finely the keys were split. The
// order of the sums is fixed, so the results are deterministic.
//
// Where the partial results are large, several CTAs along the grid's y share that work.
//
// Any CTAs beyond those of the decode kernel check the index tensors and fill the padding rows.
#include "common/params/auxiliary.h"
#include "common/ptx/sync.cuh"
#include "common/util/launch.cuh"
#include "kernels/decode/epilogue.cuh"
#include "kernels/decode/find_splits.cuh"
#include "kernels/fill_padding.cuh"

namespace fae {
namespace {

using namespace decode;

// For each of the two partial results. More would not fit on an SM beside two decode CTAs.
constexpr int kThreadsPerPartial = 64;
constexpr int kThreads = 2 * kThreadsPerPartial;
constexpr int kLoadsAtOnce = 4;  // the time goes to waiting for L2

// How a lane's work is laid out, for heads up to 256 or for wider ones. One Chunk at a time, 16
// rows of 512 would take about 25 us (H200). So there a lane takes four Chunks, kWideStride columns
// apart, whose weights are the same. That takes too many registers to run beside the decode kernel,
// so its CTAs have the SMs to themselves.
template <bool kIsWide>
struct Shape {
  static constexpr int kChunks = kIsWide ? 4 : 1;
  static constexpr int kCtasPerSm = kIsWide ? 4 : 8;
};
constexpr int kWideStride = kMaxHeadDim / Shape<true>::kChunks;

// A lane's nth Chunk. One past the head size repeats the first.
FAE_DEVICE Chunk nth_chunk(InferenceParams const& params, Chunk first, int nth) {
  int const col = first.col + nth * kWideStride;
  return {first.row, nth == 0 || col < params.out.cols ? col : first.col};
}

// Combines kLoadsAtOnce splits: those of every `step`-th of the work tile's `ranges`, from `range`
// on. A load past the last split repeats that split with a sum of zero, which is quicker than a
// branch.
FAE_DEVICE Partial gather_some(InferenceParams const& params, Range ranges, Chunk chunk, int range,
                               int step) {
  StreamKSchedule const& stream_k = params.stream_k;
  Partial parts[kLoadsAtOnce];
#pragma unroll
  for (int i = 0; i < kLoadsAtOnce; ++i, range += step) {
    int const index =
        stream_k.partial_of(min(range, ranges.end - 1), stream_k.head_in_cluster(blockIdx.x),
                            i == 0 && range == ranges.begin);
    parts[i] = PartialChunk(params, index, chunk).load();
    if (range >= ranges.end) parts[i].state.sum = 0.f;
  }
  return combined(parts, params.score.exp_scale_log2);
}

// The same up to the work tile's last split, for each of the lane's Chunks.
template <int kChunks>
FAE_DEVICE void gather(InferenceParams const& params, Range ranges, Chunk chunk, int range,
                       int step, Partial (&totals)[kChunks]) {
  auto const some = [&](int nth) {
    return gather_some(params, ranges, nth_chunk(params, chunk, nth), range, step);
  };
  pdl_wait();
#pragma unroll
  for (int nth = 0; nth < kChunks; ++nth) totals[nth] = some(nth);
#pragma unroll 1
  while (__builtin_expect((range += kLoadsAtOnce * step) < ranges.end, false)) {
#pragma unroll
    for (int nth = 0; nth < kChunks; ++nth) {
      totals[nth] = combined({totals[nth], some(nth)}, params.score.exp_scale_log2);
    }
  }
}

// A team of lanes takes one Chunk, and its members read different splits. A warp has 2^team_bits
// teams.
template <DType kDType, bool kIsWide>
FAE_DEVICE void combine_splits(InferenceParams const& params, PackedRows const& work,
                               Range ranges) {
  constexpr int kChunks = Shape<kIsWide>::kChunks;
  int const warps_per_split = kThreadsPerPartial / 32 * gridDim.y;
  int const splits = ranges.size();
  // A warp has at least two teams, so that a partial result is read in whole 32-byte sectors.
  int const team_bits = max(5 - bits_for(ceil_div(splits, kLoadsAtOnce)), 1);
  int const chunk_bits = bits_for((kIsWide ? kWideStride : params.out.cols) / 4);
  int const chunks = work.rows.size() << chunk_bits;
  int const thread = blockIdx.y * kThreadsPerPartial + threadIdx.x % kThreadsPerPartial;
  int const warp = thread / 32 * splits + params.stream_k.range_of(blockIdx.x) - ranges.begin;
  int const member = lane_index() >> team_bits;
  int const team = lane_index() - (member << team_bits);

#pragma unroll 1
  for (int first = warp << team_bits; first < chunks;
       first += warps_per_split * splits << team_bits) {
    Chunk chunk = Chunk::at(first + team, chunk_bits);
    bool const exists = first + team < chunks && chunk.col < params.out.cols;
    if (!exists) chunk = {};
    ResultChunk const result(params, work, chunk);
    Partial totals[kChunks];
    gather(params, ranges, chunk, ranges.begin + member, 32 >> team_bits, totals);
#pragma unroll
    for (int nth = 0; nth < kChunks; ++nth) {
      Partial total = totals[nth];
      if (team_bits < 5)
        total = combined_across_lanes(total, team_bits, params.score.exp_scale_log2);
      if (member == 0 && exists && (nth == 0 || chunk.col + nth * kWideStride < params.out.cols))
        result.further_on(nth * kWideStride).template store<kDType>(total, params.score);
    }
  }
}

template <DType kDType, bool kIsWide>
__global__ void __launch_bounds__(kThreads, Shape<kIsWide>::kCtasPerSm)
    combine(__grid_constant__ InferenceParams const params) {
  see_inputs();
  pdl_launch_dependents();
  if (blockIdx.x < params.stream_k.ctas()) {
    PackedRows work;
    Range ranges = {};
    for_each_own_split<kThreads>(params, params.stream_k, [&](KvSplit const& split, CtaRanges all) {
      if (split.is_whole || split.is_first != (threadIdx.x >= kThreadsPerPartial)) return;
      work = split.work;
      ranges = all.overlapping(split.iterations);
    });
    if (!ranges.empty()) combine_splits<kDType, kIsWide>(params, work, ranges);
  } else if (blockIdx.y == 0) {
    check_and_fill<kThreads>(params, params.stream_k.ctas());
  }
  pdl_wait();
}

template <bool kIsWide>
cudaError_t launch_for_width(InferenceParams const& params, cudaStream_t stream) {
  bool const fills = params.schedule.varlen && !params.schedule.queue;
  int const fill_ctas = fills ? ctas_to_fill(params.layout, params.layout.q.rows) : 0;
  LaunchShape const shape = {
      .grid = dim3(params.stream_k.ctas() + fill_ctas, params.stream_k.combine_ctas),
      .threads = kThreads,
      .use_pdl = params.use_pdl};
  return params.dtype == DType::fp16 ? launch<combine<DType::fp16, kIsWide>>(shape, stream, params)
                                     : launch<combine<DType::bf16, kIsWide>>(shape, stream, params);
}

}  // namespace

cudaError_t launch_combine(InferenceParams const& params, cudaStream_t stream) {
  return params.out.cols > 2 * kWideStride ? launch_for_width<true>(params, stream)
                                           : launch_for_width<false>(params, stream);
}

}  // namespace fae
