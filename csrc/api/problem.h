// Checked arguments, in the kernels' terms.
#pragma once

#include "common/params.h"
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
  bool ragged;
  bool deterministic;
};

Problem<ForwardParams> describe(fae_forward_args const& args);
Problem<BackwardParams> describe(fae_forward_args const& forward, fae_backward_args const& args);

}  // namespace fae
