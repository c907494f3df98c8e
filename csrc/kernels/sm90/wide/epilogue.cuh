// What both consumers of the wide kernel do around their main loops: they take a work tile's KV
// tiles in segments (schedule/split_kv.h), combine those, and store their columns of the result.
#pragma once

#include "common/attention/split_rows.cuh"
#include "kernels/sm90/store_rows.cuh"
#include "kernels/sm90/wide/mma.cuh"

namespace fae::sm90::wide {

using EarlierSegments = CombinedSegments<2 * OutHalf::kSize>;

// The segments of a work tile, from the last to the first. Most work tiles have only one.
class Segments {
 public:
  FAE_DEVICE Segments(InferenceParams const& params, WorkInfo const& info, EarlierSegments& earlier)
      : params_(params), info_(info), earlier_(earlier), tiles_(tiles_before(info.kv_tiles.end)) {}

  FAE_DEVICE Range tiles() const { return tiles_; }
  FAE_DEVICE bool is_last() const { return uniform(tiles_.begin == info_.kv_tiles.begin); }

  // Takes the states of this segment, and returns those of all so far.
  FAE_DEVICE RowStates add_states(RowStates const& states) const {
    return are_combined() ? earlier_.add_states(states, params_.score, is_first()) : states;
  }

  // Takes this segment's O, after `add_states`. Returns whether another segment follows. If not,
  // `out` is that of the whole work tile.
  FAE_DEVICE bool add_out_and_advance(OutHalf& out) {
    if (__builtin_expect(!are_combined(), true)) return false;
    earlier_.add_out(out, params_.score, is_first());
    if (is_last()) {
      out = earlier_.out();
      return false;
    }
    tiles_ = tiles_before(tiles_.begin);
    return true;
  }

 private:
  FAE_DEVICE bool is_first() const { return uniform(tiles_.end == info_.kv_tiles.end); }

  FAE_DEVICE bool are_combined() const {
    int const partial = uniform(SplitRows::partial_of(params_.layout, info_.work));
    return !is_first() | !is_last() | SplitRows::combines_lone_segment(params_, partial);
  }

  FAE_DEVICE Range tiles_before(int end) const {
    KeySegments const segments(kKeys, params_.split_kv.is_batch_invariant);
    return uniform(Range{max(segments.begin_at(end - 1), info_.kv_tiles.begin), end});
  }

  InferenceParams const& params_;
  WorkInfo const& info_;
  EarlierSegments& earlier_;
  Range tiles_;
};

FAE_DEVICE SplitRows split_rows_of(InferenceParams const& params, WorkInfo const& info, int warp) {
  return {params, info.work, info.first_row(warp), SplitRows::partial_of(params.layout, info.work)};
}

// Stores a warp's rows of O, times their factors, to out or to a partial result.
template <DType kDType>
FAE_DEVICE void store_out(InferenceParams const& params, WorkInfo const& info, int warp,
                          int first_col, OutHalf const& out, RowPair factor, StoreStage<4>& stage) {
  SplitRows const rows = split_rows_of(params, info, warp);
  if (!uniform(rows.is_whole())) return rows.store_partial(out, factor, first_col);
  store_rows_at<kDType>(out, factor, stage, first_col, [&](int half) {
    int const row = TileCoord{info.first_row(warp), 0}.lane_row(half);
    uint16_t* const address = info.row_in(params.out, params.schedule, row);
    return RowInMemory{address, address ? params.out.cols : 0};
  });
}

}  // namespace fae::sm90::wide
