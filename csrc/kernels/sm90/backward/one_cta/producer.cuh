// The warps of the backward kernel that load its tiles, and that end its turns at dq.
#pragma once

#include "kernels/sm90/backward/loads.cuh"
#include "kernels/sm90/backward/one_cta/config.cuh"

namespace fae::sm90 {

template <class Row>
class BackwardLoader {
  using Block = BackwardBlock<Row>;
  using Item = typename Block::Item;

 public:
  FAE_DEVICE BackwardLoader(BackwardParams const& params, typename Block::Maps const& maps,
                            typename Block::Shared& shared)
      : params_(params), maps_(maps), shared_(shared) {}

  // This warp runs furthest ahead, so it claims the items.
  FAE_DEVICE void run() {
    maps_.k.prefetch_descriptor();
    maps_.v.prefetch_descriptor();
    for (ItemClaimer items(shared_.feed); items.next(params_);) {
      Item const item = items.current();  // in registers: this warp has no time to spare
      BackwardWalk walk = item.walk;
      if (walk.done()) continue;
      // Their buffers come free only just before they are needed, later than the first step's.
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
    TileRows const rows = queries_.start(item, step);
    maps_.dout.load(shared_.dout[queries_.ring().stage()], queries_.ring().full(), rows);
    queries_.finish();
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
  QueryLoader<Row, Block> queries_{params_, maps_, shared_};
  Cursor<Row::kKStages> k_ring_{shared_.k_ring};
  Cursor<1> v_ring_{shared_.v_ring};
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
