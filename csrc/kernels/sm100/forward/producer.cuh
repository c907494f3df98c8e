// The forward kernel's two loading warps.
#pragma once

#include "kernels/sm100/forward/config.cuh"

namespace fae::sm100 {

template <class Row>
struct ForwardCopy {
  using Block = ForwardBlock<Row>;
  using Item = typename Block::Item;

  ForwardParams const& params;
  typename Block::Maps const& maps;
  typename Block::Shared& shared;

  // Stages of K and V come free in turn, so one warp serves both. It runs furthest ahead, and so
  // claims the items.
  FAE_DEVICE void load_keys_and_values() const {
    maps.k.prefetch_descriptor();
    maps.v.prefetch_descriptor();
    hw::Cursor<Row::kKStages> k_ring(shared.k_ring);
    hw::Cursor<Row::kVStages> v_ring(shared.v_ring);
    for (ItemLeader items(shared.feed); items.next(params);) {
      Item const& item = items.current();
      for (int kv_tile = item.kv_tiles.end - 1; kv_tile >= item.kv_tiles.begin; --kv_tile) {
        maps.k.load(shared.k[k_ring.wait_empty()], k_ring.full(), item.keys(kv_tile));
        k_ring.advance();
        maps.v.load(shared.v[v_ring.wait_empty()], v_ring.full(), item.keys(kv_tile));
        v_ring.advance();
      }
    }
  }

  FAE_DEVICE void load_queries() const {
    maps.q.prefetch_descriptor();
    uint32_t lap = 0;
    for (ItemFollower items(shared.feed); items.next(); items.release_current(), lap ^= 1) {
      Item const& item = items.current();
      // The buffers come free only one step before they are needed.
      for (int tile = 0; tile < kQueryTiles; ++tile) {
        maps.q.prefetch(item.queries(item.first_row(tile)));
      }
      for (int tile = 0; tile < kQueryTiles; ++tile) {
        hw::Cursor<1> const ring(shared.q_ring[tile], lap);
        ring.wait_empty();
        maps.q.load(shared.q[tile], ring.full(), item.queries(item.first_row(tile)),
                    Reuse::EVICT_FIRST);
      }
    }
  }
};

}  // namespace fae::sm100
