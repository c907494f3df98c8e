// What a CTA of the wide kernel works on: its query rows, and the KV tiles that it visits.
#pragma once

#include "common/attention/promotion.cuh"
#include "common/params/inference.h"

namespace fae::decode::wide {

struct Work {
  // Where rows are not packed, `group` is 1 and `packed.kv_head` is their one query head.
  PackedRows packed;
  FastDivmod group;
  int kv_head;
  Range keys;  // that any row sees

  // Rows past the work tile's end repeat its last row.
  FAE_DEVICE Query query(int row) const {
    return packed.query(min(row, packed.rows.size() - 1), group);
  }

  // Those of `count` rows from `first_row` on.
  FAE_DEVICE Range tokens(int first_row, int count) const {
    return {query(first_row).token, query(first_row + count - 1).token + 1};
  }
};

// Up to the next multiple of kPeriod.
template <int kPeriod>
FAE_DEVICE int steps_left(unsigned step) {
  return kPeriod - step % kPeriod;
}

// The classes below give the steps of the main loop, over tiles of kKeys. `at` must be called in
// rising order, so the loads run ahead on a copy. The online softmax starts anew in each segment
// (attention/split_rows.cuh).

// The tiles of one segment from first to last, which suits decode's prefetch.
class DecodeSteps {
 public:
  FAE_DEVICE explicit DecodeSteps(Range tiles) : first_(tiles.begin), count_(tiles.size()) {}

  FAE_DEVICE int count() const { return count_; }
  FAE_DEVICE TileStep at(int nth) const { return {.tile = first_ + nth, .is_seen = {true, true}}; }
  FAE_DEVICE int segment_end(int) const { return count_; }

 private:
  int first_;
  int count_;
};

// Consecutive tiles from last to first, the order in which splits are combined.
template <int kKeys>
class PrefillSteps {
 public:
  FAE_DEVICE PrefillSteps(SplitKv const& split_kv, Range tiles)
      : split_kv_(split_kv), last_(tiles.end - 1), count_(tiles.size()) {}

  FAE_DEVICE int count() const { return count_; }
  FAE_DEVICE TileStep at(int nth) const { return {.tile = last_ - nth, .is_seen = {true, true}}; }
  FAE_DEVICE int segment_end(int nth) const {
    return last_ + 1 - KeySegments(kKeys, split_kv_.is_batch_invariant).begin_at(last_ - nth);
  }

 private:
  SplitKv const& split_kv_;
  int last_;
  int count_;
};

// The tiles that an attn_mask leaves (schedule/tile_list.h).
template <int kKeys>
class ListedSteps {
 public:
  FAE_DEVICE ListedSteps(TileLists const& lists, WorkTile const& tile)
      : cursor_(lists.list(lists.index_of(tile))), count_(lists.steps[lists.index_of(tile)]) {}

  FAE_DEVICE int count() const { return count_; }
  FAE_DEVICE TileStep at(int nth) {
    cursor_.skip(nth - position_);
    position_ = nth;
    return cursor_.peek();
  }
  FAE_DEVICE int segment_end(int nth) const { return nth + steps_left<kSegmentTiles<kKeys>>(nth); }

 private:
  TileCursor cursor_;
  int position_ = 0;
  int count_;
};

}  // namespace fae::decode::wide
