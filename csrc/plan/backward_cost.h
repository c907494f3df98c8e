// A cost model of the backward pass, and the choices for its schedule that follow from it. A work
// tile is one tile of keys, and each step of its main loop is one query tile of one head.
#pragma once

#include "plan/kernel_table.h"

namespace fae {

class BackwardCost {
 public:
  // The host does not know the lengths of a varlen batch, so it takes every sequence for `mean`.
  BackwardCost(BatchLayout const& layout, Sequence const& mean, Window window, Kernel const& kernel,
               int sm_count);

  // Few key tiles with long main loops (GQA, short keys) would leave SMs idle, so a key tile's loop
  // may be split among several CTAs.
  int best_splits(int max_splits) const;

  // A key tile that waits on the dQ semaphore should start some `steps` after the key tile before
  // it. Interleaving the work tiles of this many heads makes that gap.
  int heads_for_gap(int steps) const;

  // Whether later key tiles have shorter main loops, as under a causal mask.
  bool loops_shorten() const { return loops_shorten_; }
  bool loops_are_short() const { return mean_steps_ < 48; }

 private:
  // The time of the busiest SM, in units of one query row of the main loop.
  double time(int splits) const;

  int tile_q_;
  int sm_count_;
  double key_tiles_ = 0;
  double tile_fill_ = 1;  // below 1 if a sequence has fewer keys than one tile
  double mean_steps_ = 0;
  double max_steps_ = 0;
  bool loops_shorten_ = false;
};

}  // namespace fae
