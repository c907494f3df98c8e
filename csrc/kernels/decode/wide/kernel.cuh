// The forward kernel on mma.sync for heads over 256, absorbed MLA and sparse attention, on every
// GPU. The decode rows of the kernel table run it under the stream-K schedule, with the decode
// kernel's packed rows and its combine kernel. The other rows give a CTA to each work tile of the
// tile scheduler, which may interleave the heads of a GQA group and split the keys.
//
// Q and O of 16 rows are too large for one warp's registers. So the warps divide the channels as
// well as the rows, and exchange their terms of each score (warp_tile.cuh). All warps both load and
// compute, with ' for transposed:
//
//   load      KV0 KV1 KV2 Q | KV3            |                    | KV4            |
//   compute                 | terms of Q K0' | S0, P0, O += P0 V0 | terms of Q K1' | ...
//
// Each | is a __syncthreads. At the first of a step, its tile has landed, and the last step's
// buffer and partial scores are free. At the second, the partial scores are complete. In MLA a tile
// takes one of the four buffers, as drawn. Otherwise it takes two, and one tile is in flight.
#pragma once

#include "common/attention/kv_prefetch.cuh"
#include "common/ptx/sync.cuh"
#include "common/util/launch.cuh"
#include "kernels/decode/find_splits.cuh"
#include "kernels/decode/wide/loads.cuh"
#include "kernels/decode/wide/warp_tile.cuh"

namespace fae::decode::wide {

template <class Cfg, class Steps>
FAE_DEVICE void run_step(InferenceParams const& params, Loads<Cfg, Steps> const& loads,
                         WarpTile<Cfg>& rows, TileStep const& step, int nth) {
  int const buffer = WideConfig<Cfg>::buffer_of(params, nth);
  bool const sees = rows.sees(step);
  rows.read_descales(step, nth == 0);
  loads.wait();
  __syncthreads();
  loads.load(nth + loads.depth());
  if (sees) rows.write_partial_scores(buffer);
  __syncthreads();
  if (sees) rows.attend(step, buffer);
}

// The prologue and the main loop. `end_segment(rows)` is called after each segment but the last,
// and `finish(rows)` after that one.
template <class Cfg, class Steps, class EndSegment, class Finish>
FAE_DEVICE void attend(InferenceParams const& params, Work const& work, Steps steps,
                       EndSegment end_segment, Finish finish) {
  Loads<Cfg, Steps> loads(params, work, steps);
  if (threadIdx.x == 0) WideConfig<Cfg>::shared().work = work;
  loads.look_up(work, 0);
  __syncthreads();
#pragma unroll 1
  for (int nth = 0; nth < loads.depth(); ++nth) loads.load(nth);
  WarpTile<Cfg> rows(params, work);
  __syncthreads();
  if constexpr (Cfg::kPass == Pass::decode) pdl_launch_dependents();

#pragma unroll 1
  for (int nth = 0; nth < steps.count();) {
    int const round_end = nth + steps_left<Loads<Cfg, Steps>::kRoundSteps>(nth + loads.depth());
    int const segment_end = steps.segment_end(nth);
    int const end = min(steps.count(), min(round_end, segment_end));
#pragma unroll 1
    do {
      run_step(params, loads, rows, steps.at(nth), nth);
    } while (++nth < end);
    if (nth == steps.count()) break;
    if (nth == round_end) loads.look_up(WideConfig<Cfg>::shared().work, nth + loads.depth());
    if (__builtin_expect(nth == segment_end, false)) end_segment(rows);
  }
  finish(rows);
}

// The stream-K schedule visits a very long split once for each segment. Q is then out of the
// registers when a segment ends, which keeps the main loop from spilling.
template <class Cfg>
FAE_DEVICE void attend_to_split(InferenceParams const& params, KvSplit const& split,
                                typename WarpTile<Cfg>::Segments& segments) {
  auto const finish = [&](WarpTile<Cfg>& rows) {
    if (__builtin_expect(split.precedes_segment, false))
      return rows.end_segment(segments, !split.follows_segment);
    StreamKSchedule const& stream_k = params.stream_k;
    int const partial = stream_k.partial_of(stream_k.range_of(blockIdx.x),
                                            stream_k.head_in_cluster(blockIdx.x), split.is_first);
    rows.store(segments, split.follows_segment, split.is_whole ? SplitRows::kWhole : partial);
  };
  Work const work = {split.work, params.stream_k.group, split.work.kv_head, split.keys};
  attend<Cfg>(params, work, DecodeSteps(split.kv_tiles), [](WarpTile<Cfg>&) {}, finish);
  __syncthreads();  // before the next split's loads overwrite shared memory
}

// `partial` is from SplitRows::partial_of.
template <class Cfg, class Steps>
FAE_DEVICE void attend_to_work_tile(InferenceParams const& params, Work const& work, Steps steps,
                                    int partial) {
  typename WarpTile<Cfg>::Segments segments;
  bool has_segments = false;  // earlier ones
  auto const end_segment = [&](WarpTile<Cfg>& rows) {
    rows.end_segment(segments, !has_segments);
    has_segments = true;
  };
  attend<Cfg>(params, work, steps, end_segment,
              [&](WarpTile<Cfg>& rows) { rows.store(segments, has_segments, partial); });
}

template <class Cfg>
__global__ void __maxnreg__(255) decode_kernel(__grid_constant__ InferenceParams const params) {
  constexpr int kThreads = WideConfig<Cfg>::kThreads;
  // This kernel waits for a prefill kernel as decode/kernel.cuh describes.
  bool const follows_prefill = params.schedule.max_work_tiles > 0;
  follows_prefill ? see_inputs() : pdl_wait();
  if (threadIdx.x >= kThreads - 32) KvPrefetcher(params).prefetch_first_slots();

  StreamKSchedule stream_k = params.stream_k;
  stream_k.tile_rows = Cfg::kTileQ;  // as constants, they cost no division
  stream_k.tile_keys = Cfg::kTileKv;
  typename WarpTile<Cfg>::Segments segments;
  for_each_own_split<kThreads, kSegmentTiles<Cfg::kTileKv>>(
      params, stream_k,
      [&](KvSplit const& split, CtaRanges) { attend_to_split<Cfg>(params, split, segments); });
  if (follows_prefill && blockIdx.x == gridDim.x - 1) pdl_wait();
}

template <class Cfg>
FAE_DEVICE Work work_of(InferenceParams const& params, CacheMask const& mask,
                        WorkTile const& tile) {
  FastDivmod const group = params.schedule.interleaved_heads;
  int const first = tile.tile * Cfg::kTileQ;
  Range const rows = {first, min(first + Cfg::kTileQ, tile.sequence.q.len * group.value)};
  Range const tokens = params.schedule.queries_in(first, rows.size());
  return {.packed = {tile.sequence, group.quotient(tile.head), rows},
          .group = group,
          .kv_head = floor_div(tile.head, params.layout.group),
          .keys = key_tiles_by_warp(mask, tokens.begin, tokens.size(), 1).visible};
}

template <class Cfg>
__global__ void __launch_bounds__(WideConfig<Cfg>::kThreads, 1)
    forward_kernel(__grid_constant__ InferenceParams const params) {
  constexpr int kKeys = Cfg::kTileKv;
  Schedule const& schedule = params.schedule;
  if (int(blockIdx.x) >= schedule.work_tiles(params.layout)) return;
  if constexpr (Cfg::kListsTiles) {
    WorkTile const tile = params.tile_lists.work(schedule, params.layout, blockIdx.x);
    CacheMask const mask(params.cache_masks, params.window, tile.sequence);
    attend_to_work_tile<Cfg>(params, work_of<Cfg>(params, mask, tile),
                             ListedSteps<kKeys>(params.tile_lists, tile), SplitRows::kWhole);
  } else {
    SplitWorkTile const tile = schedule.work(params.layout, blockIdx.x);
    CacheMask const mask(params.cache_masks, params.window, tile.sequence);
    Work const work = work_of<Cfg>(params, mask, tile);
    Range const tiles = {floor_div(work.keys.begin, kKeys), ceil_div(work.keys.end, kKeys)};
    PrefillSteps<kKeys> const steps(params.split_kv, params.split_kv.tiles_of(mask, tile, tiles));
    attend_to_work_tile<Cfg>(params, work, steps, SplitRows::partial_of(params.layout, tile));
  }
}

}  // namespace fae::decode::wide

namespace fae::decode {

template <class Cfg>
cudaError_t launch_wide(InferenceParams const& params, cudaStream_t stream) {
  using Config = wide::WideConfig<Cfg>;
  LaunchShape shape = {.threads = Config::kThreads, .smem_bytes = sizeof(typename Config::Shared)};
  if constexpr (Cfg::kPass == Pass::decode) {
    shape.grid = dim3(params.stream_k.ctas());
    shape.use_pdl = params.use_pdl;
    return launch<wide::decode_kernel<Cfg>>(shape, stream, params);
  } else {
    shape.grid = dim3(params.schedule.max_work_tiles);
    return launch<wide::forward_kernel<Cfg>>(shape, stream, params);
  }
}

}  // namespace fae::decode
