// The plan of a backward call: its kernel, how many CTAs share a key tile, the order of the writes
// to dQ, and the fp32 accumulators in the workspace.
#include <algorithm>

#include "common/schedule/backward_work.h"
#include "plan/backward_cost.h"
#include "plan/schedule.h"
#include "plan/sm90.h"
#include "plan/tile_lists.h"

namespace fae {
namespace {

// The most that the fp32 partials of dK and dV may take. A call that would need more has enough key
// tiles to fill the GPU without splitting them.
constexpr size_t kMaxSplitBytes = size_t(48) << 20;
constexpr int kMaxSplits = 32;

Accumulator accumulator_for(Sizes const& sizes, SeqlenInfo const& seqlens, int cols,
                            bool lane_major) {
  constexpr int kSlabRows = Accumulator::kSlabRows;
  int const slabs_each = sizes.has_cu_seqlens ? 1 : ceil_div(seqlens.rows, kSlabRows);
  double const slabs = double(sizes.layout.batch) * slabs_each +
                       (sizes.has_cu_seqlens ? seqlens.rows / kSlabRows : 0);
  checked_count(slabs * seqlens.heads, "groups of 16 rows");
  return {.parts = 1,
          .heads = seqlens.heads,
          .slabs = int(std::min<double>(slabs, kMaxRows)),
          .slabs_each = slabs_each,
          .cols = cols,
          .lane_major = lane_major};
}

void shape_accumulators(BackwardParams& p, Sizes const& sizes, Kernel const& kernel) {
  p.dq_acc =
      accumulator_for(sizes, p.layout.q, kernel.head_dim, kernel.traits.has(Trait::lane_major_dq));
  p.dk_acc = accumulator_for(sizes, p.layout.k, kernel.head_dim, true);
  p.dv_acc = accumulator_for(sizes, p.layout.k, kernel.head_dim_v, true);
}

// The partials of dK and dV that one split writes.
size_t bytes_per_split(BackwardParams const& p) {
  return sizeof(float) * (p.dk_acc.floats() + p.dv_acc.floats());
}

size_t max_split_bytes(BackwardParams const& p) {
  return std::min(kMaxSplitBytes, kMaxSplits * bytes_per_split(p));
}

// DqWriters finds the first and the last writer of a dQ tile from the window alone.
bool knows_writers(Problem<BackwardParams> const& problem, Kernel const& kernel) {
  return kernel.traits.has(Trait::dq_writers) && !problem.needs(Feature::attn_mask);
}

// Under a mask, the one key tile may leave out any query tile.
bool is_lone_writer(Problem<BackwardParams> const& problem, Kernel const& kernel) {
  return kernel.traits.has(Trait::lone_writer) && problem.params.layout.k.rows <= kernel.tile_kv &&
         !problem.needs(Feature::attn_mask);
}

DqOrder choose_dq_order(Problem<BackwardParams> const& problem, Kernel const& kernel, int splits) {
  if (kernel.traits.has(Trait::rounds)) return DqOrder::atomic;  // the rounds order the writers
  if (problem.needs(Feature::deterministic)) return DqOrder::deterministic;
  bool const first_stores =
      knows_writers(problem, kernel) && first_store_pays(problem.params, kernel, splits);
  return first_stores ? DqOrder::first_stores : DqOrder::atomic;
}

void lay_out_workspace(BackwardParams& p, Sizes const& sizes, Plan& plan,
                       WorkspaceAllocator& allocator) {
  SeqlenInfo const& queries = p.layout.q;
  p.delta = {allocator.take<float>(sizes.all_rows(queries) * queries.heads),
             {sizes.has_cu_seqlens ? 0 : int64_t(queries.heads) * queries.rows, queries.rows, 1}};
  p.dq_acc.data = allocator.take<float>(p.dq_acc.floats());
  size_t const semaphores = p.dq_acc.slab_index(queries.heads, 0) * p.kSemaphoresPerTile;
  // A smaller call may have more splits or fewer, and so need partials, semaphores and a queue that
  // this call lacks. Each dK/dV partial adds one work descriptor and is over 64 times its size, so
  // `max_split_bytes / 64` bounds the extra descriptors.
  size_t const work_bytes = plan.kernel->traits.has(Trait::tile_lists)
                                ? sizeof(BackwardWork<true>)
                                : sizeof(BackwardWork<false>);
  size_t const max_list_bytes =
      work_bytes * (p.schedule.max_work_tiles / plan.splits + 1) + max_split_bytes(p) / 64;
  plan.workspace_bound = allocator.bytes() + max_split_bytes(p) + max_list_bytes +
                         sizeof(int) * semaphores + 4 * WorkspaceAllocator::kAlignment;
  if (plan.kernel->traits.has(Trait::work_list)) {
    p.work_list = {allocator.take<char>(work_bytes * (p.schedule.max_work_tiles + 1)),
                   plan.kernel->tile_q};
  }
  if (p.dq_order != DqOrder::atomic) p.dq_semaphores = allocator.take<int>(semaphores);
  if (plan.splits > 1) {
    p.dk_acc.parts = p.dv_acc.parts = plan.splits;
    p.dk_acc.data = allocator.take<float>(p.dk_acc.floats());
    p.dv_acc.data = allocator.take<float>(p.dv_acc.floats());
  }
}

}  // namespace

Plan plan(Problem<BackwardParams>& problem, Device const& device, void* workspace) {
  Plan plan = start_plan(problem, device);
  BackwardParams& p = problem.params;
  BatchLayout const& layout = p.layout;
  Sizes const sizes = {layout, problem.has_cu_seqlens};
  Sequence const mean = {0, {0, sizes.mean_rows(layout.q)}, {0, sizes.mean_rows(layout.k)}};
  Kernel const& kernel =
      choose_kernel(device, plan.family, request_for(problem, Task::backward, mean.q.len));
  plan.kernel = &kernel;
  shape_accumulators(p, sizes, kernel);

  // The schedule counts the CTAs that share a work tile as one, on a GPU with fewer SMs.
  Device workers = device;
  workers.sm_count = std::max(device.sm_count / kernel.ctas_per_tile, 1);
  BackwardCost const cost(layout, mean, p.window, kernel, workers.sm_count);
  bool const has_rounds = kernel.traits.has(Trait::rounds);
  if (!has_rounds) {
    plan.splits = cost.best_splits(max_split_bytes(p) / std::max<size_t>(bytes_per_split(p), 1));
  }
  p.dq_order = choose_dq_order(problem, kernel, plan.splits);
  bool const is_ordered = p.dq_order != DqOrder::atomic;

  WorkspaceAllocator allocator(workspace);
  bool const needs_queue = is_ordered || kernel.traits.has(Trait::work_list);
  plan_schedule(problem, kernel, workers, plan.splits, needs_queue, allocator);
  if (is_ordered && knows_writers(problem, kernel)) {
    plan_dq_writers(p, mean, kernel, cost);
  } else if (is_lone_writer(problem, kernel)) {
    p.first_writer_stores = p.last_writer_finishes = true;
  } else if (is_ordered) {
    p.schedule.l2_swizzle_heads = cost.heads_for_gap(1);
  }
  lay_out_workspace(p, sizes, plan, allocator);
  if (has_rounds) plan.workspace_bound += plan_rounds(p, device, allocator);
  plan.workspace_bound += plan_tile_lists(problem, kernel, is_ordered, allocator);
  plan_dbias(problem, device, plan, allocator);
  plan.workspace_bound += max_dbias_bytes(p);
  plan.workspace_bytes = allocator.bytes();
  return plan;
}

}  // namespace fae
