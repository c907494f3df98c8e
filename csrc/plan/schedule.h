// What the plans of both passes share: the family, and the order of the items.
#pragma once

#include <algorithm>
#include <type_traits>

#include "plan/error.h"
#include "plan/plan.h"
#include "plan/sm90_forward.h"
#include "plan/vt_cache.h"
#include "plan/workspace.h"

namespace fae {

inline int checked_count(double count, char const* what) {
  if (count <= kMaxRows) return int(count);
  fail(FAE_UNSUPPORTED, "This call has %.0f %s, more than the limit of %d. Split the batch.", count,
       what, kMaxRows);
}

// The problem's sizes as far as the host knows them.
struct Sizes {
  BatchLayout const& layout;
  bool packed;

  int mean_rows(SeqlenInfo const& seqlens) const {
    return packed ? seqlens.rows / std::max(layout.batch, 1) : seqlens.rows;
  }
  size_t all_rows(SeqlenInfo const& seqlens) const {
    return size_t(packed ? 1 : layout.batch) * seqlens.rows;
  }

  // For one head. Every packed sequence may end in a part tile.
  double most_tiles(SeqlenInfo const& seqlens, int tile_rows) const {
    if (!packed) return double(layout.batch) * ceil_div(seqlens.rows, tile_rows);
    return std::min<double>(seqlens.rows, double(seqlens.rows / tile_rows) + layout.batch);
  }
};

template <class Params>
Plan start_plan(Problem<Params>& problem, Device const& device) {
  fae_kernels const family = choose_family(device, problem.kernels);
  problem.params.use_pdl = family == FAE_KERNELS_SM90;
  problem.params.schedule.varlen = problem.varlen;
  return {.family = family, .splits = 1};
}

inline size_t queue_bytes(int sequences) {
  return sizeof(WorkQueue) + sizeof(QueuedSequence) * size_t(sequences);
}

inline int items_to_merge(ForwardParams const& p, Device const& device) {
  if (p.schedule.multicast) return p.window.hides_keys() ? device.sm_count : 0;
  bool const has_few_waves = p.schedule.max_work_tiles <= kFewWaves * device.sm_count;
  return (has_few_waves ? kFewWaves : 2) * device.sm_count;
}

// `needs_queue` asks for one even if every item has a block of its own, so that items start in the
// order of their indices.
template <class Params>
void plan_schedule(Problem<Params>& problem, Device const& device, int splits, bool needs_queue,
                   Plan const& plan, WorkspaceAllocator& carver) {
  Params& p = problem.params;
  BatchLayout const& layout = p.layout;
  Sizes const sizes = {layout, problem.packed};
  constexpr bool kOverKeys = std::is_same_v<Params, BackwardParams>;
  Schedule& schedule = p.schedule;
  schedule = {.is_backward = kOverKeys,
              .varlen = problem.varlen,
              .tile_rows = kOverKeys ? plan.kernel->tile_kv : plan.kernel->tile_q,
              .splits = splits,
              .l2_swizzle_heads = 1};
  if constexpr (!kOverKeys) {
    int const keys = p.is_cache ? layout.k.rows : sizes.mean_rows(layout.k);
    shape_forward_items(p, {0, {0, sizes.mean_rows(layout.q)}, {0, keys}}, *plan.kernel, device);
  }
  SeqlenInfo const& seqlens = kOverKeys ? layout.k : layout.q;
  double const tiles = sizes.most_tiles(seqlens, schedule.tile_rows);
  schedule.max_work_tiles =
      checked_count(tiles * (seqlens.heads >> schedule.packed_heads_log2) * splits, "tiles");
  schedule.ctas = std::min({schedule.max_work_tiles, device.sm_count, Schedule::kMaxCtas});
  schedule.merged_work_tiles = items_to_merge(p, device);
  if constexpr (!kOverKeys) {
    p.vt_cache = plan_vt_cache(p, *plan.kernel, device, carver);
    needs_queue |= p.vt_cache.are_used();
  }
  bool const is_persistent = plan.kernel->arch != Arch::sm80;
  needs_queue |= is_persistent && schedule.max_work_tiles > schedule.ctas;
  if (needs_queue || problem.varlen) {
    schedule.queue = reinterpret_cast<WorkQueue*>(
        carver.take<char>(queue_bytes(problem.varlen ? layout.batch : 0)));
  }
}

}  // namespace fae
