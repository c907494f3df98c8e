// The sm80 forward kernel's loads of K and V tiles, from last to first. KvTiles reads plain
// tensors, or in the prefill kernel a paged KV cache.
#pragma once

#include "common/attention/cache_mask_flags.cuh"
#include "common/attention/paged_rows.cuh"
#include "common/mma_sync/copy.cuh"
#include "common/mma_sync/smem_tile.cuh"
#include "common/params/inference.h"
#include "common/util/fp8.cuh"

namespace fae::sm80 {

using namespace mma_sync;

// Widens the e4m3 rows that a warp's lanes have located to a 16-bit tile, through registers.
template <DType kDType, int kRows, class Tile>
FAE_DEVICE void copy_widened(uint16_t const* located, int words, Tile tile, int first_row) {
  for_each_cache_chunk<Tile, kRows>(
      located, 2 * words, tile.address, first_row,
      [](uint32_t to, uint16_t const* row, int col, uint32_t exists) {
        uint2 const bytes = exists ? __ldg(reinterpret_cast<uint2 const*>(row + col / 2)) : uint2{};
        uint2 const low = widen_e4m3<kDType>(bytes.x);
        uint2 const high = widen_e4m3<kDType>(bytes.y);
        shared_at<uint4>(to) = {low.x, low.y, high.x, high.y};
      });
}

// One head of one sequence, as tiles that are loaded in order: kStep is 1 for first to last, and -1
// for last to first. Each warp moves its own run of rows, and looks up their pages one tile ahead.
template <class Tile, int kWarps, int kStep>
class CacheTiles {
 public:
  FAE_DEVICE CacheTiles(CacheRows const& rows, int first_tile)
      : rows_(rows), page_(rows.page_of(lane_key(first_tile))) {}

  // Starts the copy, by cp.async.
  FAE_DEVICE void load(int tile_index, Tile tile) {
    start_cache_copy<Tile, kWarpRows>(locate(tile_index), rows_.cols(), tile.address, first_row());
  }

  // From an e4m3 cache.
  template <DType kDType>
  FAE_DEVICE void load_widened(int tile_index, Tile tile) {
    copy_widened<kDType, kWarpRows>(locate(tile_index), rows_.cols(), tile, first_row());
  }

 private:
  static constexpr int kWarpRows = Tile::kRows / kWarps;

  static FAE_DEVICE int first_row() { return threadIdx.x / 32 * kWarpRows; }
  static FAE_DEVICE int lane_key(int tile_index) {
    return tile_index * Tile::kRows + first_row() + lane_index() % kWarpRows;
  }

  FAE_DEVICE uint16_t const* locate(int tile_index) {
    uint16_t const* row = rows_.locate(lane_key(tile_index), page_);
    page_ = rows_.page_of(lane_key(tile_index + kStep));
    return row;
  }

  CacheRows rows_;
  int page_;
};

enum class Holds { keys, values };

template <class Cfg, class Tile, Holds kHolds, Pass = Cfg::kPass>
struct KvTiles : GlobalTiles<Tile, 32 * Cfg::kWarps> {
  FAE_DEVICE KvTiles(ForwardParams const& params, WorkTile const& work, int kv_head, int)
      : GlobalTiles<Tile, 32 * Cfg::kWarps>(kHolds == Holds::keys ? params.k : params.v,
                                            work.sequence.batch, work.sequence.k, kv_head) {}
};

template <class Cfg, class Tile, Holds kHolds>
class KvTiles<Cfg, Tile, kHolds, Pass::forward_cache> {
 public:
  FAE_DEVICE KvTiles(InferenceParams const& params, WorkTile const& work, int kv_head,
                     int first_tile)
      : tiles_({kHolds == Holds::keys ? params.k : params.v,
                kHolds == Holds::keys ? params.k_pages : params.v_pages, params.error_word,
                work.sequence, kv_head, visible_keys(params, work)},
               first_tile) {}

  FAE_DEVICE void load(int tile_index, Tile tile) {
    if constexpr (Cfg::kFp8Inputs != Fp8Inputs::none) {
      tiles_.template load_widened<Cfg::kDType>(tile_index, tile);
    } else {
      tiles_.load(tile_index, tile);
    }
  }

 private:
  static FAE_DEVICE Range visible_keys(InferenceParams const& params, WorkTile const& work) {
    auto const mask = mask_of<Cfg>(params, work.sequence);
    return key_tiles_by_warp(mask, work.tile * Cfg::kTileQ, Cfg::kTileQ, 1).visible;
  }

  CacheTiles<Tile, Cfg::kWarps, -1> tiles_;
};

}  // namespace fae::sm80
