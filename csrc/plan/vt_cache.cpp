#include "plan/vt_cache.h"

#include <algorithm>

namespace fae {
namespace {

// A call that would need more goes without, so that the workspace stays bounded.
constexpr size_t kMaxTileBytes = size_t(48) << 20;
constexpr int kMaxSlots = 256;

// The host must know how many tiles and items each head has.
bool may_use_slots(InferenceParams const& p) {
  return p.fp8_inputs == Fp8Inputs::qkv && !p.is_cache && !p.schedule.varlen;
}

// They gain up to 7%, but lose with 4 reads of each tile, or 32 steps for each block (H200).
bool slots_pay(InferenceParams const& p, Kernel const& kernel, Device const& device) {
  constexpr int kLeastReadsPerTile = 6;
  constexpr int kLeastStepsPerBlock = 64;
  BatchLayout const& layout = p.layout;
  Mask const mask(p.window, {0, {0, layout.q.rows}, {0, layout.k.rows}});
  int const mean_keys = mask.keys_of(layout.q.rows / 2).size();
  double const steps = double(p.schedule.max_work_tiles) * ceil_div(mean_keys, kernel.tile_kv);
  double const tiles =
      double(layout.batch) * layout.k.heads * ceil_div(layout.k.rows, kernel.tile_kv);
  bool const strips_fit_an_int = tiles <= kMaxRows / 4;
  return strips_fit_an_int && steps >= kLeastReadsPerTile * tiles &&
         steps >= kLeastStepsPerBlock * device.sm_count;
}

// The heads that the schedule merges must all fit, or the kernel would hang. The others are for
// items that still run, and for the head that is being written.
int count_slots(InferenceParams const& p, int work_tiles_each) {
  Schedule const& schedule = p.schedule;
  int const items = (schedule.merged_work_tiles << schedule.multicast) + 2 * schedule.ctas;
  return std::min(p.layout.batch * p.layout.k.heads, ceil_div(items, work_tiles_each) + 1);
}

void take_counters(VtCache& slots, WorkspaceAllocator& carver) {
  slots.next_chunk = carver.take<int>(1);
  slots.progress = carver.take<VtCache::Progress>(slots.count);
}

}  // namespace

VtCache plan_vt_cache(InferenceParams const& p, Kernel const& kernel, Device const& device,
                      WorkspaceAllocator& carver) {
  if (kernel.pass != Pass::fp8 || !may_use_slots(p) || !slots_pay(p, kernel, device)) return {};
  BatchLayout const& layout = p.layout;
  VtCache slots = {.tiles_each = ceil_div(layout.k.rows, kernel.tile_kv),
                   .work_tiles_each = ceil_div(layout.q.rows, kernel.tile_q) * layout.group};
  slots.count = count_slots(p, slots.work_tiles_each);
  size_t const bytes = size_t(slots.count) * slots.tiles_each * kernel.tile_kv * kernel.head_dim_v;
  if (bytes > kMaxTileBytes || slots.count > kMaxSlots) return {};
  slots.tiles = carver.take<uint16_t>(bytes / 2);
  take_counters(slots, carver);
  return slots;
}

size_t max_vt_cache_bytes(InferenceParams const& p) {
  if (!may_use_slots(p)) return 0;
  WorkspaceAllocator carver(nullptr);
  VtCache slots = {.count = kMaxSlots};
  take_counters(slots, carver);
  return kMaxTileBytes + carver.bytes();
}

}  // namespace fae
