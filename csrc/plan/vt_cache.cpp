#include "plan/vt_cache.h"

#include <algorithm>

namespace fae {
namespace {

// A call that would need more goes without, so that the workspace stays bounded.
constexpr size_t kMaxTileBytes = size_t(48) << 20;
constexpr int kMaxSlots = 256;

// The host must know how many tiles and items each head has.
bool may_use_slots(InferenceParams const& p) {
  return p.e4m3_inputs == 3 && !p.is_cache && !p.schedule.ragged;
}

// They gain up to 7%, but lose with 4 reads of each tile, or 32 steps for each block (H200).
bool slots_pay(InferenceParams const& p, Kernel const& kernel, Device const& device) {
  constexpr int kLeastReadsPerTile = 6;
  constexpr int kLeastStepsPerBlock = 64;
  Geometry const& g = p.geometry;
  Mask const mask(p.window, {0, {0, g.q.rows}, {0, g.k.rows}});
  int const mean_keys = mask.keys_of(g.q.rows / 2).size();
  double const steps = double(p.schedule.max_items) * div_up(mean_keys, kernel.tile_kv);
  double const tiles = double(g.batch) * g.k.heads * div_up(g.k.rows, kernel.tile_kv);
  bool const strips_fit_an_int = tiles <= kMaxRows / 4;
  return strips_fit_an_int && steps >= kLeastReadsPerTile * tiles &&
         steps >= kLeastStepsPerBlock * device.sm_count;
}

// The heads that the schedule merges must all fit, or the kernel would hang. The others are for
// items that still run, and for the head that is being written.
int count_slots(InferenceParams const& p, int items_each) {
  Schedule const& schedule = p.schedule;
  int const items = (schedule.merged_items << schedule.paired) + 2 * schedule.blocks;
  return std::min(p.geometry.batch * p.geometry.k.heads, div_up(items, items_each) + 1);
}

void take_counters(ValueSlots& slots, Carver& carver) {
  slots.next_strip = carver.take<int>(1);
  slots.progress = carver.take<ValueSlots::Progress>(slots.count);
}

}  // namespace

ValueSlots plan_value_slots(InferenceParams const& p, Kernel const& kernel, Device const& device,
                            Carver& carver) {
  if (kernel.pass != Pass::fp8 || !may_use_slots(p) || !slots_pay(p, kernel, device)) return {};
  Geometry const& g = p.geometry;
  ValueSlots slots = {.tiles_each = div_up(g.k.rows, kernel.tile_kv),
                      .items_each = div_up(g.q.rows, kernel.tile_q) * g.group};
  slots.count = count_slots(p, slots.items_each);
  size_t const bytes = size_t(slots.count) * slots.tiles_each * kernel.tile_kv * kernel.head_dim_v;
  if (bytes > kMaxTileBytes || slots.count > kMaxSlots) return {};
  slots.tiles = carver.take<uint16_t>(bytes / 2);
  take_counters(slots, carver);
  return slots;
}

size_t most_value_slot_bytes(InferenceParams const& p) {
  if (!may_use_slots(p)) return 0;
  Carver carver(nullptr);
  ValueSlots slots = {.count = kMaxSlots};
  take_counters(slots, carver);
  return kMaxTileBytes + carver.bytes();
}

}  // namespace fae
