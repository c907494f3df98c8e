// A checked and planned backward call, as the kernels receive it.
#pragma once

#include "common/params/forward.h"
#include "common/schedule/dq_order.h"

namespace fae {

// For the sm90 backward kernels: schedule.max_work_tiles and one more. See
// schedule/backward_work.h.
struct BackwardWorkList {
  struct BackwardWork* first;  // null for other kernels
  int tile_q;
};

struct BackwardParams : ForwardParams {
  // Each query tile has this many counters in `dq_semaphores`, so that its parts can go separately.
  static constexpr int kSemaphoresPerTile = 2;

  TensorView dout, dq, dk, dv;
  StridedView<float const> dlse;
  StridedView<float> dsinks;
  StridedView<float> delta;    // sum(dout * out) - dlse, indexed as lse
  Accumulator dq_acc;          // the main kernel adds unscaled terms
  Accumulator dk_acc, dv_acc;  // only if schedule.splits > 1: one unscaled part per split
  DqOrder dq_order;
  int* dq_semaphores;  // zeroed; null if dq_order is `atomic`
  // The first key tile overwrites its tile of dq_acc, which is then not zeroed. That saves a
  // quarter of the backward pass's traffic to GPU memory.
  bool first_writer_stores;
  // The last key tile waits for all others, adds their sum to its own term, and writes dq itself.
  bool last_writer_finishes;
  // The walks of every second round of items rise (see BackwardLoop).
  bool loops_alternate;
  BackwardWorkList work_list;

  // The counters of the query tile that begins at this slab of dq_acc.
  FAE_PORTABLE int* semaphores_of(int head, int slab) const {
    return dq_semaphores + dq_acc.slab_index(head, slab) * kSemaphoresPerTile;
  }
};

}  // namespace fae
