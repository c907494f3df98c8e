// How the key tiles of the sm90 backward kernels order their writes to a tile of dQ. In an order,
// the first writer can store rather than add, and the last can write dq itself; but each must wait
// on the tile's semaphore.
#include <algorithm>

#include "plan/sm90.h"

namespace fae {
namespace {

// Letting the last writer finish dq saves a pass over dq_acc: a tenth of the time at N=512 (H200).
// But every writer must then be counted on the semaphore, which costs as much as that pass from
// N=4096 on. And main loops that could alternate their direction lose that, which costs as much
// from N=2048 on.
bool finishing_pays(BackwardParams const& p, Sequence const& mean, bool may_alternate) {
  int const max_keys = may_alternate ? 2048 : 4096;
  return p.dq_order == DqOrder::deterministic ||
         Mask(p.window, mean).keys_of(mean.q.len - 1).size() <= max_keys;
}

// How many main-loop steps after one key tile the next should start. A longer gap holds more heads
// in L2 at once: 6 steps cost 3% at N=4096 (H200). But work tiles of unequal length start in
// bursts, a wait weighs more in a short loop, and in the deterministic order the waits add up.
int gap_steps(BackwardParams const& p, BackwardCost const& cost) {
  if (!p.last_writer_finishes) return 1;
  bool const is_uneven = p.schedule.varlen || cost.loops_shorten();
  if (p.dq_order == DqOrder::deterministic) return is_uneven ? 3 : 2;
  return is_uneven || cost.loops_are_short(p.schedule.splits) ? 2 : 1;
}

// Each set of heads makes two waves, and the main loops of the second run the other way (see
// BackwardLoop). Long causal loops then stay together and share Q and dO in L2: with groups of 4 at
// N=8192, that is 8% faster (H200).
void alternate_loops(BackwardParams& p) {
  Schedule& schedule = p.schedule;
  int const per_head = ceil_div(p.layout.k.rows, schedule.tile_rows) * schedule.splits;
  p.loops_alternate = true;
  schedule.l2_swizzle_heads = std::max(2 * schedule.ctas / per_head, 1);
  schedule.merged_work_tiles = schedule.l2_swizzle_heads * per_head;
}

}  // namespace

// Letting the first writer store saves zeroing dq_acc: 5 to 8% of the pass at N=512 (H200). But
// zeroing a small dq_acc is cheaper than the wait for that writer, and splits that do not align
// reach a dQ tile at very different times. Nor does it pay if many equal main loops start
// together, and so all keep the first writer's pace: with 32 of them at head size 72, in a call of
// two waves, atomic additions are 12% faster, and 34% faster than with a last writer too.
bool first_store_pays(BackwardParams const& p, Kernel const& kernel, BackwardCost const& cost,
                      int splits) {
  constexpr int64_t kWorthwhileFloats = 2 << 20;
  constexpr int kFewWriters = 16;
  bool const never_waits = p.layout.k.rows <= kernel.tile_kv;
  bool const start_together =
      cost.loops_are_equal() && cost.has_few_waves(splits) && cost.writers() > kFewWriters;
  return never_waits ||
         (cost.splits_align(splits) && !start_together && p.dq_acc.floats() >= kWorthwhileFloats);
}

void plan_dq_writers(BackwardParams& p, Sequence const& mean, Kernel const& kernel,
                     BackwardCost const& cost) {
  bool const may_alternate =
      cost.loops_shorten() && !p.schedule.varlen && !kernel.traits.has(Trait::tile_lists);
  p.first_writer_stores = true;
  p.last_writer_finishes = finishing_pays(p, mean, may_alternate);
  if (may_alternate && !p.last_writer_finishes) {
    alternate_loops(p);
  } else {
    p.schedule.l2_swizzle_heads = cost.heads_for_gap(gap_steps(p, cost), p.schedule.splits);
  }
}

}  // namespace fae
