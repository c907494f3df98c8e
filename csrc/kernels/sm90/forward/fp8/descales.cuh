// The FP8 descales of a work tile. The K warp loads them from global memory, and passes them to the
// consumers in each stage of the k pipeline.
#pragma once

#include "kernels/sm90/forward/work_tile.cuh"

namespace fae::sm90 {

// The factors from stored values to true ones, for one consumer's queries and one KV tile.
struct alignas(8) TileDescales {
  float scores;  // q_descale * k_descale
  float values;  // v_descale
};

// A whole warp uses this. Each lane loads the descales of one of the next 32 KV tiles, and that of
// one consumer's queries.
template <class WorkInfo>
class DescaleLoader {
 public:
  FAE_DEVICE DescaleLoader(InferenceParams const& params, WorkInfo const& item)
      : params_(params), item_(item), q_descale_(look_up_queries(lane_index())) {}

  // Call this for each KV tile of the work tile, from the last to the first. It may read global
  // memory, so call it well before `write`.
  FAE_DEVICE void advance_to(int tile) {
    source_lane_ = (source_lane_ + 1) % 32u;
    if (source_lane_ == 0) lane_descales_ = look_up_tile(tile - lane_index());
  }

  FAE_DEVICE void write(TileDescales (&by_consumer)[WorkInfo::kConsumers]) const {
    TileDescales const descales = {
        q_descale_ * __shfl_sync(kWholeWarp, lane_descales_.scores, source_lane_),
        __shfl_sync(kWholeWarp, lane_descales_.values, source_lane_)};
    if (lane_index() < WorkInfo::kConsumers) by_consumer[lane_index()] = descales;
  }

 private:
  FAE_DEVICE float look_up_queries(int consumer) const {
    if (consumer >= WorkInfo::kConsumers) return 1.f;
    TileRows const rows = item_.queries(consumer);
    return rows.first_row < rows.span.len ? look_up(params_.q_descale, rows) : 1.f;
  }

  FAE_DEVICE TileDescales look_up_tile(int tile) const {
    TileRows const rows = item_.keys(tile);
    // A work tile without keys still has one KV tile, which may have no descales.
    if (tile < item_.kv_tiles.last() || rows.first_row >= rows.span.len) return {1.f, 1.f};
    return {look_up(params_.k_descale, rows), look_up(params_.v_descale, rows)};
  }

  FAE_DEVICE float look_up(Descale const& descale, TileRows rows) const {
    return descale.at(rows.batch, rows.head, rows.first_row, params_.error_word);
  }

  InferenceParams const& params_;
  WorkInfo const& item_;
  float q_descale_;
  TileDescales lane_descales_;
  int source_lane_ = -1;  // the lane that holds the current tile's descales
};

}  // namespace fae::sm90
