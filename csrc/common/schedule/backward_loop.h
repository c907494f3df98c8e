// The steps of one backward item, and the order in which items add to dq.
#pragma once

#include "common/params/backward.h"

namespace fae {

// On sm90, two blocks share each item of such a head.
constexpr bool needs_two_ctas(int head_dim) { return head_dim > 128; }

// A block that holds one tile of keys meets each query tile that sees them, once for each query
// head of the group. The order keeps neighbouring key tiles close together, so that they share Q,
// dO and dq in L2 and hardly wait for each other's turn at dq:
// - Query tiles go last to first. Under a causal mask, key tiles that start together are then at
//   the same place. But they end one after the other, and so the next ones start apart. If those go
//   first to last (`ascending`), each joins the others at its diagonal, and all end together again.
// - With heads innermost, walks of different lengths stay in step. But in a sliding window,
//   neighbours start a tile apart, and that order multiplies the distance: a window of 1024 with
//   groups of 4 runs at 320 TFLOP/s with it, and at 416 without (sm90 kernel, H200).
class BackwardLoop {
 public:
  FAE_PORTABLE BackwardLoop(Mask const& mask, WorkTile const& work, int group, int splits,
                            int tile_q, int tile_kv, bool heads_innermost, bool ascending = false)
      : heads_innermost_(heads_innermost), ascending_(ascending) {
    Range const q_tiles = mask.query_tiles(work.tile * tile_kv, tile_kv, tile_q).visible;
    inner_steps_ = heads_innermost_ ? group : q_tiles.size();
    steps_left_ = q_tiles.size() * group;
    int outer_index = 0;
    inner_index_ = 0;
    if (splits > 1 && steps_left_ > 0) {
      int const per_split = ceil_div(steps_left_, splits);
      int const skipped = work.split * per_split;
      steps_left_ = clamp(steps_left_ - skipped, 0, per_split);
      outer_index = floor_div(skipped, inner_steps_);
      inner_index_ = skipped - outer_index * inner_steps_;
    }
    int const passed = heads_innermost_ ? outer_index : inner_index_;
    q_tile_ = ascending ? q_tiles.begin + passed : q_tiles.end - 1 - passed;
    head_ = work.head * group + (heads_innermost_ ? inner_index_ : outer_index);
  }

  FAE_PORTABLE bool done() const { return steps_left_ == 0; }
  FAE_PORTABLE int steps_left() const { return steps_left_; }
  FAE_PORTABLE int q_tile() const { return q_tile_; }
  FAE_PORTABLE int head() const { return head_; }

  FAE_PORTABLE void advance() {
    --steps_left_;
    bool const wraps = ++inner_index_ == inner_steps_;
    int const inner = wraps ? 1 - inner_steps_ : 1;
    if (wraps) inner_index_ = 0;
    int const passed = heads_innermost_ ? wraps : inner;
    q_tile_ += ascending_ ? passed : -passed;
    head_ += heads_innermost_ ? inner : wraps;
  }

 private:
  bool heads_innermost_;
  bool ascending_;
  int inner_steps_;  // of the inner loop
  int inner_index_;
  int steps_left_;
  int q_tile_;
  int head_;
};

// How many key tiles come before `kv_tile` among those that add to this query tile's dq. All
// of them are earlier items, so waiting for them cannot deadlock if items are claimed in order.
FAE_PORTABLE int dq_write_rank(Mask const& mask, int q_tile, int kv_tile, int tile_q, int tile_kv) {
  return kv_tile - mask.key_tiles(q_tile * tile_q, tile_q, tile_kv).visible.begin;
}

// The query tiles at which a key tile does other than add to dq_acc: it stores if it has the first
// turn, and finishes if it has the last, as far as the call asks for either.
class DqWriters {
 public:
  DqWriters() = default;
  FAE_PORTABLE DqWriters(BackwardParams const& params, WorkTile const& work, int tile_q,
                         int tile_kv) {
    auto const q_tiles_of = [&](int tile) {
      Mask const mask(params.window, work.sequence);
      return mask.query_tiles(tile * tile_kv, tile_kv, tile_q).visible;
    };
    if (params.first_writer_stores)
      stores_from_ = work.tile > 0 ? q_tiles_of(work.tile - 1).end : 0;
    if (params.last_writer_finishes) {
      bool const has_next = (work.tile + 1) * tile_kv < work.sequence.k.len;
      finishes_below_ = has_next ? q_tiles_of(work.tile + 1).begin : kMaxRows;
    }
  }

  FAE_PORTABLE bool stores(int q_tile) const { return q_tile >= stores_from_; }
  FAE_PORTABLE bool finishes(int q_tile) const { return q_tile < finishes_below_; }

  // Whether another key tile may wait for this one's turn to end.
  FAE_PORTABLE bool is_awaited(BackwardParams const& params, int q_tile) const {
    bool const all_are = params.dq_order == DqOrder::deterministic || params.last_writer_finishes;
    return !finishes(q_tile) && (all_are || stores(q_tile));
  }

 private:
  int stores_from_ = kMaxRows;
  int finishes_below_ = 0;
};

}  // namespace fae
