// Where the forward kernel gets its tiles of K and V, last to first: from plain tensors, or in the
// prefill pass from a cache.
#pragma once

#include "common/inference_params.h"
#include "sm80/cache_tiles.cuh"
#include "sm80/copy.cuh"

namespace fae::sm80 {

enum class Holds { keys, values };

template <class Row, class Tile, Holds kHolds, Pass = Row::kPass>
struct KeyTiles : GlobalTiles<Tile, 32 * Row::kWarps> {
  FAE_DEVICE KeyTiles(ForwardParams const& params, Work const& work, int kv_head, int)
      : GlobalTiles<Tile, 32 * Row::kWarps>(kHolds == Holds::keys ? params.k : params.v,
                                            work.sequence.batch, work.sequence.k, kv_head) {}
};

template <class Row, class Tile, Holds kHolds>
class KeyTiles<Row, Tile, kHolds, Pass::prefill> {
 public:
  FAE_DEVICE KeyTiles(InferenceParams const& params, Work const& work, int kv_head, int last_tile)
      : tiles_(
            {kHolds == Holds::keys ? params.k : params.v,
             kHolds == Holds::keys ? params.k_pages : params.v_pages, params.error_word,
             work.sequence, kv_head,
             Mask(params.window, work.sequence).keys_of_any(work.tile * Row::kTileQ, Row::kTileQ)},
            last_tile) {}

  FAE_DEVICE void load(int tile_index, Tile tile) {
    if constexpr (Row::kE4m3Inputs > 0) {
      tiles_.template load_widened<Row::kDType>(tile_index, tile);
    } else {
      tiles_.load(tile_index, tile);
    }
  }

 private:
  CacheTiles<Tile, Row::kWarps, -1> tiles_;
};

}  // namespace fae::sm80
