// The forward kernel's loading warps. Each tensor has its own, so a full ring holds up no other.
#pragma once

#include "sm90/forward_block.cuh"

namespace fae::sm90 {

template <class Row>
struct ForwardLoad {
  using Block = ForwardBlock<Row>;

  ForwardParams const& params;
  typename Block::Loaders const& loaders;
  typename Block::Shared& shared;

  // K runs furthest ahead, so its warp claims the items.
  FAE_DEVICE void keys() const {
    loaders.k.prefetch_descriptor();
    ItemLeader items(shared.feed);
    Cursor ring(shared.k_ring);
    while (items.next(params)) stream(loaders.k, shared.k, ring, items.current());
  }

  FAE_DEVICE void values() const {
    loaders.v.prefetch_descriptor();
    Cursor ring(shared.v_ring);
    for (ItemFollower items(shared.feed); items.next(); items.release_current()) {
      stream(loaders.v, shared.v, ring, items.current());
    }
  }

  FAE_DEVICE void queries() const {
    loaders.q.prefetch_descriptor();
    uint32_t lap = 0;
    for (ItemFollower items(shared.feed); items.next(); items.release_current(), lap ^= 1) {
      Work const& work = items.current().work;
      auto const rows_of = [&](int group) {
        return RowsToLoad{work.sequence.batch, work.sequence.q, work.head,
                          work.tile * Row::kTileQ + group * kGroupRows};
      };
      if constexpr (!Row::kQInRegisters) {
        // The buffers come free only half a step before they are needed.
        for (int group = 0; group < Block::kMathGroups; ++group) loaders.q.prefetch(rows_of(group));
      }
      for (int group = 0; group < Block::kMathGroups; ++group) {
        Cursor const ring(shared.q_ring[group], lap);
        ring.wait_empty();
        loaders.q.load(shared.q[group], ring.full(), rows_of(group), Reuse::EVICT_FIRST);
      }
    }
  }

 private:
  template <class Tile, int kStages>
  static FAE_DEVICE void stream(TileLoader<Tile> const& loader, Tile* stages, Cursor<kStages>& ring,
                                typename Block::Item const& item) {
    Sequence const& sequence = item.work.sequence;
    for (int tile = item.kv_tiles.end - 1; tile >= item.kv_tiles.begin; --tile) {
      int const stage = ring.wait_empty();
      loader.load(stages[stage], ring.full(),
                  {sequence.batch, sequence.k, item.kv_head, tile * Row::kTileKv});
      ring.advance();
    }
  }
};

}  // namespace fae::sm90
