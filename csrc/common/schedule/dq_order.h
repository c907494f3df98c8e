// Gradients that several blocks add to, kept in fp32 in the workspace until the last pass.
#pragma once

#include "common/problem/geometry.h"

namespace fae {

// The layout follows the tensor cores' registers, so that kernels write flat runs:
// [part][head][slab of 16 rows][block of 8 columns][128 floats]. Each sequence starts a new slab.
struct Accumulator {
  static constexpr int kSlabRows = 16;
  static constexpr int kBlockCols = 8;
  static constexpr int kBlockFloats = kSlabRows * kBlockCols;

  float* data;
  int parts;  // copies that the last pass sums, in order
  int heads;
  int slabs;       // per head
  int slabs_each;  // per dense batch entry; 1 when packed, for the slab that a sequence may share
  int cols;        // the kernel's head size, which may exceed the tensor's
  // A block holds each lane's four Fragment values side by side, for 16-byte writes; or else each
  // of the four values of all lanes side by side, for scalar atomics.
  bool lane_major;

  // Sequence b, whose rows begin at `start`, owns the slabs from here on.
  FAE_PORTABLE int first_slab(int b, int start) const {
    return floor_div(start, kSlabRows) + b * slabs_each;
  }

  FAE_PORTABLE int64_t slab_index(int head, int slab, int part = 0) const {
    return (int64_t(part) * heads + head) * slabs + slab;
  }

  FAE_PORTABLE float* slab(int head, int slab, int part = 0) const {
    return data + slab_index(head, slab, part) * (kSlabRows * cols);
  }

  FAE_PORTABLE int64_t floats() const { return slab_index(0, 0, parts) * (kSlabRows * cols); }
};

// In what order the key tiles add to a tile of dq_acc (see dq_write_rank).
enum class DqOrder { atomic, first_stores, deterministic };

}  // namespace fae
