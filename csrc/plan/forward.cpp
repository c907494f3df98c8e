// The plan of a forward call. Sequences with few queries go to the decode kernel (decode.cpp), and
// the others to a forward kernel. A mixed batch runs both.
#include <algorithm>

#include "plan/plan.h"
#include "plan/schedule.h"
#include "plan/sm90.h"
#include "plan/tile_lists.h"

namespace fae {
namespace {

// A row with a min_rows has larger tiles than the rows after it, and is passed over unless they
// pay.
Kernel const& choose_forward_kernel(Problem<InferenceParams> const& problem, Device const& device,
                                    fae_kernels family) {
  BatchLayout const& layout = problem.params.layout;
  Sizes const sizes = {layout, problem.has_cu_seqlens};
  int const rows = sizes.mean_rows(layout.q);
  auto const choose = [&](int rows) -> Kernel const& {
    return choose_kernel(device, family, request_for(problem, Task::forward, rows));
  };
  Kernel const& kernel = choose(std::min(rows, sizes.mean_rows(layout.k)));
  return kernel.min_rows == 0 || large_tiles_pay(layout, rows, kernel, device) ? kernel : choose(0);
}

// Hopper's e4m3 tensor cores keep about 14 bits of a sum, and miss a score of normal inputs by up
// to 2.5e-3 (H200). That vanishes beside the rounding of P, but the lse must be right to 1e-4. So
// a kernel on the 16-bit tensor cores finds the lse, in a pass of its own.
void plan_lse_pass(Problem<InferenceParams> problem, Device const& device, Plan& plan) {
  KernelRequest request = request_for(problem, Task::forward, 0);
  request.features = (request.features - Features{Feature::e4m3_qkv}) | Features{Feature::e4m3_lse};
  request.dtype = DType::bf16;  // so that the lse's bits do not depend on the dtype of out
  plan.lse_kernel = &choose_kernel(device, plan.family, request);
  // The two passes run one after the other, so they can share one work queue.
  WorkspaceAllocator same_queue(problem.params.schedule.queue);
  plan_schedule(problem, *plan.lse_kernel, device, 1, false, same_queue);
  plan.lse_schedule = problem.params.schedule;
}

}  // namespace

Plan plan(Problem<InferenceParams>& problem, Device const& device, void* workspace) {
  Plan plan = start_plan(problem, device);
  InferenceParams& p = problem.params;
  WorkspaceAllocator allocator(workspace);
  size_t max_list_bytes = 0;
  if (!plan_decode(problem, device, plan, allocator)) {
    plan.kernel = &choose_forward_kernel(problem, device, plan.family);
    plan_schedule(problem, *plan.kernel, device, 1, false, allocator);
    max_list_bytes = plan_tile_lists(problem, *plan.kernel, false, allocator);
    bool const needs_e4m3_lse = problem.needs(Feature::e4m3_qkv) && p.lse;
    if (needs_e4m3_lse && !plan.kernel->features.has(Feature::e4m3_lse)) {
      plan_lse_pass(problem, device, plan);
    }
  }
  plan.workspace_bytes = allocator.bytes();
  // A smaller call may get smaller tiles, and so enough work tiles to need a queue. It may also
  // decode where this call does not.
  WorkspaceAllocator bound(nullptr);
  bound.take<char>(queue_bytes(problem.needs(Feature::varlen) ? p.layout.batch : 0));
  plan.workspace_bound = bound.bytes() + max_list_bytes + max_vt_cache_bytes(p) +
                         (may_decode(problem) ? max_decode_bytes(device, problem.head_dim_v) : 0);
  return plan;
}

}  // namespace fae
