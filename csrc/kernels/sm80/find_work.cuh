// The work tile of an sm80 forward or backward CTA.
#pragma once

#include "common/params/forward.h"

namespace fae::sm80 {

// Whether the kernel is only for sequences of one tile.
template <class Cfg>
inline constexpr bool kIsShort = Cfg::kMaxRows > 0;

// The grid of a varlen batch is only a bound, so a CTA may have no work.
template <class Cfg>
FAE_DEVICE bool has_work(ForwardParams const& params, int index) {
  return kIsShort<Cfg> || index < params.schedule.work_tiles(params.layout);
}

template <class Cfg>
FAE_DEVICE SplitWorkTile find_work(ForwardParams const& params, int index) {
  static_assert(Cfg::kMaxRows <= min(Cfg::kTileQ, Cfg::kTileKv));
  if (kIsShort<Cfg>) return {params.schedule.work_in_plain_order(params.layout, index)};
  if (Cfg::kListsTiles) return {params.tile_lists.work(params.schedule, params.layout, index)};
  return params.schedule.work(params.layout, index);
}

}  // namespace fae::sm80
