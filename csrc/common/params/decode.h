// What planning gives the decode kernel besides its schedule.
#pragma once

#include "common/util/math.h"

namespace fae {

struct SoftmaxState;

// The pieces of items that the decode kernel leaves for the join kernel. See
// StreamKSchedule::slot_of.
struct SplitPartials {
  SoftmaxState* states;  // (slot, row)
  float* o_partial;      // (slot, row, column of out)
  int rows;
};

// What decode/prefetch.cuh prefetches. A run is rows of K, or of V, that lie side by side.
struct KvPrefetch {
  // At most one of so many parts of a sequence is fetched. More would hold up the first loads of
  // the blocks that read the rest.
  static constexpr int kParts = 4;

  int runs;
  int run_heads;
  int run_slots;
  FastDivmod runs_across;  // the heads
  FastDivmod runs_along;   // the slots of one sequence
  bool checks_lengths;     // and not only the capacity
};

}  // namespace fae
