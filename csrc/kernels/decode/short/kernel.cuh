// The forward kernel for short sequences, on mma.sync and cp.async, for every GPU. With a few
// hundred keys at most, a call's time goes to launches and to chains of dependent loads, and hardly
// to arithmetic. So this kernel is the call's only launch, and it needs no workspace.
//
// A CTA takes one work tile of GQA-packed rows, as in the decode kernel, but all of its keys. It
// requests as many KV tiles as its shared memory holds, which are usually all, and waits once:
//
//   load      lengths, page ids, Q KV0 KV1 KV2 |
//   compute                                    | O += KV0, O += KV1, O += KV2, store
//
// The | is a __syncthreads. A longer sequence takes further such rounds, with another barrier
// before each refill. Nothing is pipelined, since the SM's other CTAs fill the gaps.
//
// The rows of the kernel table with a max_rows are for sequences that fit one tile. A call may have
// tens of thousands, so their tiles are small, and a CTA takes a whole sequence without a search.
//
// Any CTAs beyond those with work tiles check the index tensors and fill the padding rows.
#pragma once

#include "common/ptx/sync.cuh"
#include "common/util/launch.cuh"
#include "kernels/decode/short/find_work.cuh"
#include "kernels/decode/short/loads.cuh"
#include "kernels/decode/short/warp_tile.cuh"
#include "kernels/fill_padding.cuh"

namespace fae::decode {

// From the first key that any of the rows sees to the last.
FAE_DEVICE Range visible_keys(InferenceParams const& params, PackedRows const& work) {
  Mask const mask(params.window, work.sequence);
  FastDivmod const group = params.short_schedule.group;
  return {mask.keys_of(group.quotient(work.rows.begin)).begin,
          mask.keys_of(group.quotient(work.rows.end - 1)).end};
}

template <class Cfg>
FAE_DEVICE void attend_short(InferenceParams const& params, PackedRows const& work) {
  using Loads = std::conditional_t<(Cfg::kMaxRows > 0), OneTileLoads<Cfg>, ShortLoads<Cfg>>;
  int const stages = Cfg::kMaxRows > 0 ? 1 : params.short_schedule.stages;
  Range const keys = visible_keys(params, work);
  int const end = ceil_div(keys.end, Cfg::kTileKv);
  auto const round_from = [&](int tile) { return Range{tile, min(tile + stages, end)}; };
  Range tiles = round_from(floor_div(keys.begin, Cfg::kTileKv));

  Loads first_loads(params, work, keys, tiles);
  ShortWarpTile<Cfg> rows(params, work, warp_index() * kBlock);
  if (rows.has_rows()) rows.load_queries();  // while the page ids are in flight
  first_loads.start();
  if (rows.has_rows()) rows.prepare();

  // Only a max_seqlen_k that is far too low brings so many keys that O must be promoted.
  typename ShortWarpTile<Cfg>::Promoted promoted;
  bool has_promoted = false;
  int tiles_in_segment = 0;
#pragma unroll 1
  while (true) {
    cp_async_wait_all();
    __syncthreads();
    if (rows.has_rows()) rows.attend(tiles);
    if (__builtin_expect(tiles.end >= end, true)) break;
    __syncthreads();
    tiles = round_from(tiles.end);
    Loads(params, work, keys, tiles).start();
    if (__builtin_expect((tiles_in_segment += stages) >= kSegmentTiles<Cfg::kTileKv>, false)) {
      if (rows.has_rows()) rows.promote(promoted, !has_promoted);
      has_promoted = true;
      tiles_in_segment = 0;
    }
  }
  if (!rows.has_rows()) return;
  if (__builtin_expect(has_promoted, false)) rows.add_promoted(promoted);
  rows.store();
}

// Only a max_seqlen_q that is too low brings more than one work tile.
template <class Cfg>
FAE_DEVICE void attend_whole_sequence(InferenceParams const& params) {
  BatchLayout const& layout = params.layout;
  FastDivmod const heads = params.short_schedule.kv_heads;
  int const batch = heads.quotient(blockIdx.x);
  // This keeps the CTA inside the tensors. auxiliary/check_and_fill.cu reports the error.
  if (!(layout.q.extent_is_valid(batch) & layout.k.extent_is_valid(batch))) return;
  Sequence const sequence = layout.sequence(batch);
  int const rows = sequence.q.len * layout.group;
#pragma unroll 1
  for (int first = 0; first < rows; first += Cfg::kTileQ) {
    if (first > 0) __syncthreads();  // other warps may still be reading K and V
    attend_short<Cfg>(params, {.sequence = sequence,
                               .kv_head = int(blockIdx.x) - batch * heads.value,
                               .rows = {first, min(first + Cfg::kTileQ, rows)}});
  }
}

template <class Cfg>
__global__ void __launch_bounds__(ShortConfig<Cfg>::kThreads, Cfg::kCtasPerSm)
    short_kernel(__grid_constant__ InferenceParams const params) {
  constexpr int kThreads = ShortConfig<Cfg>::kThreads;
  pdl_wait_and_launch_dependents();
  int const work_tiles = params.schedule.max_work_tiles;
  if (blockIdx.x >= work_tiles) {
    check_and_fill<kThreads>(params, work_tiles);
  } else if constexpr (Cfg::kMaxRows > 0) {
    attend_whole_sequence<Cfg>(params);
  } else {
    PackedRows const work = find_work<kThreads, Cfg::kTileQ>(params);
    if (!work.rows.empty()) attend_short<Cfg>(params, work);
  }
}

template <class Cfg>
cudaError_t launch_short(InferenceParams const& params, cudaStream_t stream) {
  using Config = ShortConfig<Cfg>;
  ShortSchedule const& schedule = params.short_schedule;
  int const fill_ctas =
      schedule.fills_padding ? ctas_to_fill(params.layout, params.layout.q.rows) : 0;
  int const smem_bytes = Config::kStagesOffset + schedule.stages * Config::kStageBytes;
  return launch<short_kernel<Cfg>>({.grid = dim3(params.schedule.max_work_tiles + fill_ctas),
                                    .threads = Config::kThreads,
                                    .smem_bytes = smem_bytes,
                                    .use_pdl = params.use_pdl,
                                    .unused_smem_bytes = Config::kMaxBytes - smem_bytes},
                                   stream, params);
}

}  // namespace fae::decode
