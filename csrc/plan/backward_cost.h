// An estimate of a backward pass's work, and what follows from it for the schedule.
#pragma once

#include "plan/kernel_table.h"

namespace fae {

class BackwardLoad {
 public:
  // The host does not know ragged lengths, and takes every sequence for one of the mean length.
  BackwardLoad(BatchLayout const& layout, Sequence const& mean, Window window, Kernel const& kernel,
               int sm_count);

  // Few key tiles with long walks (grouped heads, short keys) would leave SMs idle, so several
  // blocks may share a tile's walk.
  int best_splits(int most_splits) const;

  // A key tile that waits for its turn at dq should start some steps after the one before it.
  // This many heads, run side by side, make that gap.
  int heads_between_turns(int steps) const;

  // Whether later key tiles have shorter walks, as under a causal mask.
  bool walks_shorten() const { return walks_shorten_; }
  bool walks_are_short() const { return mean_steps_ < 48; }

 private:
  // In query rows walked by the busiest SM.
  double time(int splits) const;

  int tile_q_;
  int sm_count_;
  double key_tiles_ = 0;
  double tile_fill_ = 1;  // less with few keys
  double mean_steps_ = 0;
  double most_steps_ = 0;
  bool walks_shorten_ = false;
};

}  // namespace fae
