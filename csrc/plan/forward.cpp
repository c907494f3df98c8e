#include "plan/plan.h"

#include <algorithm>

#include "plan/decode.h"
#include "plan/schedule.h"

namespace fae {
namespace {

// batch_invariant takes the prefill kernel with and without a cache, so that the two agree.
Pass forward_pass_of(Problem<InferenceParams> const& problem) {
  InferenceParams const& p = problem.params;
  if (p.fp8_inputs == Fp8Inputs::qkv) return Pass::fp8;
  return p.is_cache || p.fp8_inputs != Fp8Inputs::none || problem.batch_invariant
             ? Pass::forward_cache
             : Pass::forward;
}

Kernel const& choose_forward_kernel(Problem<InferenceParams> const& problem, Device const& device,
                                    fae_kernels family) {
  BatchLayout const& layout = problem.params.layout;
  Sizes const sizes = {layout, problem.packed};
  Pass const pass = forward_pass_of(problem);
  int const rows = sizes.mean_rows(layout.q);
  auto const choose = [&](int rows) -> Kernel const& {
    return choose_kernel(device, family, request_for(problem, pass, rows));
  };
  if (pass != Pass::forward) return choose(rows);
  Kernel const& kernel = choose(std::min(rows, sizes.mean_rows(layout.k)));
  return kernel.min_rows == 0 || large_tiles_pay(layout, rows, kernel, device) ? kernel : choose(0);
}

// Hopper's e4m3 tensor cores keep about 14 bits of a sum, and miss a score of normal inputs by up
// to 2.5e-3 (H200). That vanishes beside the rounding of P, but the lse must be right to 1e-4. So
// the 16-bit tensor cores find it, in a pass of its own.
void plan_lse_pass(Problem<InferenceParams> problem, Device const& device, Plan& plan) {
  KernelRequest request = request_for(problem, Pass::forward_cache, 0);
  request.fp8_inputs = Fp8Inputs::kv;
  request.dtype = DType::bf16;  // so that the lse's bits do not depend on the dtype of out
  Plan pass = {.kernel = &choose_kernel(device, plan.family, request)};
  WorkspaceAllocator same_queue(problem.params.schedule.queue);
  plan_schedule(problem, device, 1, false, pass, same_queue);
  plan.lse_kernel = pass.kernel;
  plan.lse_schedule = problem.params.schedule;
}

}  // namespace

Plan plan(Problem<InferenceParams>& problem, Device const& device, void* workspace) {
  Plan plan = start_plan(problem, device);
  InferenceParams& p = problem.params;
  WorkspaceAllocator carver(workspace);
  if (!plan_decode(problem, device, plan, carver)) {
    plan.kernel = &choose_forward_kernel(problem, device, plan.family);
    plan_schedule(problem, device, 1, false, plan, carver);
    if (plan.kernel->pass == Pass::fp8 && p.lse) plan_lse_pass(problem, device, plan);
  }
  plan.workspace_bytes = carver.bytes();
  // A smaller call may have smaller tiles, and so the items that call for a queue; or may decode.
  WorkspaceAllocator bound(nullptr);
  bound.take<char>(queue_bytes(problem.varlen ? p.layout.batch : 0));
  plan.workspace_bound = bound.bytes() + max_vt_cache_bytes(p) +
                         (may_decode(problem) ? most_decode_bytes(device, problem.head_dim_v) : 0);
  return plan;
}

}  // namespace fae
