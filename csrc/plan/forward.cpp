// The plan of a forward call. A sequence can run in three ways: on the decode kernel (decode.cpp),
// as whole tiles of a forward kernel, or as split tiles of a prefill kernel. Here the cost model
// (forward_cost.h) chooses the kernels to launch. Where only the GPU knows the lengths, it then
// chooses among them for each sequence. A call of short sequences has a kernel of its own
// (short.cpp).
#include <algorithm>

#include "plan/forward_cost.h"
#include "plan/kv_prefetch.h"
#include "plan/plan.h"
#include "plan/schedule.h"
#include "plan/sm90.h"
#include "plan/tile_lists.h"

namespace fae {
namespace {

// A step of decode has no more queries than this in a sequence, even a speculative one.
constexpr int kMaxStepQueries = 64;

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

// The kernels for training have the fastest tiles, but only a prefill kernel can split the keys or
// interleave heads.
ForwardChoice choose_forward(Problem<InferenceParams> const& problem, ForwardCost const& cost,
                             Device const& device, fae_kernels family) {
  constexpr double kWorthwhile = 0.93;  // of the time, which allows for the model's errors
  ForwardChoice const first = cost.best_use_of(choose_forward_kernel(problem, device, family));
  if (first.kernel->traits.has(Trait::splits_kv)) return first;
  Kernel const* const prefill =
      find_kernel(device, family, request_for(problem, Task::forward, 0).with(Trait::splits_kv));
  if (!prefill) return first;
  ForwardChoice const second = cost.best_use_of(*prefill);
  bool const differs = second.splits > 1 || second.interleaves;
  return differs && second.time < kWorthwhile * first.time ? second : first;
}

// This settles most steps of decode, and spares the host the search for a forward kernel. With e4m3
// queries that search must run, since it refuses them in a family that has no such kernel.
bool is_plainly_decode(Problem<InferenceParams> const& problem, ForwardCost const& cost,
                       Kernel const& decode, fae_kernels family) {
  if (problem.needs(Feature::e4m3_qkv)) {
    // The sm100 kernel for them reads no cache, so there a step of decode has no other choice.
    return family == FAE_KERNELS_SM100 && problem.max_queries <= kMaxStepQueries;
  }
  return cost.of(decode).slabs(problem.max_queries, problem.params.layout.group) == 1 &&
         cost.decode_time(decode) <= cost.least_forward_time();
}

// Whoever names a family wants its kernels, so more than a step of decode runs on those even where
// it is small. Where queries vary, the longest sequence may be all the work that there is.
bool decodes_all(Problem<InferenceParams> const& problem, ForwardCost const& cost,
                 Kernel const& decode, ForwardChoice const& forward) {
  bool const is_named = problem.kernels != FAE_KERNELS_AUTO && problem.kernels != FAE_KERNELS_SHORT;
  if (is_named && problem.max_queries > kMaxStepQueries) return false;
  if (cost.decode_time(decode) > forward.time) return false;
  ForwardCost const alone = cost.longest_alone();
  return !problem.queries_vary ||
         alone.decode_time(decode) <= alone.best_use_of(*forward.kernel).time;
}

// Launches the decode kernel too, if the batch may hold sequences for which that costs less.
void plan_mixed_batch(Problem<InferenceParams>& problem, ForwardCost const& cost,
                      Device const& device, Plan& plan, WorkspaceAllocator& allocator) {
  InferenceParams& p = problem.params;
  if (!p.is_cache || !problem.queries_vary || p.layout.batch == 1) return;
  Kernel const* const decode = find_decode_kernel(problem, device, plan.family, 1);
  if (!decode) return;
  KernelCost const decode_cost = cost.of(*decode), prefill_cost = cost.of(*plan.kernel);
  if (decode_cost.time(1, p.layout.group, problem.max_keys) >
      prefill_cost.time(1, p.layout.group, problem.max_keys)) {
    return;
  }
  plan_decode(problem, *decode, /*takes_all=*/false, device, plan, allocator);
  p.stream_k.decode_cost = decode_cost;
  p.stream_k.prefill_cost = prefill_cost;
}

// A dense batch has the splits that the cost model found. The prepare kernel finds a varlen one's.
void plan_splits(Problem<InferenceParams>& problem, ForwardChoice const& choice,
                 Device const& device, WorkspaceAllocator& allocator) {
  InferenceParams& p = problem.params;
  bool const is_dense = !problem.needs(Feature::varlen);
  p.split_kv = choice.split_kv;
  if (is_dense) p.split_kv.max_splits = choice.splits;
  plan_schedule(problem, *choice.kernel, device, is_dense ? choice.splits : 1, false, allocator,
                choice.interleaves);
  p.schedule.reads_kv_once = choice.reads_kv_once;
  if (!p.split_kv.is_on()) return;
  int const rows = is_dense ? p.schedule.dense_entry(p.layout, p.layout.batch).first_partial
                            : p.split_kv.max_partial_rows;
  p.split_partials = take_partials(allocator, 1, rows, p.out.cols);
}

// Hopper's e4m3 tensor cores keep about 14 bits of a sum, and miss a score of normal inputs by up
// to 2.5e-3 (H200). That vanishes beside the rounding of P, but the lse must be right to 1e-4. So
// a kernel on the 16-bit tensor cores finds the lse, in a second pass over the same work tiles.
void plan_lse_pass(Problem<InferenceParams> const& problem, Device const& device, Plan& plan) {
  KernelRequest request = request_for(problem, Task::forward, 0);
  request.features = (request.features - Features{Feature::e4m3_qkv}) | Features{Feature::e4m3_lse};
  request.dtype = DType::bf16;  // the only one that such kernels are listed under
  request.head_dim = plan.kernel->head_dim;
  request.head_dim_v = plan.kernel->head_dim_v;
  plan.lse_kernel = &choose_kernel(device, plan.family, request);
  if (plan.lse_kernel->tile_q != plan.kernel->tile_q) {
    fail(FAE_UNSUPPORTED,
         "This build has no lse kernel with the tiles of %s. Reinstall without FLASHATTN_EXT_ROWS.",
         plan.kernel->name);
  }
}

// Returns a bound on the bytes of the tile lists.
size_t plan_kernels(Problem<InferenceParams>& problem, Device const& device, Plan& plan,
                    WorkspaceAllocator& allocator) {
  if (plan_short(problem, device, plan)) return 0;
  ForwardCost const cost(problem, device);
  Kernel const* const decode =
      find_decode_kernel(problem, device, plan.family, problem.max_queries);
  ForwardChoice forward = {};
  if (!decode || !is_plainly_decode(problem, cost, *decode, plan.family))
    forward = choose_forward(problem, cost, device, plan.family);
  if (!forward.kernel || (decode && decodes_all(problem, cost, *decode, forward))) {
    plan_decode(problem, *decode, /*takes_all=*/true, device, plan, allocator);
    return 0;
  }

  plan.kernel = forward.kernel;
  plan_mixed_batch(problem, cost, device, plan, allocator);
  plan_splits(problem, forward, device, allocator);
  plan.splits = forward.splits;
  if (prefetches_kv(plan.family))
    problem.params.kv_prefetch = plan_prefill_prefetch(problem.params, device);
  bool const needs_e4m3_lse = problem.needs(Feature::e4m3_qkv) && problem.params.lse;
  if (needs_e4m3_lse && !plan.kernel->features.has(Feature::e4m3_lse)) {
    plan_lse_pass(problem, device, plan);
  }
  return plan_tile_lists(problem, *plan.kernel, false, allocator);
}

}  // namespace

Plan plan(Problem<InferenceParams>& problem, Device const& device, void* workspace) {
  Plan plan = start_plan(problem, device);
  InferenceParams& p = problem.params;
  WorkspaceAllocator allocator(workspace);
  size_t const max_list_bytes = plan_kernels(problem, device, plan, allocator);
  plan.workspace_bytes = allocator.bytes();
  // A smaller call may get smaller tiles, and so enough work tiles to need a queue. It may also
  // decode, or split its keys, where this call does not.
  WorkspaceAllocator bound(nullptr);
  bound.take<char>(queue_bytes(problem.needs(Feature::varlen) ? p.layout.batch : 0));
  plan.workspace_bound = bound.bytes() + max_list_bytes + max_vt_cache_bytes(p) +
                         max_split_bytes(problem) +
                         (may_decode(problem) ? max_decode_bytes(device, problem.head_dim_v) : 0);
  return plan;
}

}  // namespace fae
