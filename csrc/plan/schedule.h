// What the plans of the forward and the backward pass share: the family, and the Schedule that the
// tile scheduler (common/schedule/tile_scheduler.h) follows on the device.
#pragma once

#include <algorithm>
#include <type_traits>

#include "plan/error.h"
#include "plan/plan.h"
#include "plan/sm90.h"

namespace fae {

// The kernels count in ints. The host counts in doubles, which cannot overflow, and checks here.
inline int checked_count(double count, char const* what) {
  if (count <= kMaxRows) return int(count);
  fail(FAE_UNSUPPORTED, "This call has %.0f %s, more than the limit of %d. Split the batch.", count,
       what, kMaxRows);
}

// The problem's sizes as far as the host knows them, which is without reading cu_seqlens.
struct Sizes {
  BatchLayout const& layout;
  bool has_cu_seqlens;

  int mean_rows(SeqlenInfo const& seqlens) const {
    return has_cu_seqlens ? seqlens.rows / std::max(layout.batch, 1) : seqlens.rows;
  }
  size_t all_rows(SeqlenInfo const& seqlens) const {
    return size_t(has_cu_seqlens ? 1 : layout.batch) * seqlens.rows;
  }

  // A bound on the tiles of one head. With cu_seqlens, every sequence may end in a partial tile.
  double max_tiles(SeqlenInfo const& seqlens, int tile_rows) const {
    if (!has_cu_seqlens) return double(layout.batch) * ceil_div(seqlens.rows, tile_rows);
    return std::min<double>(seqlens.rows, double(seqlens.rows / tile_rows) + layout.batch);
  }
};

template <class Params>
Plan start_plan(Problem<Params>& problem, Device const& device) {
  fae_kernels const family = choose_family(device, problem.kernels);
  problem.params.use_pdl = uses_pdl(family);
  problem.params.schedule.varlen = problem.needs(Feature::varlen);
  return {.family = family, .splits = 1};
}

inline size_t queue_bytes(int sequences) {
  return sizeof(WorkQueue) + sizeof(QueuedSequence) * size_t(sequences);
}

// How many work tiles at the end of the call are ordered longest first across heads. That balances
// the SMs' last waves, at some cost in L2 hits.
inline int work_tiles_to_merge(ForwardParams const& p, Device const& device) {
  if (p.schedule.multicast) return p.window.hides_keys() ? device.sm_count : 0;
  bool const has_few_waves = p.schedule.max_work_tiles <= kFewWaves * device.sm_count;
  return (has_few_waves ? kFewWaves : 2) * device.sm_count;
}

// Fills `problem.params.schedule`. `needs_queue` asks for a work queue even if every work tile has
// a CTA of its own, so that the work tiles start in the order of their indices. A forward call's
// `split_kv` must be planned already.
template <class Params>
void plan_schedule(Problem<Params>& problem, Kernel const& kernel, Device const& device, int splits,
                   bool needs_queue, WorkspaceAllocator& allocator, bool interleaves = false) {
  constexpr bool kIsBackward = std::is_same_v<Params, BackwardParams>;
  Params& p = problem.params;
  BatchLayout const& layout = p.layout;
  Sizes const sizes = {layout, problem.has_cu_seqlens};
  Schedule& schedule = p.schedule;
  schedule = {.is_backward = kIsBackward,
              .varlen = problem.needs(Feature::varlen),
              .tile_rows = kIsBackward ? kernel.tile_kv : kernel.tile_q,
              .splits = splits,
              .l2_swizzle_heads = 1};
  if constexpr (!kIsBackward) {
    int const keys = p.is_cache ? layout.k.rows : sizes.mean_rows(layout.k);
    Sequence const typical = {0, {0, sizes.mean_rows(layout.q)}, {0, keys}};
    pack_heads(schedule, layout, typical.q.len, kernel, interleaves, device);
    plan_multicast(p, typical, kernel, device);
  }
  SeqlenInfo seqlens = kIsBackward ? layout.k : layout.q;
  seqlens.rows *= schedule.interleaved_heads.value;
  int const heads = schedule.heads(layout) << schedule.cluster_spans_heads;
  int const cluster_tiles = 1 << schedule.cluster_spans_tiles;
  double work_tiles =
      sizes.max_tiles(seqlens, schedule.tile_rows * cluster_tiles) * cluster_tiles * heads * splits;
  if constexpr (!kIsBackward) {
    if (schedule.varlen && p.split_kv.is_on()) work_tiles += p.split_kv.max_added_work_tiles;
  }
  schedule.max_work_tiles = checked_count(work_tiles, "tiles");
  schedule.ctas = std::min({schedule.max_work_tiles, device.sm_count, Schedule::kMaxCtas});
  schedule.merged_work_tiles = work_tiles_to_merge(p, device);
  if constexpr (!kIsBackward) {
    p.vt_cache = plan_vt_cache(p, kernel, device, allocator);
    needs_queue |= p.vt_cache.are_used();
  }
  needs_queue |= kernel.traits.has(Trait::persistent) && schedule.max_work_tiles > schedule.ctas;
  if (needs_queue || schedule.varlen) {
    schedule.queue = reinterpret_cast<WorkQueue*>(
        allocator.take<char>(queue_bytes(schedule.varlen ? layout.batch : 0)));
  }
}

}  // namespace fae
