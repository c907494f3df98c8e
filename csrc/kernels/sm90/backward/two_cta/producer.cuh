// The helping warps of the backward kernel for wide heads.
#pragma once

#include "kernels/sm90/backward/loads.cuh"
#include "kernels/sm90/backward/two_cta/config.cuh"

namespace fae::sm90 {

template <class Row>
struct WideCopy {
  using Block = WideBlock<Row>;
  using Item = typename Block::Item;

  BackwardParams const& params;
  typename Block::Maps const& maps;
  typename Block::Shared& shared;

  // This warp runs furthest ahead, so it claims the items.
  FAE_DEVICE void load_queries() const {
    QueryLoader<Row, Block> queries(params, maps, shared);
    ItemClaimer items(shared.feed);
    // The two blocks draw neighbouring numbers, which stand for the same item.
    uint32_t draws = 0;
    auto const draw = [&] {
      return div_down(shared.draws.draw(&params.schedule.queue->next_item, 1, draws++ % 2),
                      kKeyHalves);
    };
    Cursor dout_ring(shared.dout_ring);
    while (items.next(params, draw())) {
      Item const item = items.current();
      for (BackwardWalk walk = item.walk; !walk.done(); walk.advance()) {
        TileRows const rows = queries.start(item, walk);
        queries.finish();
        dout_ring.wait_empty();
        maps.dout.load(shared.dout[dout_ring.stage()], dout_ring.full(), rows);
        dout_ring.advance();
      }
    }
  }

  FAE_DEVICE void load_keys() const {
    maps.k.prefetch_descriptor();
    maps.peer_k.prefetch_descriptor();
    maps.v.prefetch_descriptor();
    Cursor k_ring(shared.k_ring);
    Cursor v_ring(shared.v_ring);
    for (ItemFollower items(shared.feed); items.next(); items.release_current()) {
      Item const& item = items.current();
      if (item.walk.done()) continue;
      TileRows const rows = item.keys(Block::first_key());
      // The buffers come free only just before they are needed.
      maps.k.prefetch(rows);
      maps.v.prefetch(rows);
      v_ring.wait_empty();
      maps.v.load(shared.v, v_ring.full(), rows, Reuse::EVICT_FIRST);
      v_ring.advance();
      k_ring.wait_empty();
      maps.k.load(shared.k, k_ring.full(), rows, Reuse::EVICT_FIRST);
      maps.peer_k.load(shared.peer_k, k_ring.full(), item.keys(kGroupRows - Block::first_key()),
                       Reuse::EVICT_FIRST, Block::half() * Block::kDqCols);
      k_ring.advance();
    }
  }

  // These two wait for each turn at dq, and end it, for the math groups. Either takes a good part
  // of a step.
  FAE_DEVICE void await_turns() const {
    Cursor ring(shared.turn_ring);
    for_each_step(params, shared.feed, [&](Item const& item, int q_tile, int* turns) {
      if (int const before = item.turns_before(params, q_tile))
        wait_for_turn(turns + Block::half(), before);
      ring.wait_empty();
      ring.publish();
    });
  }

  FAE_DEVICE void end_turns() const {
    Cursor ring(shared.turn_ring);
    Cursor added(shared.added_ring);
    for_each_step(params, shared.feed, [&](Item const& item, int q_tile, int* turns) {
      bool const is_awaited = item.dq_ends.is_awaited(params, q_tile);
      added.wait_full();
      added.advance();
      if (is_awaited && is_elected_lane()) end_turn(turns + Block::half());
      ring.release();
    });
  }
};

}  // namespace fae::sm90
