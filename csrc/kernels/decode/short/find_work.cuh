// The static grid of the kernel for short sequences. Each CTA has one work tile: some GQA-packed
// rows of one KV head. Neighbouring CTAs take neighbouring heads, which lie side by side in memory.
//
// The grid covers every row that q has room for, whatever max_seqlen_q says, so a CTA may find that
// its rows do not exist.
#pragma once

#include "common/params/inference.h"
#include "kernels/decode/short/config.cuh"

namespace fae::decode {

// One tile of a sequence's rows. An `index` outside the sequence stands for no work.
struct RowTile {
  Sequence sequence;
  int index;
};

// Called by the whole CTA, whose threads read one sequence each.
//
// Sequence b has the tiles from b + cu_seqlens_q[b] * group / kTileRows on. That leaves room for a
// partial tile at its end, and needs no prefix sum. The first and the last sequence also own the
// tiles before and after them, so that exactly one thread finds `tile`.
template <int kThreads, int kTileRows>
FAE_DEVICE RowTile find_packed_tile(CacheLayout const& layout, int tile) {
  RowTile& found = shared_at<RowTile>(dynamic_shared_memory());
  auto const first_tile = [&](int batch) {
    // The product is unsigned, since a bad offset may make it wrap.
    return batch + int(unsigned(layout.q.cu_seqlens(batch)) * layout.group / kTileRows);
  };
  bool extents_valid = true;
#pragma unroll 1
  for (int batch = threadIdx.x; batch < layout.batch; batch += kThreads) {
    Range const tiles = {first_tile(batch), first_tile(batch + 1)};
    Sequence const sequence = layout.sequence(batch);
    extents_valid &= layout.q.extent_is_valid(batch) & layout.k.extent_is_valid(batch);
    bool const has_begun = (batch == 0) | (tiles.begin <= tile);
    bool const has_ended = (batch < layout.batch - 1) & (tiles.end <= tile);
    if (has_begun & !has_ended) found = {sequence, tile - tiles.begin};
  }
  // With the vote, ptxas can tell that a warp stays together in all that follows.
  extents_valid = __all_sync(kWholeWarp, __syncthreads_and(extents_valid));
  RowTile own = found;
  if (!extents_valid) own.sequence.q.len = 0;
  return own;
}

template <int kThreads, int kTileRows>
FAE_DEVICE RowTile find_tile(CacheLayout layout, FastDivmod row_tiles, int tile) {
  if (layout.q.cu_seqlens) return find_packed_tile<kThreads, kTileRows>(layout, tile);
  layout.k.cu_seqlens = {};  // which the compiler cannot know
  int const batch = row_tiles.quotient(tile);
  return {layout.sequence(batch), tile - batch * row_tiles.value};
}

// Called by the whole CTA. The rows are empty if it has no work.
template <int kThreads, int kTileRows>
FAE_DEVICE PackedRows find_work(InferenceParams const& params) {
  ShortSchedule const& schedule = params.short_schedule;
  int const tile = schedule.kv_heads.quotient(blockIdx.x);
  CacheLayout layout = params.cache_layout();
  RowTile own;
  if (__builtin_expect(layout.q.seqused || layout.first_slot || layout.table_rows.chosen, false)) {
    own = find_tile<kThreads, kTileRows>(layout, schedule.row_tiles, tile);
  } else {
    // This copy of the search is compiled without those three, in half the instructions.
    layout.q.seqused = layout.first_slot = layout.table_rows.chosen = {};
    own = find_tile<kThreads, kTileRows>(layout, schedule.row_tiles, tile);
  }
  Range const rows = Range{0, kTileRows}.shifted(own.index * kTileRows);
  return {.sequence = own.sequence,
          .kv_head = int(blockIdx.x) - tile * schedule.kv_heads.value,
          .rows = rows.clamped({0, own.sequence.q.len * schedule.group.value})};
}

}  // namespace fae::decode
