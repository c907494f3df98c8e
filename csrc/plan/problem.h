// A checked call in the kernels' terms: what api/describe.cpp hands to planning.
#pragma once

#include "common/params/auxiliary.h"
#include "common/params/backward.h"
#include "common/params/inference.h"
#include "flashattn_ext.h"
#include "plan/features.h"

namespace fae {

// `params` lacks what planning adds: the schedule and the workspace. A query for a plan may come
// with null data pointers, so the other fields say which optional tensors the call has.
template <class Params>
struct Problem {
  Params params;
  fae_kernels kernels;  // the family that the caller asks for
  Features features;
  bool has_cu_seqlens;
  int head_dim;
  int head_dim_v;
  // For a bool attn_mask: `mask` and `sizes`, in which a broadcast axis has size 1. Otherwise the
  // sizes are 0. Planning adds the results, and points `params.block_mask` at them.
  PackMaskParams bool_mask;
  bool has_mask_ranges;
  bool queries_vary;  // the sequences' numbers of queries are known only on the device
  int max_queries;    // of one sequence; the caller's max_seqlen_q may be too low
  int max_keys;       // likewise, by max_seqlen_k
  int num_splits;     // only for the forward pass

  bool has_bool_mask() const { return bool_mask.sizes[0] > 0; }
  bool needs(Feature feature) const { return features.has(feature); }
};

}  // namespace fae
