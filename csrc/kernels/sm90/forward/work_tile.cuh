// One tile of queries, as the forward kernels' ItemFeed describes it to every role. The math groups
// take 64 rows each: one after the other, or the same of several heads (Schedule::abreast_log2).
#pragma once

#include "common/attention/paged_rows.cuh"
#include "common/attention/score_mod.cuh"
#include "common/params/inference.h"
#include "common/pipeline/multicast.cuh"
#include "common/pipeline/pipeline.cuh"
#include "common/util/launch.cuh"
#include "kernels/sm90/smem_tile.cuh"

namespace fae::sm90 {

// A block of the 16-bit or the e4m3 forward kernel: a warpgroup that copies, and a math group for
// each 64 rows of a tile.
template <class Row>
struct ForwardRoles {
  static constexpr int kMathGroups = Row::kTileQ / kGroupRows;
  static constexpr int kMathWarps = kMathGroups * kGroupWarps;
  static constexpr int kThreads = (1 + kMathGroups) * kGroupThreads;
  // Of each thread.
  static constexpr int kCopyRegisters = kMathGroups == 2 ? 40 : 32;
  static constexpr int kMathRegisters = kMathGroups == 2 ? 232 : kMathGroups == 3 ? 160 : 112;
};

template <class Block>
LaunchShape launch_shape_of(ForwardParams const& params) {
  return {.blocks = dim3(params.schedule.blocks),
          .threads = Block::kThreads,
          .smem_bytes = sizeof(typename Block::Shared),
          .cluster_blocks = params.schedule.paired ? 2 : 1,
          .overlap = params.overlap_launches};
}

// The 16 queries of one math warp.
struct WarpRows {
  Work work;  // with the warp's own head
  int first_row;
  float slope;
};

template <class Row>
struct ForwardItem {
  static constexpr int kMathGroups = ForwardRoles<Row>::kMathGroups;
  static constexpr int kLanes = 4;  // that describe it together, and divide the groups among them
  static constexpr int kBatch = 4;

  // No later item of the schedule has more keys. With more than these, a block's batch would find
  // its K and V gone from L2.
  static FAE_DEVICE bool is_short(Work const& work) {
    constexpr int kKeys = Row::kPass == Pass::fp8 ? 256 : lesser(512, (64 << 10) / Row::kHeadDim);
    return work.sequence.k.len <= kKeys;
  }

  Work work;
  int kv_head;
  Range kv_tiles;  // every role walks them from last to first

  // Of each math group.
  int heads[kMathGroups];
  int first_rows[kMathGroups];
  float slopes[kMathGroups];
  Range keys_of_any[kMathGroups];  // that any of its rows sees; empty only if it has no rows
  Range keys_of_all[kMathGroups];  // that all of them see
  Range uncut[kMathGroups];        // the tiles that it need not mask
  Range steady[kMathGroups];       // those that are also unlikely to move its softmax reference

  FAE_DEVICE void describe(ForwardParams const& params, Work const& claimed) {
    Schedule const& schedule = params.schedule;
    work = claimed;
    kv_head = div_down(claimed.head, params.geometry.group);
    Mask const mask(params.window, claimed.sequence);
    // Two blocks that share their loads walk the keys of both their tiles.
    int const tiles = schedule.pairs_tiles ? 2 : 1;
    int const shared_row = (claimed.tile & -tiles) * schedule.tile_rows;
    Range const visible =
        mask.key_tiles(shared_row, tiles * schedule.tile_rows, Row::kTileKv).visible;
    // An item that sees no key takes one step, fully masked, so that no role has a special case.
    kv_tiles = {visible.begin, greater(visible.end, visible.begin + 1)};
#pragma unroll 1
    for (int group = lane_index() % kLanes; group < kMathGroups; group += kLanes) {
      heads[group] = claimed.head + (group & ((1 << schedule.abreast_log2) - 1));
      first_rows[group] =
          claimed.tile * schedule.tile_rows + (group >> schedule.abreast_log2) * kGroupRows;
      describe_keys(params, mask, group);
    }
  }

  // `warp` counts the math warps.
  FAE_DEVICE WarpRows rows_of(int warp) const {
    int const group = div_down(warp, kGroupWarps);
    return {{work.sequence, heads[group]},
            first_rows[group] + 16 * (warp - group * kGroupWarps),
            slopes[group]};
  }

  FAE_DEVICE TileRows queries(int group) const {
    return {work.sequence.batch, work.sequence.q, heads[group], first_rows[group]};
  }

  FAE_DEVICE TileRows keys(int tile) const {
    return {work.sequence.batch, work.sequence.k, kv_head, tile * Row::kTileKv};
  }

  // In place of `keys`, for a cache.
  FAE_DEVICE CacheRows cached(InferenceParams const& params, Kv which) const {
    Rows const& tensor = which == Kv::keys ? params.k : params.v;
    PageTable const& table = which == Kv::keys ? params.k_pages : params.v_pages;
    Sequence const sequence = work.sequence;
    Range const seen =
        Mask(params.window, sequence).keys_of_any(first_rows[0], params.schedule.tile_rows);
    return {tensor, table, params.error_word, sequence, kv_head, seen};
  }

 private:
  FAE_DEVICE void describe_keys(ForwardParams const& params, Mask const& mask, int group) {
    int const row = first_rows[group];
    TileRanges keys = mask.key_tiles(row, kGroupRows, 1);
    if (keys.visible.empty()) keys.visible = Range{0, 1}.shifted(kv_tiles.begin * Row::kTileKv);
    if (row >= work.sequence.q.len) keys = {};
    keys_of_any[group] = keys.visible;
    keys_of_all[group] = keys.uncut;
    Range tiles = {div_up(keys.uncut.begin, Row::kTileKv), div_down(keys.uncut.end, Row::kTileKv)};
    uncut[group] = tiles;
    // The first tile that the group sees sets its references.
    tiles.end = lesser(tiles.end, div_up(keys.visible.end, Row::kTileKv) - 1);
    if constexpr (Row::kPath == Path::general) {
      slopes[group] = ScoreChange::slope_of(params.score, work.sequence.batch, heads[group]);
      // Until the walk has passed the diagonal, ALiBi raises the scores with every tile.
      int const diagonal = div_down(greater(mask.position(row), 0), Row::kTileKv);
      if (params.score.slopes) tiles.end = lesser(tiles.end, diagonal);
    }
    steady[group] = tiles;
  }
};

}  // namespace fae::sm90
