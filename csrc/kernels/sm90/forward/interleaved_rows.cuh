// The copies of Q and O where a tile's rows interleave the heads of a group. No TMA box has that
// shape for every group size, so one warp moves them row by row.
#pragma once

#include "kernels/sm90/forward/split_work_tile.cuh"

namespace fae::sm90 {

// As load_queries, with cp.async.
template <class WorkTiles, class SharedStorage>
FAE_DEVICE void load_interleaved(InferenceParams const& params, WorkTiles const& work_tiles,
                                 SharedStorage& shared) {
  using Tile = std::remove_cvref_t<decltype(shared.q[0][0])>;
  auto const& item = work_tiles.current();
#pragma unroll 1
  for (int consumer = 0; consumer < item.kConsumers; ++consumer) {
    PipelineState const pipeline = nth_use(shared.q_pipeline[consumer], work_tiles.current_index());
    uint32_t const tile = cute::cast_smem_ptr_to_uint(shared.q[consumer] + pipeline.wait_empty());
#pragma unroll 1
    for (int row = 0; row < Tile::kRows; row += 32) {
      start_cache_copy<Tile, 32>(
          item.locate(params.q, params.schedule, consumer, row + lane_index()), params.q.cols, tile,
          row);
    }
    arrive_after_cp_async(pipeline.full());
  }
}

template <class Cfg, class Tile>
FAE_DEVICE void store_interleaved(InferenceParams const& params,
                                  SplitForwardWorkTile<Cfg> const& item, int consumer,
                                  Tile const& tile) {
  constexpr int kRunRows = 16;
#pragma unroll 1
  for (int row = 0; row < Tile::kRows; row += kRunRows) {
    uint16_t const* const located =
        item.locate(params.out, params.schedule, consumer, row + lane_index() % kRunRows);
    if (__all_sync(kWholeWarp, !located)) return;
    for_each_cache_chunk<Tile, kRunRows>(
        located, params.out.cols, cute::cast_smem_ptr_to_uint(&tile), row,
        [](uint32_t from, uint16_t const* to, int col, uint32_t exists) {
          uint4 const values = *static_cast<uint4*>(__cvta_shared_to_generic(from));
          if (exists) __stcg(reinterpret_cast<uint4*>(const_cast<uint16_t*>(to) + col), values);
        });
  }
}

}  // namespace fae::sm90
