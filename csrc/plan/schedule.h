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
  Geometry const& g;
  bool packed;

  int mean_rows(Side const& side) const {
    return packed ? side.rows / std::max(g.batch, 1) : side.rows;
  }
  size_t all_rows(Side const& side) const { return size_t(packed ? 1 : g.batch) * side.rows; }

  // For one head. Every packed sequence may end in a part tile.
  double most_tiles(Side const& side, int tile_rows) const {
    if (!packed) return double(g.batch) * div_up(side.rows, tile_rows);
    return std::min<double>(side.rows, double(side.rows / tile_rows) + g.batch);
  }
};

template <class Params>
Plan start_plan(Problem<Params>& problem, Device const& device) {
  fae_kernels const family = choose_family(device, problem.kernels);
  problem.params.overlap_launches = family == FAE_KERNELS_SM90;
  problem.params.schedule.ragged = problem.ragged;
  return {.family = family, .splits = 1};
}

inline size_t queue_bytes(int sequences) {
  return sizeof(WorkQueue) + sizeof(QueuedSequence) * size_t(sequences);
}

inline int items_to_merge(ForwardParams const& p, Device const& device) {
  if (p.schedule.paired) return p.window.hides_keys() ? device.sm_count : 0;
  bool const has_few_rounds = p.schedule.max_items <= kFewRounds * device.sm_count;
  return (has_few_rounds ? kFewRounds : 2) * device.sm_count;
}

// `needs_queue` asks for one even if every item has a block of its own, so that items start in the
// order of their indices.
template <class Params>
void plan_schedule(Problem<Params>& problem, Device const& device, int splits, bool needs_queue,
                   Plan const& plan, Carver& carver) {
  Params& p = problem.params;
  Geometry const& g = p.geometry;
  Sizes const sizes = {g, problem.packed};
  constexpr bool kOverKeys = std::is_same_v<Params, BackwardParams>;
  Schedule& schedule = p.schedule;
  schedule = {.over_keys = kOverKeys,
              .ragged = problem.ragged,
              .tile_rows = kOverKeys ? plan.kernel->tile_kv : plan.kernel->tile_q,
              .splits = splits,
              .heads_together = 1};
  if constexpr (!kOverKeys) {
    int const keys = p.is_cache ? g.k.rows : sizes.mean_rows(g.k);
    shape_forward_items(p, {0, {0, sizes.mean_rows(g.q)}, {0, keys}}, *plan.kernel, device);
  }
  Side const& side = kOverKeys ? g.k : g.q;
  double const tiles = sizes.most_tiles(side, schedule.tile_rows);
  schedule.max_items =
      checked_count(tiles * (side.heads >> schedule.abreast_log2) * splits, "tiles");
  schedule.blocks = std::min({schedule.max_items, device.sm_count, Schedule::kMostBlocks});
  schedule.merged_items = items_to_merge(p, device);
  if constexpr (!kOverKeys) {
    p.value_slots = plan_value_slots(p, *plan.kernel, device, carver);
    needs_queue |= p.value_slots.are_used();
  }
  bool const is_persistent = plan.kernel->arch != Arch::sm80;
  needs_queue |= is_persistent && schedule.max_items > schedule.blocks;
  if (needs_queue || problem.ragged) {
    schedule.queue =
        reinterpret_cast<WorkQueue*>(carver.take<char>(queue_bytes(problem.ragged ? g.batch : 0)));
  }
}

}  // namespace fae
