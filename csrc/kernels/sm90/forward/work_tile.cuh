// The work tile of the 16-bit and the FP8 forward kernel: one tile of queries, with all that the
// warps need to know about it. One producer warp computes this once, and passes it to the others
// through the WorkPipeline.
//
// Each consumer takes 64 rows. These follow each other in one head, or with GQA packing are the
// same rows of several heads (Schedule::packed_heads_log2).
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

// The warpgroups of a CTA: one producer, and a consumer for each 64 rows of a work tile.
template <class Cfg>
struct ForwardRoles {
  static constexpr int kConsumers = Cfg::kTileQ / kWarpgroupRows;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;
  // Registers per thread, after setmaxnreg has moved the producer's to the consumers.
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

// The 16 queries of one consumer warp.
struct WarpRows {
  WorkTile work;  // with the warp's own head
  int first_row;
  float slope;
  int const* block_row;  // only with a TileList
};

// The queries of a work tile.
template <class Cfg>
struct WorkTileRows {
  static constexpr int kConsumers = ForwardRoles<Cfg>::kConsumers;
  // This many lanes run `describe` together, and divide the consumers among them.
  static constexpr int kLanes = 4;
  static constexpr int kMaxPerFetch = 4;

  WorkTile work;
  int kv_head;

  // For each consumer.
  int heads[kConsumers];
  int first_rows[kConsumers];
  float slopes[kConsumers];

  // Short work tiles are fetched several at once. No later one in the schedule has more keys than
  // this one. With more keys than kKeys, the later ones of a fetch would find their K and V gone
  // from L2.
  FAE_DEVICE int early_fetch() const {
    constexpr int kKeys = Cfg::kPass == Pass::fp8 ? 256 : min(512, (64 << 10) / Cfg::kHeadDim);
    return work.sequence.k.len <= kKeys ? kMaxPerFetch : 0;
  }

  // `warp` is the index among the consumer warps.
  FAE_DEVICE WarpRows rows_of(int warp) const {
    int const consumer = floor_div(warp, kWarpgroupWarps);
    return {{work.sequence, heads[consumer]},
            first_rows[consumer] + 16 * (warp - consumer * kWarpgroupWarps),
            slopes[consumer]};
  }

  FAE_DEVICE TileRows queries(int consumer) const {
    return {work.sequence.batch, work.sequence.q, heads[consumer], first_rows[consumer]};
  }

  FAE_DEVICE TileRows keys(int tile) const {
    return {work.sequence.batch, work.sequence.k, kv_head, tile * Cfg::kTileKv};
  }

 protected:
  // Calls `describe_more(consumer)` for this lane's consumers.
  template <class DescribeMore>
  FAE_DEVICE void describe_rows(ForwardParams const& params, WorkTile const& fetched,
                                DescribeMore describe_more) {
    Schedule const& schedule = params.schedule;
    work = fetched;
    kv_head = floor_div(fetched.head, params.layout.group);
#pragma unroll 1
    for (int consumer = lane_index() % kLanes; consumer < kConsumers; consumer += kLanes) {
      heads[consumer] = fetched.head + (consumer & ((1 << schedule.packed_heads_log2) - 1));
      first_rows[consumer] = fetched.tile * schedule.tile_rows +
                             (consumer >> schedule.packed_heads_log2) * kWarpgroupRows;
      if constexpr (Cfg::kPath == Path::general) {
        slopes[consumer] = alibi_slope_of(params.score, fetched.sequence.batch, heads[consumer]);
      }
      describe_more(consumer);
    }
  }
};

// A work tile whose keys are a band.
template <class Cfg>
struct ForwardWorkTile : WorkTileRows<Cfg> {
  using Rows = WorkTileRows<Cfg>;
  using Rows::first_rows, Rows::kConsumers, Rows::kv_head, Rows::work;

  BandTiles kv_tiles;

  // For each consumer.
  Range visible_keys[kConsumers];    // seen by any of its rows; empty only if it has no rows
  Range common_keys[kConsumers];     // seen by all of its rows
  Range full_tiles[kConsumers];      // KV tiles that need no mask
  Range unmasked_tiles[kConsumers];  // full tiles that are unlikely to change a row max

  static FAE_DEVICE WorkTile work_at(ForwardParams const& params, int index) {
    return params.schedule.work(params.layout, index);
  }

  FAE_DEVICE void describe(ParamsOf<Cfg> const& params, WorkTile const& fetched) {
    Schedule const& schedule = params.schedule;
    MaskOf<Cfg> const mask = mask_of<Cfg>(params, fetched.sequence);
    // Two CTAs that share their loads by multicast must both visit the KV tiles of either.
    int const tiles = schedule.cluster_spans_tiles ? 2 : 1;
    int const shared_row = (fetched.tile & -tiles) * schedule.tile_rows;
    kv_tiles = BandTiles(mask, shared_row, tiles * schedule.tile_rows, Cfg::kTileKv).at_least_one();
    this->describe_rows(params, fetched,
                        [&](int consumer) { describe_keys(params, mask, consumer); });
    if constexpr (kTakesCacheMasks<Cfg>) {
      if (mask.has_ranges()) widen_band();
    }
  }

  // In place of `keys`, for a cache.
  FAE_DEVICE CacheRows cached(InferenceParams const& params, Kv which) const {
    TensorView const& tensor = which == Kv::keys ? params.k : params.v;
    PageTable const& table = which == Kv::keys ? params.k_pages : params.v_pages;
    Sequence const sequence = work.sequence;
    Range seen =
        Mask(params.window, sequence).visible_keys(first_rows[0], params.schedule.tile_rows);
    if (kTakesCacheMasks<Cfg> && params.cache_masks.key_ranges)
      seen.end = min(keys_end(), sequence.k.len);
    return {tensor, table, params.error_word, sequence, kv_head, seen};
  }

 private:
  FAE_DEVICE int keys_end() const {
    int end = 0;
    for (Range const& keys : visible_keys) end = max(end, keys.end);
    return end;
  }

  // Takes in the tiles that only key ranges reach. Other lanes have described the other consumers.
  FAE_DEVICE void widen_band() {
    constexpr int kLanes = Rows::kLanes;
    __syncwarp(((1u << kLanes) - 1) << (lane_index() & -kLanes));
    if (lane_index() % kLanes != 0) return;
    Range const tiles = kv_tiles.range();
    kv_tiles = BandTiles({tiles.begin, max(tiles.end, ceil_div(keys_end(), Cfg::kTileKv))});
  }

  // In tiles of one key.
  static FAE_DEVICE TileRanges keys_from(int row, Mask const& mask) {
    return mask.key_tiles(row, kWarpgroupRows, 1);
  }
  static FAE_DEVICE TileRanges keys_from(int row, CacheMask const& mask) {
    KeyRangeBounds bounds;
    if (mask.has_ranges()) bounds = mask.bounds_of({row, row + kWarpgroupRows});
    return mask.key_tiles(row, kWarpgroupRows, 1, bounds);
  }

  FAE_DEVICE void describe_keys(ForwardParams const& params, MaskOf<Cfg> const& mask,
                                int consumer) {
    int const row = first_rows[consumer];
    TileRanges keys = keys_from(row, mask);
    if (keys.visible.empty()) keys.visible = Range{0, 1}.shifted(kv_tiles.last() * Cfg::kTileKv);
    if (row >= work.sequence.q.len) keys = {};
    visible_keys[consumer] = keys.visible;
    common_keys[consumer] = keys.full_tiles;
    Range tiles = {ceil_div(keys.full_tiles.begin, Cfg::kTileKv),
                   floor_div(keys.full_tiles.end, Cfg::kTileKv)};
    full_tiles[consumer] = tiles;
    // The first tile that the consumer sees sets its row max.
    tiles.end = min(tiles.end, ceil_div(keys.visible.end, Cfg::kTileKv) - 1);
    if constexpr (Cfg::kPath == Path::general) {
      // Until the main loop has passed the diagonal, ALiBi raises the scores with every tile.
      int const diagonal = floor_div(max(mask.position(row), 0), Cfg::kTileKv);
      if (params.score.slopes) tiles.end = min(tiles.end, diagonal);
    }
    unmasked_tiles[consumer] = tiles;
  }
};

// A work tile whose keys are in a TileList.
template <class Cfg>
struct ListedWorkTile : WorkTileRows<Cfg> {
  using Rows = WorkTileRows<Cfg>;
  static constexpr int kConsumersPerHalf = rows_per_half(Cfg::kTileQ) / kWarpgroupRows;

  int steps;
  TileCursor cursor;
  int const* block_rows[Rows::kConsumers];  // each consumer's row of BlockMask::blocks

  static FAE_DEVICE int half_of(int consumer) { return floor_div(consumer, kConsumersPerHalf); }
  static FAE_DEVICE Range consumers_of(int half) {
    return half == 0 ? Range{0, kConsumersPerHalf} : Range{kConsumersPerHalf, Rows::kConsumers};
  }

  FAE_DEVICE WarpRows rows_of(int warp) const {
    WarpRows rows = Rows::rows_of(warp);
    rows.block_row = block_rows[floor_div(warp, kWarpgroupWarps)];
    return rows;
  }

  // A long work tile may follow a short one, so only short sequences take several at once.
  FAE_DEVICE int early_fetch() const {
    constexpr int kFewSteps = 4;
    return max(Rows::early_fetch(), steps <= kFewSteps);
  }

  static FAE_DEVICE WorkTile work_at(ForwardParams const& params, int index) {
    return params.tile_lists.work(params.schedule, params.layout, index);
  }

  FAE_DEVICE void describe(ForwardParams const& params, WorkTile const& fetched) {
    TileLists const& lists = params.tile_lists;
    int const index = lists.index_of(fetched);
    TileCursor const first(lists.list(index));
    steps = lists.steps[index];
    cursor = first;
    this->describe_rows(params, fetched, [&](int consumer) {
      block_rows[consumer] = params.block_mask.block_row(fetched.sequence.batch, fetched.head,
                                                         this->first_rows[consumer]);
    });
  }
};

}  // namespace fae::sm90
