// The combine step of split-KV decode: merges the partial results of each work tile that the decode
// kernel split, weighted by their softmax sums, and writes out and lse.
//
// With PDL this kernel starts while the decode kernel still runs. CTA i repeats the search of
// decode CTA i to learn which partial results that CTA leaves, and only then waits. Half of its
// threads serve the decode CTA's first split, and half its last. A work tile's rows are divided
// among the CTAs of all its splits, so the work is even however finely the keys were split. The
// order of the sums is fixed, so the results are deterministic.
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

// The same up to the work tile's last split.
FAE_DEVICE Partial gather(InferenceParams const& params, Range ranges, Chunk chunk, int range,
                          int step) {
  pdl_wait();
  Partial total = gather_some(params, ranges, chunk, range, step);
#pragma unroll 1
  while (__builtin_expect((range += kLoadsAtOnce * step) < ranges.end, false)) {
    total = combined({total, gather_some(params, ranges, chunk, range, step)},
                     params.score.exp_scale_log2);
  }
  return total;
}

// A team of lanes takes one Chunk, and its members read different splits. A warp has 2^team_bits
// teams.
template <DType kDType>
FAE_DEVICE void combine_splits(InferenceParams const& params, PackedRows const& work,
                               Range ranges) {
  int const splits = ranges.size();
  // A warp has at least two teams, so that a partial result is read in whole 32-byte sectors.
  int const team_bits = max(5 - bits_for(ceil_div(splits, kLoadsAtOnce)), 1);
  int const chunk_bits = bits_for(params.out.cols / 4);
  int const chunks = work.rows.size() << chunk_bits;
  int const warp = threadIdx.x % kThreadsPerPartial / 32 * splits +
                   params.stream_k.range_of(blockIdx.x) - ranges.begin;
  int const member = lane_index() >> team_bits;
  int const team = lane_index() - (member << team_bits);

#pragma unroll 1
  for (int first = warp << team_bits; first < chunks;
       first += kThreadsPerPartial / 32 * splits << team_bits) {
    Chunk chunk = Chunk::at(first + team, chunk_bits);
    bool const exists = first + team < chunks && chunk.col < params.out.cols;
    if (!exists) chunk = {};
    ResultChunk const result(params, work, chunk);
    Partial total = gather(params, ranges, chunk, ranges.begin + member, 32 >> team_bits);
    if (team_bits < 5) total = combined_across_lanes(total, team_bits, params.score.exp_scale_log2);
    if (member == 0 && exists) result.store<kDType>(total, params.score);
  }
}

template <DType kDType>
__global__ void __launch_bounds__(kThreads, 1024 / kThreads)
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
    if (!ranges.empty()) combine_splits<kDType>(params, work, ranges);
  } else {
    check_and_fill<kThreads>(params, params.stream_k.ctas());
  }
  pdl_wait();
}

}  // namespace

cudaError_t launch_combine(InferenceParams const& params, cudaStream_t stream) {
  bool const fills = params.schedule.varlen && !params.schedule.queue;
  int const fill_ctas = fills ? ctas_to_fill(params.layout, params.layout.q.rows) : 0;
  LaunchShape const shape = {.grid = dim3(params.stream_k.ctas() + fill_ctas),
                             .threads = kThreads,
                             .use_pdl = params.use_pdl};
  return params.dtype == DType::fp16 ? launch<combine<DType::fp16>>(shape, stream, params)
                                     : launch<combine<DType::bf16>>(shape, stream, params);
}

}  // namespace fae
