// The steps of one backward item, and the order in which items add to dq.
#pragma once

#include "common/mask.h"
#include "common/schedule.h"

namespace fae {

// A block that holds one tile of keys meets each query tile that sees them, once for each query
// head of the group. Query tiles go last to first: under a causal mask all key tiles then start at
// the same place, so they share Q and dO in L2 and hardly wait for each other's turn at dq.
class BackwardWalk {
 public:
  FAE_PORTABLE BackwardWalk(Mask const& mask, Work const& work, int group, int splits, int tile_q,
                            int tile_kv)
      : first_head_(work.head * group), end_head_(first_head_ + group) {
    Range const q_tiles = mask.query_tiles(work.tile * tile_kv, tile_kv, tile_q).visible;
    steps_left_ = q_tiles.size() * group;
    q_tile_ = q_tiles.end - 1;
    head_ = first_head_;
    if (splits > 1) {
      int const per_split = div_up(steps_left_, splits);
      int const skipped = work.split * per_split;
      steps_left_ = clamp(steps_left_ - skipped, 0, per_split);
      q_tile_ -= div_down(skipped, group);
      head_ += skipped - div_down(skipped, group) * group;
    }
  }

  FAE_PORTABLE bool done() const { return steps_left_ == 0; }
  FAE_PORTABLE bool on_last_step() const { return steps_left_ == 1; }
  FAE_PORTABLE int q_tile() const { return q_tile_; }
  FAE_PORTABLE int head() const { return head_; }

  FAE_PORTABLE void advance() {
    --steps_left_;
    if (++head_ == end_head_) {
      head_ = first_head_;
      --q_tile_;
    }
  }

 private:
  int first_head_;
  int end_head_;
  int steps_left_;
  int q_tile_;
  int head_;
};

// In deterministic mode, how many key tiles add to this query tile's dq before `kv_tile` does. All
// of them are earlier items, so waiting for them cannot deadlock if items are claimed in order.
FAE_PORTABLE int dq_turn(Mask const& mask, int q_tile, int kv_tile, int tile_q, int tile_kv) {
  return kv_tile - mask.key_tiles(q_tile * tile_q, tile_q, tile_kv).visible.begin;
}

}  // namespace fae
