// Planning: how a call will run. It chooses the kernels, fills in their schedule and lays out the
// workspace, all on the host and without reading device memory. Where kernels differ, planning goes
// by the traits that the kernel table declares, never by an architecture's name.
#pragma once

#include <cstddef>

#include "plan/dispatch.h"
#include "plan/problem.h"
#include "plan/workspace.h"

namespace fae {

// A call with at most this many work tiles per SM depends more on its load balance than on L2.
inline constexpr int kFewWaves = 4;

struct Plan {
  fae_kernels family;
  Kernel const* kernel;         // null if the decode kernel does everything
  Kernel const* decode_kernel;  // null if no sequence decodes
  Kernel const* lse_kernel;     // null if `kernel` finds the lse itself
  Kernel const* dbias_kernel;   // null if no gradient of a bias is to be written
  int splits;
  size_t workspace_bytes;
  size_t workspace_bound;  // if the family is forced: enough for every smaller call too
};

// Each completes `problem.params`, with pointers into `workspace`, which may be null for a query.
Plan plan(Problem<InferenceParams>& problem, Device const& device, void* workspace);
Plan plan(Problem<BackwardParams>& problem, Device const& device, void* workspace);

template <class Params>
KernelRequest request_for(Problem<Params> const& problem, Task task, int rows) {
  return {.task = task,
          .dtype = problem.params.dtype,
          .features = problem.features,
          .head_dim = problem.head_dim,
          .head_dim_v = problem.head_dim_v,
          .rows = rows,
          .longest = max(problem.params.layout.q.rows, problem.params.layout.k.rows)};
}

// For a kernel with Trait::rounds, this sets `params.rounds` and places the sums of dk and dv
// (wide_backward.cpp). It returns the bytes that it has taken, which grow with the call's sizes.
size_t plan_rounds(BackwardParams& params, Device const& device, WorkspaceAllocator& allocator);

inline SplitPartials take_partials(WorkspaceAllocator& allocator, size_t count, int rows,
                                   int cols) {
  return {.states = reinterpret_cast<SoftmaxState*>(allocator.take<float>(count * rows * 2)),
          .o_partial = allocator.take<float>(count * rows * cols),
          .rows = rows};
}

// If the call has a dbias that is not empty, this sets `plan.dbias_kernel`, and the schedule and
// the partials of `problem.params.dbias` (dbias.cpp).
void plan_dbias(Problem<BackwardParams>& problem, Device const& device, Plan& plan,
                WorkspaceAllocator& allocator);

// The most workspace that plan_dbias takes for this call or a smaller one.
size_t max_dbias_bytes(BackwardParams const& params);

// Returns whether the kernel for short sequences takes the call. If so, this sets `plan.kernel` and
// the schedule of `problem.params` (short.cpp).
bool plan_short(Problem<InferenceParams>& problem, Device const& device, Plan& plan);

struct ShortBackward {
  Kernel const* kernel = nullptr;  // null if the call is not for it
  int splits = 1;
};

// Which backward kernel for short sequences takes the call, if any (short.cpp).
ShortBackward choose_short_backward(Problem<BackwardParams> const& problem, Device const& device,
                                    fae_kernels family);

// The rest is the part of a forward plan that concerns the decode kernel (decode.cpp).

// Whether this call, or one with fewer queries, could run the decode kernel.
bool may_decode(Problem<InferenceParams> const& problem);

// The kernel that would decode sequences of so many queries, or null if none can take this call.
Kernel const* find_decode_kernel(Problem<InferenceParams> const& problem, Device const& device,
                                 fae_kernels family, int queries);

// A sequence with more queries does not decode in a mixed batch, whatever the costs.
inline constexpr int kMaxMixedDecodeQueries = 128;

// Sets `plan.decode_kernel`, and the stream-K schedule and the partials of `problem.params`. For a
// mixed batch, the caller must add the costs.
void plan_decode(Problem<InferenceParams>& problem, Kernel const& kernel, bool takes_all,
                 Device const& device, Plan& plan, WorkspaceAllocator& allocator);

// The most workspace that plan_decode takes for any call of this head size.
size_t max_decode_bytes(Device const& device, int head_dim_v);

}  // namespace fae
