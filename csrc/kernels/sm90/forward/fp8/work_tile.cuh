// Looking up the descales of an item's tiles, for the math groups to find beside K.
#pragma once

#include "kernels/sm90/forward/work_tile.cuh"

namespace fae::sm90 {

// From the stored values to the true ones, for a group's queries and one tile of keys.
struct alignas(8) TileDescales {
  float scores;
  float values;
};

// By a whole warp. Each lane looks up one of the next 32 tiles, and the queries of one math group.
template <class WorkInfo>
class DescaleWalk {
 public:
  FAE_DEVICE DescaleWalk(InferenceParams const& params, WorkInfo const& item)
      : params_(params), item_(item), of_queries_(look_up_queries(lane_index())) {}

  // For each of the item's tiles, from the last to the first. It may read global memory, so call it
  // well before `write`.
  FAE_DEVICE void go_to(int tile) {
    holder_ = (holder_ + 1) % 32u;
    if (holder_ == 0) mine_ = look_up_tile(tile - lane_index());
  }

  FAE_DEVICE void write(TileDescales (&of_groups)[WorkInfo::kConsumers]) const {
    TileDescales const descales = {of_queries_ * __shfl_sync(kWholeWarp, mine_.scores, holder_),
                                   __shfl_sync(kWholeWarp, mine_.values, holder_)};
    if (lane_index() < WorkInfo::kConsumers) of_groups[lane_index()] = descales;
  }

 private:
  FAE_DEVICE float look_up_queries(int group) const {
    if (group >= WorkInfo::kConsumers) return 1.f;
    TileRows const rows = item_.queries(group);
    return rows.first_row < rows.span.len ? look_up(params_.q_descale, rows) : 1.f;
  }

  FAE_DEVICE TileDescales look_up_tile(int tile) const {
    TileRows const rows = item_.keys(tile);
    // The one tile of an item without keys may have no descales.
    if (tile < item_.kv_tiles.begin || rows.first_row >= rows.span.len) return {1.f, 1.f};
    return {look_up(params_.k_descale, rows), look_up(params_.v_descale, rows)};
  }

  FAE_DEVICE float look_up(Descale const& descale, TileRows rows) const {
    return descale.at(rows.batch, rows.head, rows.first_row, params_.error_word);
  }

  InferenceParams const& params_;
  WorkInfo const& item_;
  float of_queries_;
  TileDescales mine_;
  int holder_ = -1;  // the lane that has the tile's
};

}  // namespace fae::sm90
