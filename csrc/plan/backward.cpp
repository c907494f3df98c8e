// The plan of a backward call: its kernel, how many CTAs share a key tile, the order of the writes
// to dQ, and the fp32 accumulators in the workspace.
#include <algorithm>
#include <bit>

#include "common/schedule/backward_work.h"
#include "plan/backward_cost.h"
#include "plan/schedule.h"
#include "plan/sm90.h"
#include "plan/tile_lists.h"

namespace fae {
namespace {

// The most that the fp32 partials may take. A call that would need more has enough key tiles for
// about two waves without them.
constexpr size_t kMaxPartialBytes = size_t(60) << 20;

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

// Of this call and any smaller one.
size_t max_partial_bytes(BackwardParams const& p) {
  double const dkv = p.dk_acc.floats_per_part() + p.dv_acc.floats_per_part();
  double const floats = BackwardCost::kMaxSplits * dkv +
                        BackwardCost::kMaxDqParts * double(p.dq_acc.floats_per_part());
  return size_t(std::min<double>(kMaxPartialBytes, sizeof(float) * floats));
}

// Each CTA of sum_dsinks sums about four rows per thread.
void plan_dsinks(BackwardParams& p, Sizes const& sizes, WorkspaceAllocator& allocator) {
  constexpr size_t kRowsPerCta = 1024, kMaxCtas = 256;
  p.dsinks_ctas = int(std::clamp<size_t>(sizes.all_rows(p.layout.q) / kRowsPerCta, 1, kMaxCtas));
  if (p.dsinks_ctas > 1) {
    p.dsinks_partials = allocator.take<float>(size_t(p.layout.q.heads) * p.dsinks_ctas);
  }
}

// DqWriters finds the first and the last writer of a dQ tile from the window alone.
bool knows_writers(Problem<BackwardParams> const& problem, Kernel const& kernel) {
  return kernel.traits.has(Trait::dq_writers) && !problem.needs(Feature::attn_mask);
}

DqOrder choose_dq_order(Problem<BackwardParams> const& problem, Kernel const& kernel,
                        BackwardCost const& cost, int splits) {
  if (kernel.traits.has(Trait::rounds)) return DqOrder::atomic;  // the rounds order the writers
  if (problem.needs(Feature::deterministic)) return DqOrder::deterministic;
  bool const first_stores =
      knows_writers(problem, kernel) && first_store_pays(problem.params, kernel, cost, splits);
  return first_stores ? DqOrder::first_stores : DqOrder::atomic;
}

// Ordering a call's last work tiles across heads balances its last waves, but parts the key tiles
// that would share a head's rows in L2. Equal main loops gain no balance from it, and in a call of
// few waves, or with splits, those work tiles are most of the call.
bool merging_pays(BackwardParams const& p, BackwardCost const& cost) {
  constexpr int64_t kDqFloatsInL2 = 3 << 20;  // with as many values of Q and of dO: 24 MiB
  bool const merges_most = p.schedule.splits > 1 || cost.has_few_waves(1);
  return !merges_most || !cost.loops_are_equal() || p.dq_acc.floats() <= kDqFloatsInL2;
}

// A smaller call may have more partials or fewer, and so need semaphores, work descriptors and a
// queue that this call lacks.
size_t max_optional_bytes(BackwardParams const& p) {
  size_t const key_tiles = p.schedule.max_work_tiles / p.schedule.splits;
  size_t const work_bytes = std::max(sizeof(BackwardWork<true>), sizeof(BackwardWork<false>));
  // A partial is over 32 times the size of the descriptor or the semaphores that it adds.
  return max_partial_bytes(p) / 32 * 33 + work_bytes * (key_tiles + 1) +
         sizeof(int) * p.semaphore_count() + queue_bytes(0) + 8 * WorkspaceAllocator::kAlignment;
}

StridedView<float> take_delta(Sizes const& sizes, WorkspaceAllocator& allocator) {
  SeqlenInfo const& queries = sizes.layout.q;
  return {allocator.take<float>(sizes.all_rows(queries) * queries.heads),
          {sizes.has_cu_seqlens ? 0 : int64_t(queries.heads) * queries.rows, queries.rows, 1}};
}

void take_dkv_partials(BackwardParams& p, int splits, WorkspaceAllocator& allocator) {
  if (splits == 1) return;
  p.dk_acc.parts = p.dv_acc.parts = splits;
  p.dk_acc.data = allocator.take<float>(p.dk_acc.floats());
  p.dv_acc.data = allocator.take<float>(p.dv_acc.floats());
}

void lay_out_workspace(BackwardParams& p, Sizes const& sizes, Plan& plan,
                       WorkspaceAllocator& allocator) {
  p.delta = take_delta(sizes, allocator);
  p.dq_acc.data = allocator.take<float>(p.dq_acc.floats());
  plan.workspace_bound = allocator.bytes() + max_optional_bytes(p);
  if (plan.kernel->traits.has(Trait::work_list)) {
    size_t const work_bytes = plan.kernel->traits.has(Trait::tile_lists)
                                  ? sizeof(BackwardWork<true>)
                                  : sizeof(BackwardWork<false>);
    p.work_list = {allocator.take<char>(work_bytes * (p.schedule.max_work_tiles + 1)),
                   plan.kernel->tile_q};
  }
  if (p.dq_order != DqOrder::atomic) p.dq_semaphores = allocator.take<int>(p.semaphore_count());
  take_dkv_partials(p, plan.splits, allocator);
}

// The kernel for short sequences stores delta only for other kernels. It touches dq_acc only if a
// sequence has several tiles of keys, which max_seqlen_k cannot rule out.
void plan_short(Problem<BackwardParams>& problem, ShortBackward choice, Plan& plan,
                WorkspaceAllocator& allocator) {
  constexpr int kColsMultiple = 32;
  BackwardParams& p = problem.params;
  Sizes const sizes = {p.layout, problem.has_cu_seqlens};
  Kernel const& kernel = *choice.kernel;
  plan.kernel = &kernel;
  shape_accumulators(p, sizes, kernel);
  size_t const partial_bytes = sizeof(float) * (p.dk_acc.floats() + p.dv_acc.floats());
  plan.splits = p.schedule.splits =
      choice.splits * partial_bytes <= kMaxPartialBytes ? choice.splits : 1;
  p.schedule.max_work_tiles = p.layout.batch * p.layout.k.heads * plan.splits;
  p.last_writer_finishes = true;  // so that `convert` leaves dq alone
  take_dkv_partials(p, plan.splits, allocator);
  if (problem.needs(Feature::sinks)) plan_dsinks(p, sizes, allocator);
  if (problem.needs(Feature::sinks) || problem.needs(Feature::attn_bias)) {
    p.delta = take_delta(sizes, allocator);
  }
  if (p.layout.k.rows > kernel.tile_kv) {
    // The kernel's own head size could exceed that of the kernel which sets the workspace's bound.
    p.dq_acc.cols = ceil_div(problem.head_dim, kColsMultiple) * kColsMultiple;
    p.dq_acc.data = allocator.take<float>(p.dq_acc.floats());
  }
  plan_tile_lists(problem, kernel, false, allocator);
}

// For the kernels whose CTAs take one tile of keys at a time.
void plan_key_tiles(Problem<BackwardParams>& problem, Device const& device, Plan& plan,
                    WorkspaceAllocator& allocator) {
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
  BackwardCost const cost(problem, mean, kernel, workers.sm_count);
  bool const has_rounds = kernel.traits.has(Trait::rounds);
  Partials const partials = has_rounds ? Partials{} : cost.best_partials(kMaxPartialBytes);
  plan.splits = partials.splits;
  p.loop_splits = LoopSplits::of(layout.group, partials.splits);
  p.dq_acc.parts = partials.dq_parts;
  p.dq_parts_log2 = std::countr_zero(unsigned(partials.dq_parts));
  p.dq_order = choose_dq_order(problem, kernel, cost, plan.splits);
  bool const is_ordered = p.dq_order != DqOrder::atomic;

  bool const needs_queue = is_ordered || kernel.traits.has(Trait::work_list);
  plan_schedule(problem, kernel, workers, plan.splits, needs_queue, allocator);
  if (!merging_pays(p, cost)) p.schedule.merged_work_tiles = 0;
  if (is_ordered && knows_writers(problem, kernel) && partials.dq_parts == 1) {
    plan_dq_writers(p, mean, kernel, cost);
  } else if (is_ordered) {
    p.schedule.l2_swizzle_heads = cost.heads_for_gap(1, plan.splits);
  }
  if (problem.needs(Feature::sinks)) plan_dsinks(p, sizes, allocator);
  lay_out_workspace(p, sizes, plan, allocator);
  if (has_rounds) plan.workspace_bound += plan_rounds(p, device, allocator);
  plan.workspace_bound += plan_tile_lists(problem, kernel, is_ordered, allocator);
}

}  // namespace

Plan plan(Problem<BackwardParams>& problem, Device const& device, void* workspace) {
  Plan plan = start_plan(problem, device);
  WorkspaceAllocator allocator(workspace);
  if (ShortBackward const choice = choose_short_backward(problem, device, plan.family);
      choice.kernel) {
    plan_short(problem, choice, plan, allocator);
  } else {
    plan_key_tiles(problem, device, plan, allocator);
  }
  plan_dbias(problem, device, plan, allocator);
  plan.workspace_bound += max_dbias_bytes(problem.params);
  plan.workspace_bytes = allocator.bytes();
  return plan;
}

}  // namespace fae
