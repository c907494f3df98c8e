// The e4m3 kernel's copying warps: one for K, one for V and Q, and two that transpose V.
#pragma once

#include "sm90/forward_copy.cuh"
#include "sm90/fp8_block.cuh"
#include "sm90/fp8_transpose.cuh"

namespace fae::sm90 {

template <class Row>
struct Fp8Copy {
  using Block = Fp8Block<Row>;
  using Item = typename Block::Item;

  InferenceParams const& params;
  typename Block::Maps const& maps;
  typename Block::Shared& shared;

  FAE_DEVICE void load_keys() const {
    if (!maps.go_by_rows()) maps.k.prefetch_descriptor();
    Cursor ring(shared.k_ring);
    for (ItemLeader items(shared.feed); items.next(params);) {
      Item const& item = items.current();
      int const lane = lane_index();
      float const of_q = q_descale(item, lane);
      TileDescales of_kv;
      int holder = 0;  // each lane looks up those of one of the next 32 tiles
      for (int tile = item.kv_tiles.end - 1; tile >= item.kv_tiles.begin; --tile) {
        if (holder == 0) of_kv = kv_descales(item, tile - lane);
        load(maps.k, params.k, params.k_pages, item, tile, shared.k, ring, 0);
        TileDescales const descales = {of_q * __shfl_sync(kWholeWarp, of_kv.scores, holder),
                                       __shfl_sync(kWholeWarp, of_kv.values, holder)};
        if (lane < Block::kMathGroups) shared.descales[ring.stage()][lane] = descales;
        ring.publish();
        holder = (holder + 1) % 32;
      }
    }
    finish_cache_streams();
  }

  FAE_DEVICE void load_values_and_queries() const {
    maps.q.prefetch_descriptor();
    if (!maps.go_by_rows()) maps.v.prefetch_descriptor();
    Cursor ring(shared.raw_ring);
    for (ItemFollower items(shared.feed); items.next(); items.release_current()) {
      Item const& item = items.current();
      int const last_tile = item.kv_tiles.end - 1;
      for (int tile = last_tile; tile >= item.kv_tiles.begin; --tile, ring.advance()) {
        load(maps.v, params.v, params.v_pages, item, tile, shared.raw, ring, 1);
        // Q may have to wait for the item before. One tile of V is transposed meanwhile.
        if (tile == last_tile) load_queries(item, items.before_current());
      }
    }
    finish_cache_streams();
  }

  // `warp` counts the transposing warps, which divide each tile's keys.
  FAE_DEVICE void transpose_values(int warp) const {
    constexpr int kKeys = Row::kTileKv / Block::kTransposingWarps;
    Transposer<typename Block::RawTile, typename Block::VTile, kKeys> const transposer(warp *
                                                                                       kKeys);
    Cursor raw_ring(shared.raw_ring);
    Cursor v_ring(shared.v_ring);
    for (ItemFollower items(shared.feed); items.next(); items.release_current()) {
      for (int left = uniform(items.current().kv_tiles.size()); left > 0; --left) {
        auto const& raw = shared.raw[raw_ring.wait_full()];
        transposer.run(raw, shared.v[v_ring.wait_empty()]);
        fence_async_proxy();
        v_ring.publish();
        raw_ring.release();
      }
    }
  }

 private:
  // Leaves the cursor at the stage that is being filled.
  template <class Tile, int kStages>
  FAE_DEVICE void load(TileMap<Tile> const& map, Rows const& tensor, PageTable const& table,
                       Item const& item, int tile, Tile* stages, Cursor<kStages> ring,
                       unsigned sender) const {
    if (params.is_cache) {
      stream_cache(item.cached(params, tensor, table), map, maps.box_rows, {tile, tile + 1}, stages,
                   ring);
    } else {
      fill_stage(map, item, tile, stages, ring, {params.schedule, shared.peer_has_room, sender});
    }
  }

  FAE_DEVICE void load_queries(Item const& item, uint32_t nth_item) const {
    if constexpr (Row::kQStages == 1) {
      // The buffers come free less than a step before they are needed.
      for (int group = 0; group < Block::kMathGroups; ++group) maps.q.prefetch(item.queries(group));
    }
    for (int group = 0; group < Block::kMathGroups; ++group) {
      Cursor const ring = nth_use(shared.q_ring[group], nth_item);
      maps.q.load(shared.q[group][ring.wait_empty()], ring.full(), item.queries(group),
                  Reuse::EVICT_FIRST);
    }
  }

  FAE_DEVICE float q_descale(Item const& item, int group) const {
    if (group >= Block::kMathGroups) return 1.f;
    TileRows const rows = item.queries(group);
    if (rows.first_row >= rows.span.len) return 1.f;
    return params.q_descale.at(rows.batch, rows.head, rows.first_row, params.error_word);
  }

  FAE_DEVICE TileDescales kv_descales(Item const& item, int tile) const {
    TileRows const rows = item.keys(tile);
    // The one tile of an item without keys may have no descales.
    if (tile < item.kv_tiles.begin || rows.first_row >= rows.span.len) return {1.f, 1.f};
    return {params.k_descale.at(rows.batch, rows.head, rows.first_row, params.error_word),
            params.v_descale.at(rows.batch, rows.head, rows.first_row, params.error_word)};
  }
};

}  // namespace fae::sm90
