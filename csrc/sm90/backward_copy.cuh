// The backward kernel's warps for the queries' side and for the keys'.
#pragma once

#include "sm90/backward_block.cuh"

namespace fae::sm90 {

template <class Row>
struct BackwardCopy {
  using Block = BackwardBlock<Row>;
  using Item = typename Block::Item;

  BackwardParams const& params;
  typename Block::Maps const& maps;
  typename Block::Shared& shared;

  // This warp runs furthest ahead, so it claims the items.
  FAE_DEVICE void load_queries() const {
    maps.q.prefetch_descriptor();
    maps.dout.prefetch_descriptor();
    ItemLeader items(shared.feed);
    Cursor ring(shared.q_ring);
    while (items.next(params)) {
      Item const& item = items.current();
      for (BackwardWalk walk = item.walk; !walk.done(); walk.advance()) {
        TileRows const rows = item.queries(walk);
        if (item.dq_ends.stores(walk.q_tile())) {  // no other key tile has brought them into L2
          maps.q.prefetch(rows);
          maps.dout.prefetch(rows);
        }
        auto const stats =
            Item::Stats::fetch(params, item.work.sequence, rows.head, rows.first_row);
        int const stage = ring.wait_empty();
        maps.q.load(shared.q[stage], ring.full(), rows);
        maps.dout.load(shared.dout[stage], ring.full(), rows);
        shared.stats[stage].store(stats);
        ring.publish();
      }
    }
  }

  // Between items this warp stores dV and loads K and V. During them it ends the turns at dq, which
  // takes over half a step: in the outbox warps, that cost a tenth at causal N=4096 (H200).
  FAE_DEVICE void move_keys() const {
    maps.k.prefetch_descriptor();
    maps.v.prefetch_descriptor();
    Cursor k_ring(shared.k_ring);
    Cursor v_ring(shared.v_ring);
    Cursor added_ring(shared.added_ring);
    ItemFollower items(shared.feed);
    if (!items.next()) return;
    replace_keys(nullptr, &items.current(), k_ring, v_ring);
    for (bool has_next = true; has_next; items.release_previous()) {
      BackwardWalk walk = items.current().walk;
      // The buffers come free before the dQ of the last two steps is added.
      end_turns(items.current(), walk, 2, added_ring);
      has_next = items.next();
      replace_keys(&items.previous(), has_next ? &items.current() : nullptr, k_ring, v_ring);
      end_turns(items.previous(), walk, 0, added_ring);
    }
    wait_bulk_writes();
  }

 private:
  // V's buffer comes back with dV in it. An item with no steps takes it too, for its zeros.
  FAE_DEVICE void replace_keys(Item const* old, Item const* next, Cursor<Row::kKStages>& k_ring,
                               Cursor<1>& v_ring) const {
    bool const loads = next && !next->walk.done();
    auto const load_k = [&] {
      int const stage = k_ring.wait_empty();
      maps.k.load(shared.k[stage], k_ring.full(), next->keys(), Reuse::EVICT_FIRST);
      k_ring.advance();
    };
    if (loads) {
      // A single buffer comes free only just before it is needed.
      Row::kKStages > 1 ? load_k() : maps.k.prefetch(next->keys());
      maps.v.prefetch(next->keys());
    }
    if (old) {
      v_ring.wait_empty();
      fence_async_proxy();
      if (params.schedule.splits == 1) maps.dv.store(shared.v, old->keys());
    }
    if (loads && Row::kKStages == 1) load_k();
    wait_bulk_reads();
    if (loads) {
      maps.v.load(shared.v, v_ring.full(), next->keys(), Reuse::EVICT_FIRST);
    } else {
      arrive_as_warp(v_ring.full());
    }
    v_ring.advance();
  }

  FAE_DEVICE void end_turns(Item const& item, BackwardWalk& walk, int steps_to_leave,
                            Cursor<Block::kAddedStages>& ring) const {
    DqEnds const ends = item.dq_ends;
    int const first_slab = item.first_slab(params, 0);
    for (; walk.steps_left() > steps_to_leave; walk.advance()) {
      if (!ends.is_awaited(params, walk.q_tile())) continue;
      ring.wait_full();
      if (is_elected_lane()) {
        end_turn(params.turns_of(walk.head(), first_slab + walk.q_tile() * Item::kTileSlabs));
      }
      ring.release();
    }
  }
};

}  // namespace fae::sm90
