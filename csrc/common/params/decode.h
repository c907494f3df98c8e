// What planning gives the decode and prefill kernels besides their schedules, and the kernel for
// short sequences.
#pragma once

#include <cstddef>

#include "common/util/math.h"

namespace fae {

struct SoftmaxState;

// The partial results that a kernel leaves in the workspace for its combine kernel: one for each
// split that is not a whole work tile. In decode, StreamKSchedule::partial_of gives the index. In
// prefill there is one long list of rows (SplitRows::partial_of).
struct SplitPartials {
  SoftmaxState* states;  // (partial, row)
  float* o_partial;      // (partial, row, column of out)
  int rows;

  static constexpr size_t row_bytes(int cols) { return sizeof(float) * (2 + cols); }
};

// Which cache slots a kernel prefetches into L2 as it starts (attention/kv_prefetch.cuh). One
// instruction prefetches a run: rows of K, or of V, that are contiguous.
struct KvPrefetch {
  // Decode prefetches at most 1 / kParts of a sequence. More would hold up the first loads of the
  // CTAs that read the rest.
  static constexpr int kParts = 4;

  int runs;
  int run_heads;
  int run_slots;
  int k_bytes, v_bytes;    // of a run. K has none if it lies in the rows of V.
  FastDivmod runs_across;  // runs that cover the heads of a slot
  FastDivmod runs_along;   // runs that cover the prefetched slots of a split
  FastDivmod splits;       // of a sequence; 1 in decode
  bool checks_lengths;  // whether kParts applies to each sequence's length, or only to the capacity
};

// The static grid of the kernel for short sequences (kernels/decode/short/find_work.cuh).
struct ShortSchedule {
  FastDivmod kv_heads;
  FastDivmod group;      // query heads per KV head
  FastDivmod row_tiles;  // of each sequence and KV head, unless there is a cu_seqlens_q
  int stages;            // the KV tiles that shared memory holds
  bool fills_padding;    // whether the call has index tensors, and spare CTAs for them
  bool checks_after;     // whether a second launch does their job (auxiliary/check_and_fill.cu)
};

}  // namespace fae
