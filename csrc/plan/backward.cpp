// The plan of a backward call.
#include <algorithm>

#include "common/schedule/backward_work.h"
#include "plan/backward_cost.h"
#include "plan/schedule.h"

namespace fae {
namespace {

// The most that the fp32 parts of dk and dv may take. A call that would need more has enough key
// tiles to fill the GPU without splitting them.
constexpr size_t kMaxSplitBytes = size_t(48) << 20;
constexpr int kMaxSplits = 32;

Accumulator accumulator_for(Sizes const& sizes, SeqlenInfo const& seqlens, int cols,
                            bool lane_major) {
  constexpr int kSlabRows = Accumulator::kSlabRows;
  int const slabs_each = sizes.packed ? 1 : ceil_div(seqlens.rows, kSlabRows);
  double const slabs =
      double(sizes.layout.batch) * slabs_each + (sizes.packed ? seqlens.rows / kSlabRows : 0);
  checked_count(slabs * seqlens.heads, "groups of 16 rows");
  return {.parts = 1,
          .heads = seqlens.heads,
          .slabs = int(std::min<double>(slabs, kMaxRows)),
          .slabs_each = slabs_each,
          .cols = cols,
          .lane_major = lane_major};
}

DqOrder choose_dq_order(Problem<BackwardParams> const& problem, Kernel const& kernel, int splits) {
  if (problem.deterministic) return DqOrder::deterministic;
  // Letting the first key tile lead saves zeroing dq_acc: 5 to 8% of the pass at N=512 (H200). For
  // a small one that is cheaper than the wait, and split walks reach a tile at very different
  // times.
  constexpr int64_t kWorthwhileFloats = 2 << 20;
  bool const pays = splits == 1 && problem.params.dq_acc.floats() >= kWorthwhileFloats;
  bool const never_waits = problem.params.layout.k.rows <= kernel.tile_kv;
  return kernel.arch == Arch::sm90 && (pays || never_waits) ? DqOrder::first_stores
                                                            : DqOrder::atomic;
}

// Letting the last key tile finish dq saves a pass over dq_acc: a tenth of the time at N=512
// (H200). But every turn must then be counted, which costs as much as that pass from N=4096 on. And
// walks that could alternate lose that, which costs as much from N=2048 on.
bool finishing_pays(BackwardParams const& p, Sequence const& mean, bool may_alternate) {
  int const most_keys = may_alternate ? 2048 : 4096;
  return p.dq_order == DqOrder::deterministic ||
         Mask(p.window, mean).keys_of(mean.q.len - 1).size() <= most_keys;
}

// How long after one key tile the next should start. A longer gap holds more heads in L2: 6 steps
// cost 3% at N=4096 (H200). But items of unequal length start in bursts, a wait weighs more in a
// short walk, and in a fixed order the waits add up.
int gap_steps(BackwardParams const& p, BackwardLoad const& load) {
  if (!p.last_writer_finishes) return 1;
  bool const is_uneven = p.schedule.varlen || load.walks_shorten();
  if (p.dq_order == DqOrder::deterministic) return is_uneven ? 3 : 2;
  return is_uneven || load.walks_are_short() ? 2 : 1;
}

// Each set of heads fills the blocks twice, and the second round walks the other way. Long causal
// walks then stay together: with groups of 4 at N=8192, that is 8% faster (H200).
void alternate_walks(BackwardParams& p) {
  Schedule& schedule = p.schedule;
  int const tiles = ceil_div(p.layout.k.rows, schedule.tile_rows);
  p.loops_alternate = true;
  schedule.l2_swizzle_heads = std::max(2 * schedule.ctas / tiles, 1);
  schedule.merged_work_tiles = schedule.l2_swizzle_heads * tiles;
}

void shape_accumulators(BackwardParams& p, Sizes const& sizes, Kernel const& kernel) {
  p.dq_acc = accumulator_for(sizes, p.layout.q, kernel.head_dim, kernel.arch == Arch::sm90);
  p.dk_acc = accumulator_for(sizes, p.layout.k, kernel.head_dim, true);
  p.dv_acc = accumulator_for(sizes, p.layout.k, kernel.head_dim_v, true);
}

// Of one part of dk and one of dv, and of all that a call may have.
size_t part_bytes(BackwardParams const& p) {
  return sizeof(float) * (p.dk_acc.floats() + p.dv_acc.floats());
}
size_t most_split_bytes(BackwardParams const& p) {
  return std::min(kMaxSplitBytes, kMaxSplits * part_bytes(p));
}

// What the first and the last key tile do at dq, and the order of the items that suits it.
void plan_turns(BackwardParams& p, Kernel const& kernel, Sequence const& mean,
                BackwardLoad const& load) {
  p.first_writer_stores = kernel.arch == Arch::sm90;
  bool const may_alternate =
      p.first_writer_stores && load.walks_shorten() && !p.schedule.varlen && p.schedule.splits == 1;
  p.last_writer_finishes = p.first_writer_stores && finishing_pays(p, mean, may_alternate);
  if (may_alternate && !p.last_writer_finishes) {
    alternate_walks(p);
  } else {
    p.schedule.l2_swizzle_heads = load.heads_between_turns(gap_steps(p, load));
  }
}

void lay_out_workspace(BackwardParams& p, Sizes const& sizes, Plan& plan,
                       WorkspaceAllocator& carver) {
  SeqlenInfo const& queries = p.layout.q;
  p.delta = {carver.take<float>(sizes.all_rows(queries) * queries.heads),
             {sizes.packed ? 0 : int64_t(queries.heads) * queries.rows, queries.rows, 1}};
  p.dq_acc.data = carver.take<float>(p.dq_acc.floats());
  size_t const counters = p.dq_acc.slab_index(queries.heads, 0) * p.kSemaphoresPerTile;
  // A smaller call may split more or less, and so need parts, counters and a queue that this lacks.
  // A part of a key tile takes over 64 times the room of its item.
  size_t const most_list_bytes =
      sizeof(BackwardWork) * (p.schedule.max_work_tiles / plan.splits + 1) +
      most_split_bytes(p) / 64;
  plan.workspace_bound = carver.bytes() + most_split_bytes(p) + most_list_bytes +
                         sizeof(int) * counters + 4 * WorkspaceAllocator::kAlignment;
  if (plan.kernel->arch == Arch::sm90) {
    p.work_list = {carver.take<BackwardWork>(p.schedule.max_work_tiles + 1), plan.kernel->tile_q};
  }
  if (p.dq_order != DqOrder::atomic) p.dq_semaphores = carver.take<int>(counters);
  if (plan.splits > 1) {
    p.dk_acc.parts = p.dv_acc.parts = plan.splits;
    p.dk_acc.data = carver.take<float>(p.dk_acc.floats());
    p.dv_acc.data = carver.take<float>(p.dv_acc.floats());
  }
  plan.workspace_bytes = carver.bytes();
}

}  // namespace

Plan plan(Problem<BackwardParams>& problem, Device const& device, void* workspace) {
  Plan plan = start_plan(problem, device);
  BackwardParams& p = problem.params;
  BatchLayout const& layout = p.layout;
  Sizes const sizes = {layout, problem.packed};
  Sequence const mean = {0, {0, sizes.mean_rows(layout.q)}, {0, sizes.mean_rows(layout.k)}};
  Kernel const& kernel = choose_kernel(
      device, plan.family,
      {Pass::backward, p.dtype, problem.path, problem.head_dim, problem.head_dim_v, mean.q.len});
  plan.kernel = &kernel;
  shape_accumulators(p, sizes, kernel);

  // To the schedule a pair of blocks is one, on a GPU of half the size.
  bool const in_pairs = kernel.arch == Arch::sm90 && needs_two_ctas(kernel.head_dim);
  Device workers = device;
  if (in_pairs) workers.sm_count = std::max(device.sm_count / 2, 1);
  BackwardLoad const load(layout, mean, p.window, kernel, workers.sm_count);
  plan.splits = load.best_splits(most_split_bytes(p) / std::max<size_t>(part_bytes(p), 1));
  p.dq_order = choose_dq_order(problem, kernel, plan.splits);
  bool const takes_turns = p.dq_order != DqOrder::atomic;

  WorkspaceAllocator carver(workspace);
  plan_schedule(problem, workers, plan.splits, takes_turns || kernel.arch == Arch::sm90, plan,
                carver);
  if (takes_turns) plan_turns(p, kernel, mean, load);
  lay_out_workspace(p, sizes, plan, carver);
  return plan;
}

}  // namespace fae
