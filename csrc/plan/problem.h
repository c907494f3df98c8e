// Checked arguments, in the kernels' terms.
#pragma once

#include "common/params/backward.h"
#include "common/params/inference.h"
#include "flashattn_ext.h"

namespace fae {

// `params` lacks what planning adds: the schedule and the workspace. The other fields say what a
// plan depends on without a look at any pointer.
template <class Params>
struct Problem {
  Params params;
  fae_kernels kernels;
  Path path;
  bool packed;
  bool varlen;
  int head_dim;
  int head_dim_v;
  bool deterministic;  // backward only; the rest are forward only
  bool batch_invariant;
  bool drops;
  bool queries_vary;  // their counts are known only on the device
  int max_queries;    // of one sequence; the caller's word for it may be too low
  int num_splits;
};

}  // namespace fae
