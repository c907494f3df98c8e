// The warps of the backward kernel that load its tiles, and that end its turns at dq.
#pragma once

#include "sm90/backward_block.cuh"

namespace fae::sm90 {

template <class Row>
class BackwardLoader {
  using Block = BackwardBlock<Row>;
  using Item = typename Block::Item;

 public:
  FAE_DEVICE BackwardLoader(BackwardParams const& params, typename Block::Maps const& maps,
                            typename Block::Shared& shared)
      : params_(params),
        maps_(maps),
        shared_(shared),
        q_ring_(shared.q_ring),
        k_ring_(shared.k_ring),
        v_ring_(shared.v_ring) {}

  // This warp runs furthest ahead, so it claims the items.
  FAE_DEVICE void run() {
    maps_.q.prefetch_descriptor();
    maps_.dout.prefetch_descriptor();
    maps_.k.prefetch_descriptor();
    maps_.v.prefetch_descriptor();
    for (ItemLeader items(shared_.feed); items.next(params_);) {
      Item const& item = items.current();
      BackwardWalk walk = item.walk;
      if (walk.done()) continue;
      // Their buffers come free only just before they are needed, and after that of the first step.
      maps_.k.prefetch(item.keys());
      maps_.v.prefetch(item.keys());
      for (bool is_first = true; !walk.done(); walk.advance(), is_first = false) {
        load_queries(item, walk);
        if (is_first) load_keys(item.keys());
      }
    }
  }

 private:
  FAE_DEVICE void load_queries(Item const& item, BackwardWalk const& step) {
    TileRows const rows = item.queries(step);
    if (item.dq_ends.stores(step.q_tile())) {  // no other key tile has brought them into L2
      maps_.q.prefetch(rows);
      maps_.dout.prefetch(rows);
    }
    auto const stats = Item::Stats::fetch(params_, item.work.sequence, rows.head, rows.first_row);
    int const stage = q_ring_.wait_empty();
    maps_.q.load(shared_.q[stage], q_ring_.full(), rows);
    maps_.dout.load(shared_.dout[stage], q_ring_.full(), rows);
    if constexpr (Block::kMmasSubtract) {
      shared_.stats[stage].store(stats, params_.score.unit);
    } else {
      shared_.stats[stage].store(stats);
    }
    q_ring_.publish();
  }

  FAE_DEVICE void load_keys(TileRows rows) {
    v_ring_.wait_empty();
    maps_.v.load(shared_.v, v_ring_.full(), rows, Reuse::EVICT_FIRST);
    v_ring_.advance();
    int const stage = k_ring_.wait_empty();
    maps_.k.load(shared_.k[stage], k_ring_.full(), rows, Reuse::EVICT_FIRST);
    k_ring_.advance();
  }

  BackwardParams const& params_;
  typename Block::Maps const& maps_;
  typename Block::Shared& shared_;
  Cursor<Row::kQStages> q_ring_;
  Cursor<Row::kKStages> k_ring_;
  Cursor<1> v_ring_;
};

// Ending a turn takes over half a step: in the outbox warps, that cost a tenth at causal N=4096
// (H200). And this warp must wait for nothing else, or one block's delay would pass to the next.
template <class Row>
FAE_DEVICE void end_turns(BackwardParams const& params,
                          typename BackwardBlock<Row>::Shared& shared) {
  Cursor added(shared.added_ring);
  for_each_step(params, shared.feed, [&](auto const& item, int q_tile, int* turns) {
    if (!item.dq_ends.is_awaited(params, q_tile)) return;
    added.wait_full();
    if (is_elected_lane()) end_turn(turns);
    added.release();
  });
}

}  // namespace fae::sm90
