// A checked and planned backward call, as the kernels receive it.
#pragma once

#include <cstddef>

#include "common/params/dbias.h"
#include "common/params/forward.h"
#include "common/schedule/backward_loop.h"
#include "common/schedule/dq_order.h"
#include "common/schedule/rounds.h"

namespace fae {

// A gradient that several CTAs contribute to, kept in fp32 in the workspace. The layout follows the
// tensor cores' registers, so that kernels write contiguous runs:
//
//   [part][head][slab of 16 rows][block of 8 columns][128 floats]
//
// Each sequence starts a new slab.
struct Accumulator {
  static constexpr int kSlabRows = 16;
  static constexpr int kBlockCols = 8;
  static constexpr int kBlockFloats = kSlabRows * kBlockCols;
  // With more partials than this, backward_postprocess sums them in two passes.
  static constexpr int kMaxUnfoldedParts = 16;

  float* data;
  int parts;  // partials, which backward_postprocess sums in order
  int heads;
  int slabs;       // per head
  int slabs_each;  // per dense batch entry; 1 with cu_seqlens, for a sequence's partial slab
  int cols;        // the kernel's head size, which may exceed the tensor's
  // If set, a block holds each lane's four Fragment values side by side, for 16-byte writes.
  // Otherwise it holds the first value of all lanes, then the second and so on, for scalar atomics.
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

  FAE_PORTABLE int64_t floats_per_part() const { return slab_index(0, 0, 1) * (kSlabRows * cols); }
  FAE_PORTABLE int64_t floats() const { return parts * floats_per_part(); }
};

// The work descriptors of an sm90 backward kernel (schedule/backward_work.h). There are
// schedule.max_work_tiles of them, and one more that always marks the end.
struct BackwardWorkList {
  void* first;  // a BackwardWork; null for other kernels
  int tile_q;
};

// How far the CTAs of a kernel for wide heads have got (attention/wide_backward_work.cuh).
struct RoundCounters {
  LongCount fetched;  // work tiles
  LongCount finished;
};

// What such a kernel needs for its rounds (schedule/rounds.h).
struct RoundPlan {
  static constexpr int kSlotValues = 2 * wide_backward::kTileRows * wide_backward::kTileRows;

  wide_backward::RoundLimits limits;
  int ctas;
  uint16_t* slots;
  RoundCounters* counters;
  size_t cleared_bytes;  // from `counters` on, which dk_acc and dv_acc follow
};

struct BackwardParams : ForwardParams {
  // Each query tile has this many semaphores, so that the two CTAs of a cluster, which write
  // different columns of its dQ, need not wait for each other.
  static constexpr int kSemaphoresPerTile = 2;

  TensorView dout, dq, dk, dv;
  StridedView<float const> dlse;
  StridedView<float> dsinks;
  // Each CTA of sum_dsinks leaves its sum here, by head and then CTA, unless a head has only one.
  float* dsinks_partials;
  int dsinks_ctas;             // per head
  StridedView<float> delta;    // sum(dout * out) - dlse, indexed as lse
  Accumulator dq_acc;          // the main kernel adds unscaled terms
  Accumulator dk_acc, dv_acc;  // with rounds, or with splits: one unscaled partial per split
  LoopSplits loop_splits;
  DqOrder dq_order;
  int dq_parts_log2;   // of dq_acc.parts
  int* dq_semaphores;  // zeroed; null if dq_order is `atomic`
  // The first writer of a dQ tile overwrites dq_acc, which then need not be zeroed. That saves a
  // quarter of the backward pass's traffic to GPU memory.
  bool first_writer_stores;
  // The last writer waits for all others, adds their sum to its own term, and writes dq itself.
  bool last_writer_finishes;
  // The main loops of every second wave of work tiles are ascending (see BackwardLoop).
  bool loops_alternate;
  BackwardWorkList work_list;
  BiasGradient dbias;
  RoundPlan rounds;

  FAE_PORTABLE DqPolicy dq_policy() const {
    return {dq_order, first_writer_stores, last_writer_finishes, dq_parts_log2};
  }

  // The slab of dq_acc from which a work tile adds its sequence's dQ. It counts from head 0 of the
  // first partial, and so also selects the key tile's partial and that one's semaphores.
  FAE_PORTABLE int first_dq_slab(WorkTile const& work) const {
    int const part = work.tile & (dq_acc.parts - 1);
    return part * dq_acc.heads * dq_acc.slabs +
           dq_acc.first_slab(work.sequence.batch, work.sequence.q.start);
  }

  FAE_PORTABLE int64_t semaphore_count() const {
    return dq_acc.slab_index(0, 0, dq_acc.parts) * kSemaphoresPerTile;
  }

  // The semaphores of the query tile that begins at this slab of dq_acc.
  FAE_PORTABLE int* semaphores_of(int head, int slab) const {
    return dq_semaphores + dq_acc.slab_index(head, slab) * kSemaphoresPerTile;
  }
};

}  // namespace fae
