// One tile of queries of one head, as the forward kernels' ItemFeed describes it to every role.
#pragma once

#include "async/tma.cuh"
#include "common/cache_rows.cuh"
#include "common/score.cuh"
#include "sm90/tile.cuh"

namespace fae::sm90 {

template <class Row>
struct ForwardItem {
  static constexpr int kMathGroups = Row::kTileQ / kGroupRows;
  static constexpr int kBatch = 4;
  // No later item of the schedule has more keys.
  static FAE_DEVICE bool is_short(Work const& work) { return work.sequence.k.len <= 256; }

  Work work;
  int kv_head;
  float slope;
  Range kv_tiles;             // every role walks them from last to first
  Range uncut[kMathGroups];   // those that a group need not mask
  Range steady[kMathGroups];  // those that are also unlikely to move its softmax reference

  FAE_DEVICE void describe(ForwardParams const& params, Work const& claimed) {
    work = claimed;
    kv_head = div_down(claimed.head, params.geometry.group);
    Mask const mask(params.window, claimed.sequence);
    int const first_row = claimed.tile * Row::kTileQ;
    Range const visible = mask.key_tiles(first_row, Row::kTileQ, Row::kTileKv).visible;
    // An item that sees no key takes one step, fully masked, so that no role has a special case.
    kv_tiles = {visible.begin, greater(visible.end, visible.begin + 1)};
#pragma unroll 1
    for (int group = 0; group < kMathGroups; ++group) {
      int const row = first_row + group * kGroupRows;
      steady[group] = uncut[group] = mask.key_tiles(row, kGroupRows, Row::kTileKv).uncut;
      if (Row::kPath == Path::general && params.score.slopes) {
        // Until the walk has passed the diagonal, ALiBi raises the scores with every tile.
        int const diagonal = div_down(greater(mask.position(row), 0), Row::kTileKv);
        steady[group].end = lesser(steady[group].end, diagonal);
      }
    }
    if constexpr (Row::kPath == Path::general) {
      slope = ScoreChange::slope_of(params.score, claimed.sequence.batch, claimed.head);
    }
  }

  FAE_DEVICE TileRows queries(int group) const {
    return {work.sequence.batch, work.sequence.q, work.head,
            work.tile * Row::kTileQ + group * kGroupRows};
  }

  FAE_DEVICE TileRows keys(int tile) const {
    return {work.sequence.batch, work.sequence.k, kv_head, tile * Row::kTileKv};
  }

  // In place of `keys`, for k or v in a cache.
  FAE_DEVICE CacheRows cached(ForwardParams const& params, Rows const& tensor,
                              PageTable const& table) const {
    Sequence const sequence = work.sequence;
    Range const seen =
        Mask(params.window, sequence).keys_of_any(work.tile * Row::kTileQ, Row::kTileQ);
    return {tensor, table, params.error_word, sequence, kv_head, seen};
  }
};

}  // namespace fae::sm90
