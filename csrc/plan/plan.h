// How a call will run: its kernel, its schedule and the layout of its workspace.
#pragma once

#include <cstddef>

#include "plan/dispatch.h"
#include "plan/problem.h"

namespace fae {

// A call with at most this many items per SM depends more on its balance than on L2.
inline constexpr int kFewWaves = 4;

struct Plan {
  fae_kernels family;
  Kernel const* kernel;  // null if the decode kernel does everything
  Kernel const* decode_kernel;
  Kernel const* lse_kernel;  // null if `kernel` finds the lse itself
  Schedule lse_schedule;
  int splits;
  size_t workspace_bytes;
  size_t workspace_bound;  // enough for every smaller call too
};

inline KernelRequest request_for(Problem<InferenceParams> const& problem, Pass pass, int rows) {
  InferenceParams const& p = problem.params;
  return {.pass = pass,
          .dtype = p.dtype,
          .path = problem.path,
          .head_dim = problem.head_dim,
          .head_dim_v = problem.head_dim_v,
          .rows = rows,
          .fp8_inputs = p.fp8_inputs,
          .is_basic = !problem.drops && !p.is_cache && !problem.batch_invariant};
}

// Completes `problem.params`, with pointers into `workspace`, which may be null for a query.
Plan plan(Problem<InferenceParams>& problem, Device const& device, void* workspace);
Plan plan(Problem<BackwardParams>& problem, Device const& device, void* workspace);

}  // namespace fae
