// How a piece of a decode item gets its tiles of K and V, first to last.
#pragma once

#include "common/attention/paged_rows.cuh"
#include "common/mma_sync/smem_tile.cuh"
#include "common/params/inference.h"
#include "common/ptx/memory.cuh"
#include "common/util/fragment.cuh"

namespace fae::decode {

using namespace mma_sync;

// Each warp moves its own run of a tile's rows, and looks up their pages one tile ahead.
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

  static FAE_DEVICE CacheRows head_of(InferenceParams const& params, TensorView const& tensor,
                                      PageTable const& table, KvSplit const& split) {
    Range const tiles = split.kv_tiles;
    Range const seen = split.keys.clamped({tiles.begin * KTile::kRows, tiles.end * KTile::kRows});
    return {tensor, table, params.error_word, split.item.sequence, split.item.kv_head, seen};
  }

  FAE_DEVICE void look_up() {
    spot_ = k_.spot_of(key_);
    k_page_ = k_.page_of(spot_);
    v_page_ = v_.page_of(spot_);
  }

  // These lines leave L2 first, which spares q and the page table: 2% at 268 MB (H200).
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
  int key_;  // the lane's, in the next tile
  CacheRows::Spot spot_;
  int k_page_, v_page_;
};

// A decode block needs about 3 us to find its keys and get its loads under way, and the memory
// would idle meanwhile. So the blocks first ask L2 for the first slots of every sequence, which
// some block will read later. That saves 4 us a call (H200).
FAE_DEVICE void prefetch_run(TensorView const& tensor, PageTable const& table, int batch,
                             Place place, int head, int rows) {
#if __CUDA_ARCH__ >= 900
  int const page = table.pages_of(batch).page_at(place);
  if (!table.has(page)) return;
  bulk_prefetch_l2(tensor.at(page, place.row, head), 2 * rows * tensor.cols);
#endif
}

// By one warp of each block, a run to a lane.
FAE_DEVICE void prefetch_kv(InferenceParams const& params) {
  KvPrefetch const& start = params.kv_prefetch;
  int const run = lane_index() * gridDim.x + blockIdx.x;
  if (run >= start.runs) return;
  int const along = start.runs_across.quotient(run);
  int const head = (run - along * start.runs_across.value) * start.run_heads;
  int const batch = start.runs_along.quotient(along);
  int const slot = (along - batch * start.runs_along.value) * start.run_slots;
  if (start.checks_lengths && slot >= params.layout.k.seqused(batch) / KvPrefetch::kParts) return;
  Place const place = params.k_pages.place_of(slot);
  int const rows = start.run_heads * start.run_slots;
  prefetch_run(params.k, params.k_pages, batch, place, head, rows);
  prefetch_run(params.v, params.v_pages, batch, place, head, rows);
}

}  // namespace fae::decode
