// The decode kernel's loads of K and V: cp.async copies of a split's tiles, from first to last.
#pragma once

#include "common/attention/paged_rows.cuh"
#include "common/mma_sync/smem_tile.cuh"
#include "common/params/inference.h"
#include "common/ptx/memory.cuh"
#include "common/util/fragment.cuh"

namespace fae::decode {

using namespace mma_sync;

// Each warp copies its own run of a tile's rows. A lane looks up the page of one row, one tile
// ahead of the copies.
template <class KTile, class VTile, int kWarps>
class DecodeLoads {
 public:
  static constexpr int kWarpRows = KTile::kRows / kWarps;

  FAE_DEVICE DecodeLoads(InferenceParams const& params, KvSplit const& split)
      : k_(head_of(params, params.k, params.k_pages, split)),
        v_(head_of(params, params.v, params.v_pages, split)),
        key_(split.kv_tiles.begin * KTile::kRows + first_row() + lane_index() % kWarpRows) {
    look_up();
  }

  // Starts the copies of the next tile. The caller commits them and waits for them.
  FAE_DEVICE void load_next(KTile k_tile, VTile v_tile) {
    uint16_t const* const key = k_.locate(spot_, k_page_);
    uint16_t const* const value = v_.locate(spot_, v_page_);
    key_ += KTile::kRows;
    look_up();  // before the copies, or the page ids would queue behind them
    read_once(key, k_.cols(), k_tile);
    read_once(value, v_.cols(), v_tile);
  }

 private:
  static FAE_DEVICE int first_row() { return threadIdx.x / 32 * kWarpRows; }

  static FAE_DEVICE CacheRows head_of(InferenceParams const& params, TensorView const& tensor,
                                      PageTable const& table, KvSplit const& split) {
    Range const tiles = split.kv_tiles;
    Range const seen = split.keys.clamped({tiles.begin * KTile::kRows, tiles.end * KTile::kRows});
    return {tensor, table, params.error_word, split.work.sequence, split.work.kv_head, seen};
  }

  FAE_DEVICE void look_up() {
    spot_ = k_.spot_of(key_);
    k_page_ = k_.page_of(spot_);
    v_page_ = v_.page_of(spot_);
  }

  // K and V are read once, so their lines are marked to leave L2 first. That keeps q and the page
  // table in L2, and gains 2% with a cache of 268 MB (H200).
  template <class Tile>
  static FAE_DEVICE void read_once(uint16_t const* located, int cols, Tile tile) {
    uint64_t const policy = evict_first_policy();
    for_each_cache_chunk<Tile, kWarpRows>(
        located, cols, tile.address, first_row(),
        [&](uint32_t to, uint16_t const* row, int col, uint32_t exists) {
          cp_async_or_zero(to, row + col, exists, policy);
        });
  }

  CacheRows k_, v_;
  int key_;  // this lane's key in the next tile
  CacheRows::Spot spot_;
  int k_page_, v_page_;
};

}  // namespace fae::decode
