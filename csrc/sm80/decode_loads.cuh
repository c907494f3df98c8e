// How a piece of a decode item gets its tiles of K and V, first to last.
#pragma once

#include "common/cache_rows.cuh"
#include "common/inference_params.h"
#include "sm80/shared_tile.cuh"

namespace fae::sm80 {

// Each warp moves its own run of a tile's rows, and looks up their pages one tile ahead.
template <class KTile, class VTile, int kWarps>
class DecodeLoads {
 public:
  static constexpr int kWarpRows = KTile::kRows / kWarps;

  FAE_DEVICE DecodeLoads(InferenceParams const& params, Piece const& piece)
      : k_(head_of(params, params.k, params.k_pages, piece)),
        v_(head_of(params, params.v, params.v_pages, piece)),
        key_(piece.kv_tiles.begin * KTile::kRows + first_row() + lane_index() % kWarpRows) {
    look_up();
  }

  // Starts the copies, by cp.async.
  FAE_DEVICE void load_next(KTile k_tile, VTile v_tile) {
    uint16_t const* const key = k_.locate(spot_, k_page_);
    uint16_t const* const value = v_.locate(spot_, v_page_);
    key_ += KTile::kRows;
    look_up();  // first, or its answer would queue behind the copies
    read_once(key, k_.cols(), k_tile);
    read_once(value, v_.cols(), v_tile);
  }

 private:
  static FAE_DEVICE int first_row() { return threadIdx.x / 32 * kWarpRows; }

  static FAE_DEVICE CacheRows head_of(InferenceParams const& params, Rows const& tensor,
                                      PageTable const& table, Piece const& piece) {
    Range const tiles = piece.kv_tiles;
    Range const seen = piece.keys.clamped({tiles.begin * KTile::kRows, tiles.end * KTile::kRows});
    return {tensor, table, params.error_word, piece.item.sequence, piece.item.kv_head, seen};
  }

  FAE_DEVICE void look_up() {
    spot_ = k_.spot_of(key_);
    k_page_ = k_.page_of(spot_);
    v_page_ = v_.page_of(spot_);
  }

  // These lines leave L2 first, which spares q and the page table: 2% at 268 MB (H200).
  template <class Tile>
  static FAE_DEVICE void read_once(uint16_t const* located, int cols, Tile tile) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    for_each_cache_chunk<Tile, kWarpRows>(
        located, cols, tile.address, first_row(),
        [&](uint32_t to, uint16_t const* row, int col, uint32_t exists) {
          asm volatile(
              "{ .reg .pred zeros; setp.eq.b32 zeros, %2, 0; "
              "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, zeros, %3; }" ::"r"(to),
              "l"(row + col), "r"(exists), "l"(policy));
        });
  }

  CacheRows k_, v_;
  int key_;  // the lane's, in the next tile
  CacheRows::Spot spot_;
  int k_page_, v_page_;
};

}  // namespace fae::sm80
