// The loads of K and V in the kernel for short sequences: cp.async copies of several KV tiles at
// once, from plain tensors or a KV cache.
#pragma once

#include "common/attention/paged_rows.cuh"
#include "common/mma_sync/copy.cuh"
#include "common/params/inference.h"
#include "kernels/decode/short/config.cuh"

namespace fae::decode {

// Each warp copies its own run of every tile's rows. A lane looks up one row, so one look-up serves
// several tiles.
template <class Cfg>
class ShortLoads {
  using Config = ShortConfig<Cfg>;
  using Tile = typename Config::KvTile;
  static constexpr int kWarpRows = Tile::kRows / Config::kWarps;
  static constexpr int kTilesPerLookUp = 32 / kWarpRows;

 public:
  // Starts to read the page table. Only the keys in `seen` are loaded, and the others become zeros.
  FAE_DEVICE ShortLoads(InferenceParams const& params, PackedRows const& work, Range seen,
                        Range tiles)
      : params_(params), work_(work), seen_(seen), tiles_(tiles) {
    look_up(tiles.begin);
  }

  // Starts the copies of all tiles, into the stages from 0 on.
  FAE_DEVICE void start() {
    int stage = 0;
#pragma unroll 1
    while (stage < tiles_.size()) {
      auto [key, value] = locate();
      int const end = min(stage + kTilesPerLookUp, tiles_.size());
      // This comes before the copies, or the page ids would queue behind them.
      if (end < tiles_.size()) look_up(tiles_.begin + end);
#pragma unroll 1
      do {
        copy(key, params_.k.cols, Config::k_tile(stage));
        copy(value, params_.v.cols, Config::v_tile(stage));
      } while (++stage < end);
    }
  }

 private:
  static FAE_DEVICE int first_row() { return threadIdx.x / 32 * kWarpRows; }

  FAE_DEVICE void look_up(int first_tile) {
    int const tile = first_tile + lane_index() / kWarpRows;
    int const key = tile * Tile::kRows + first_row() + lane_index() % kWarpRows;
    spot_ = {seen_.contains(key), params_.k_pages.place_of(work_.sequence.k.start + key)};
    int const batch = work_.sequence.batch;
    k_page_ = v_page_ = batch;
    if (!params_.k_pages.ids || !spot_.is_seen) return;
    k_page_ = params_.k_pages.pages_of(batch).page_at(spot_.place);
    v_page_ = params_.v_pages.pages_of(batch).page_at(spot_.place);
  }

  struct Rows {
    uint16_t const* key;
    uint16_t const* value;
  };

  // As CacheRows::locate, which takes three times the instructions and is left to find what a bad
  // page id reads as.
  FAE_DEVICE Rows locate() const {
    Rows rows = {row_of(params_.k, k_page_, spot_.place.row, work_.kv_head),
                 row_of(params_.v, v_page_, spot_.place.row, work_.kv_head)};
    bool const pages_exist = params_.k_pages.has(k_page_) & params_.v_pages.has(v_page_);
    if (__builtin_expect(__any_sync(kWholeWarp, spot_.is_seen & !pages_exist), false)) {
      rows = {cache_rows(params_.k, params_.k_pages).locate(spot_, k_page_),
              cache_rows(params_.v, params_.v_pages).locate(spot_, v_page_)};
    }
    return spot_.is_seen ? rows : Rows{};
  }

  FAE_DEVICE CacheRows cache_rows(TensorView const& tensor, PageTable const& table) const {
    return {tensor, table, params_.error_word, work_.sequence, work_.kv_head, seen_};
  }

  // Copies the rows that the first lanes hold, and passes those of the next tile down to them.
  static FAE_DEVICE void copy(uint16_t const*& row, int cols, Tile tile) {
    start_cache_copy<Tile, kWarpRows>(row, cols, tile.address, first_row());
    row = reinterpret_cast<uint16_t const*>(
        __shfl_down_sync(kWholeWarp, reinterpret_cast<uintptr_t>(row), kWarpRows));
  }

  InferenceParams const& params_;
  PackedRows const& work_;
  Range seen_;
  Range tiles_;
  CacheRows::Spot spot_;
  int k_page_, v_page_;
};

// The same for one tile of plain tensors, in a fraction of the instructions.
template <class Cfg>
class OneTileLoads {
  using Config = ShortConfig<Cfg>;
  using Tiles = GlobalTiles<typename Config::KvTile, Config::kThreads>;

 public:
  FAE_DEVICE OneTileLoads(InferenceParams const& params, PackedRows const& work, Range, Range tiles)
      : params_(params), work_(work), tile_(tiles.begin) {}

  FAE_DEVICE void start() const {
    auto const [batch, queries, keys] = work_.sequence;
    Tiles(params_.k, batch, keys, work_.kv_head).load(tile_, Config::k_tile(0));
    Tiles(params_.v, batch, keys, work_.kv_head).load(tile_, Config::v_tile(0));
  }

 private:
  InferenceParams const& params_;
  PackedRows const& work_;
  int tile_;
};

}  // namespace fae::decode
