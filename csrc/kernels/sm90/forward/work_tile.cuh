// One tile of queries, as the forward kernels' WorkPipeline describes it to every role. The math
// groups take 64 rows each: one after the other, or the same of several heads
// (Schedule::packed_heads_log2).
#pragma once

#include "common/attention/paged_rows.cuh"
#include "common/attention/score_mod.cuh"
#include "common/params/inference.h"
#include "common/pipeline/multicast.cuh"
#include "common/pipeline/pipeline.cuh"
#include "common/problem/tile_iterator.h"
#include "common/util/launch.cuh"
#include "kernels/sm90/smem_tile.cuh"

namespace fae::sm90 {

// A block of the 16-bit or the e4m3 forward kernel: a warpgroup that copies, and a math group for
// each 64 rows of a tile.
template <class Cfg>
struct ForwardRoles {
  static constexpr int kConsumers = Cfg::kTileQ / kWarpgroupRows;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;
  // Of each thread.
  static constexpr int kProducerRegisters = kConsumers == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 232 : kConsumers == 3 ? 160 : 112;
};

template <class Config>
LaunchShape launch_shape_of(ForwardParams const& params) {
  return {.grid = dim3(params.schedule.ctas),
          .threads = Config::kThreads,
          .smem_bytes = sizeof(typename Config::SharedStorage),
          .cluster_size = params.schedule.multicast ? 2 : 1,
          .use_pdl = params.use_pdl};
}

// The 16 queries of one math warp.
struct WarpRows {
  WorkTile work;  // with the warp's own head
  int first_row;
  float slope;
};

template <class Cfg>
struct ForwardWorkTile {
  static constexpr int kConsumers = ForwardRoles<Cfg>::kConsumers;
  static constexpr int kLanes = 4;  // that describe it together, and divide the groups among them
  static constexpr int kMaxPerFetch = 4;

  // No later item of the schedule has more keys. With more than these, a block's batch would find
  // its K and V gone from L2.
  static FAE_DEVICE bool is_short(WorkTile const& work) {
    constexpr int kKeys = Cfg::kPass == Pass::fp8 ? 256 : min(512, (64 << 10) / Cfg::kHeadDim);
    return work.sequence.k.len <= kKeys;
  }

  WorkTile work;
  int kv_head;
  BandTiles kv_tiles;

  // Of each math group.
  int heads[kConsumers];
  int first_rows[kConsumers];
  float slopes[kConsumers];
  Range keys_of_any[kConsumers];  // that any of its rows sees; empty only if it has no rows
  Range keys_of_all[kConsumers];  // that all of them see
  Range full_tiles[kConsumers];   // the tiles that it need not mask
  Range steady[kConsumers];       // those that are also unlikely to move its softmax reference

  FAE_DEVICE void describe(ForwardParams const& params, WorkTile const& claimed) {
    Schedule const& schedule = params.schedule;
    work = claimed;
    kv_head = floor_div(claimed.head, params.layout.group);
    Mask const mask(params.window, claimed.sequence);
    // Two blocks that share their loads walk the keys of both their tiles.
    int const tiles = schedule.cluster_spans_tiles ? 2 : 1;
    int const shared_row = (claimed.tile & -tiles) * schedule.tile_rows;
    kv_tiles = BandTiles(mask, shared_row, tiles * schedule.tile_rows, Cfg::kTileKv).at_least_one();
#pragma unroll 1
    for (int group = lane_index() % kLanes; group < kConsumers; group += kLanes) {
      heads[group] = claimed.head + (group & ((1 << schedule.packed_heads_log2) - 1));
      first_rows[group] = claimed.tile * schedule.tile_rows +
                          (group >> schedule.packed_heads_log2) * kWarpgroupRows;
      describe_keys(params, mask, group);
    }
  }

  // `warp` counts the math warps.
  FAE_DEVICE WarpRows view_of(int warp) const {
    int const group = floor_div(warp, kWarpgroupWarps);
    return {{work.sequence, heads[group]},
            first_rows[group] + 16 * (warp - group * kWarpgroupWarps),
            slopes[group]};
  }

  FAE_DEVICE TileRows queries(int group) const {
    return {work.sequence.batch, work.sequence.q, heads[group], first_rows[group]};
  }

  FAE_DEVICE TileRows keys(int tile) const {
    return {work.sequence.batch, work.sequence.k, kv_head, tile * Cfg::kTileKv};
  }

  // In place of `keys`, for a cache.
  FAE_DEVICE CacheRows cached(InferenceParams const& params, Kv which) const {
    TensorView const& tensor = which == Kv::keys ? params.k : params.v;
    PageTable const& table = which == Kv::keys ? params.k_pages : params.v_pages;
    Sequence const sequence = work.sequence;
    Range const seen =
        Mask(params.window, sequence).keys_of_any(first_rows[0], params.schedule.tile_rows);
    return {tensor, table, params.error_word, sequence, kv_head, seen};
  }

 private:
  FAE_DEVICE void describe_keys(ForwardParams const& params, Mask const& mask, int group) {
    int const row = first_rows[group];
    TileRanges keys = mask.key_tiles(row, kWarpgroupRows, 1);
    if (keys.visible.empty()) keys.visible = Range{0, 1}.shifted(kv_tiles.last() * Cfg::kTileKv);
    if (row >= work.sequence.q.len) keys = {};
    keys_of_any[group] = keys.visible;
    keys_of_all[group] = keys.full_tiles;
    Range tiles = {ceil_div(keys.full_tiles.begin, Cfg::kTileKv),
                   floor_div(keys.full_tiles.end, Cfg::kTileKv)};
    full_tiles[group] = tiles;
    // The first tile that the group sees sets its references.
    tiles.end = min(tiles.end, ceil_div(keys.visible.end, Cfg::kTileKv) - 1);
    if constexpr (Cfg::kPath == Path::general) {
      slopes[group] = alibi_slope_of(params.score, work.sequence.batch, heads[group]);
      // Until the walk has passed the diagonal, ALiBi raises the scores with every tile.
      int const diagonal = floor_div(max(mask.position(row), 0), Cfg::kTileKv);
      if (params.score.slopes) tiles.end = min(tiles.end, diagonal);
    }
    steady[group] = tiles;
  }
};

}  // namespace fae::sm90
