// The main loop of a backward work tile: which query tiles it visits, in what order, and which of
// them need the mask. Every role of every backward kernel takes its steps from here, so that
// producers and consumers cannot disagree about them.
#pragma once

#include <numeric>

#include "common/problem/mask.h"
#include "common/schedule/tile_list.h"
#include "common/schedule/tile_scheduler.h"

namespace fae {

// How the splits of a main loop share its steps: each takes `heads` of the GQA group's query heads,
// and of those every `q_stride`-th query tile. So a tile of dQ belongs to the same split of every
// key tile, and those work tiles reach it together, as they do without splits. Cutting each causal
// loop into equal runs would leave every CTA at another place, with no rows to share in L2, and in
// deterministic mode each would wait for a whole run of the one before.
struct LoopSplits {
  int heads;
  int q_stride;

  // Heads divide evenly under any mask, so they go first.
  static LoopSplits of(int group, int splits) {
    int const by_head = std::gcd(group, splits);
    return {group / by_head, splits / by_head};
  }
};

// An iterator over the steps of a work tile. A tile of keys meets each query tile that sees it,
// once for each query head of the GQA group. A split takes its share of those steps.
//
// The order keeps the CTAs of neighbouring key tiles close together, so that they share Q, dO and
// dq_acc in L2 and hardly wait for each other at the dQ semaphores:
// - Query tiles go from last to first. Under a causal mask, key tiles that start together are then
//   at the same query tile. But they end one after the other, and so the next wave starts spread
//   out. If that wave goes from first to last (`ascending`), each key tile joins the others at its
//   diagonal, and all end together again.
// - With heads innermost, loops of different lengths stay in step. But in a sliding window,
//   neighbours start a query tile apart, and that order multiplies the distance: a window of 1024
//   with groups of 4 runs at 320 TFLOP/s with it, and at 416 without (sm90 kernel, H200).
class BackwardLoop {
 public:
  BackwardLoop() = default;
  FAE_PORTABLE BackwardLoop(Mask const& mask, WorkTile const& work, int group, LoopSplits splits,
                            int tile_q, int tile_kv, bool heads_innermost, bool ascending = false)
      : heads_innermost_(heads_innermost),
        q_step_(ascending ? splits.q_stride : -splits.q_stride),
        inner_index_(0) {
    // The split's query tiles are `offset + i * q_stride`, for each i in `own`.
    Range own = mask.query_tiles(work.tile * tile_kv, tile_kv, tile_q).visible;
    int head_split = work.split, offset = 0;
    if (splits.q_stride > 1) {
      head_split = floor_div(work.split, splits.q_stride);
      offset = work.split - head_split * splits.q_stride;
      own = {ceil_div(own.begin - offset, splits.q_stride),
             ceil_div(own.end - offset, splits.q_stride)};
    }
    inner_steps_ = heads_innermost_ ? splits.heads : own.size();
    steps_left_ = own.size() * splits.heads;
    q_tile_ = offset + (ascending ? own.begin : own.end - 1) * splits.q_stride;
    head_ = work.head * group + head_split * splits.heads;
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
    q_tile_ += (heads_innermost_ ? wraps : inner) * q_step_;
    head_ += heads_innermost_ ? inner : wraps;
  }

 private:
  bool heads_innermost_;
  int16_t q_step_;
  int inner_steps_;  // of the inner loop: over heads if they are innermost, or else query tiles
  int inner_index_;
  int steps_left_;
  int q_tile_;
  int head_;
};

// What the mask does to the steps of a BackwardLoop, for those of the work tile's keys that one
// warpgroup or warp holds.
class StepMask {
 public:
  StepMask() = default;
  FAE_PORTABLE StepMask(Mask const& mask, int first_key, int keys, int tile_q)
      : q_tiles_(mask.query_tiles(first_key, keys, tile_q)) {}

  // Whether any query of the step sees any of these keys.
  FAE_PORTABLE bool is_visible(BackwardLoop const& step) const {
    return q_tiles_.visible.contains(step.q_tile());
  }

  // False for a full tile, in which every query sees all of these keys.
  FAE_PORTABLE bool needs_mask(BackwardLoop const& step) const {
    return !q_tiles_.full_tiles.contains(step.q_tile());
  }

 private:
  TileRanges q_tiles_;
};

// In place of BackwardLoop, for a kernel that follows TileLists. Query tiles go from last to first,
// and heads are outermost, so that only one head's rows need stay in L2. Each split takes a
// consecutive run of the steps.
class ListedLoop {
 public:
  ListedLoop() = default;
  FAE_PORTABLE ListedLoop(TileLists const& lists, WorkTile const& work, int group, int splits)
      : cursor_(lists.list(lists.index_of(work)), work.head * group) {
    int const steps = lists.steps[lists.index_of(work)] * floor_div(group, lists.listed_heads);
    int const per_split = ceil_div(steps, splits);
    steps_left_ = clamp(steps - work.split * per_split, 0, per_split);
    if (done()) return;
    cursor_.skip(work.split * per_split);
    step_ = cursor_.next_of_any_head();
  }

  FAE_PORTABLE bool done() const { return steps_left_ == 0; }
  FAE_PORTABLE int steps_left() const { return steps_left_; }
  FAE_PORTABLE int q_tile() const { return step_.tile; }
  FAE_PORTABLE int head() const { return step_.head; }
  FAE_PORTABLE TileStep const& step() const { return step_; }

  // A list starts again after its end, so the step after the last is harmless.
  FAE_PORTABLE void advance() {
    --steps_left_;
    step_ = cursor_.next_of_any_head();
  }

 private:
  TileCursor cursor_;
  TileStep step_ = {};
  int steps_left_;
};

// In place of StepMask, for the halves of a work tile from `first` to `last`.
struct ListedStepMask {
  int first, last;

  FAE_PORTABLE bool is_visible(ListedLoop const& at) const {
    return at.step().is_seen_by(first) || at.step().is_seen_by(last);
  }
  FAE_PORTABLE bool needs_mask(ListedLoop const& at) const {
    return at.step().is_partial || !at.step().is_seen_by(first) || !at.step().is_seen_by(last);
  }
};

}  // namespace fae
