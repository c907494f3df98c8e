// The cost model that chooses between the decode kernel and a forward kernel for a sequence.
#pragma once

#include "common/problem/mask.h"

namespace fae {

// How long one SM needs for one KV head of a sequence, while all other SMs are busy too. The unit
// is a tenth of a nanosecond. Several kernels must reach the same verdict, so it is all integers.
struct KernelCost {
  int slab_rows_log2;  // the MMAs take rows in slabs of so many, full or not
  bool packs_heads;    // whether a slab may hold rows of several heads
  int memory_per_key;  // however many slabs share the read
  int per_slab;
  int per_slab_and_key;

  FAE_PORTABLE int slabs(int queries, int group) const {
    int const slab_rows = 1 << slab_rows_log2;
    return packs_heads ? (queries * group + slab_rows - 1) >> slab_rows_log2
                       : group * ((queries + slab_rows - 1) >> slab_rows_log2);
  }

  FAE_PORTABLE int64_t time(int queries, int group, int keys) const {
    int64_t const memory = int64_t(keys) * memory_per_key;
    int64_t const mmas = slabs(queries, group) * (per_slab + int64_t(keys) * per_slab_and_key);
    return memory > mmas ? memory : mmas;
  }
};

}  // namespace fae
