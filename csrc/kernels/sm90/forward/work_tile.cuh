// The work tile of the 16-bit and the FP8 forward kernel: one tile of queries, with all that the
// warps need to know about it. One producer warp computes this once, and passes it to the others
// through the WorkPipeline.
//
// Each consumer takes 64 rows. These follow each other in one head, or with GQA packing are the
// same rows of several heads (Schedule::packed_heads_log2), or in a prefill kernel may interleave
// the heads of a group (Schedule::interleaved_heads).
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

// Whether K and V are e4m3 under 16-bit queries (widen_kv.cuh). The MMAs then work in fp16.
template <class Cfg>
inline constexpr bool kWidensKv = Cfg::kFp8Inputs == Fp8Inputs::kv;
template <class Cfg>
inline constexpr DType kMmaDType = kWidensKv<Cfg> ? DType::fp16 : Cfg::kDType;

// The warpgroups of a CTA: one producer, a consumer for each 64 rows of a work tile, and last one
// that widens K and V if they need it.
template <class Cfg>
struct ForwardRoles {
  static constexpr int kConsumers = Cfg::kTileQ / kWarpgroupRows;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kWarpgroups = 1 + kConsumers + kWidensKv<Cfg>;
  static constexpr int kThreads = kWarpgroups * kWarpgroupThreads;
  // Registers per thread, after setmaxnreg has moved the others' to the consumers.
  static constexpr int kProducerRegisters = kWarpgroups == 3 ? 40 : 32;
  static constexpr int kWidenerRegisters = 64;
  static constexpr int kConsumerRegisters = kWidensKv<Cfg>    ? 208
                                            : kConsumers == 2 ? 232
                                            : kConsumers == 3 ? 160
                                                              : 112;
};

template <class Config>
LaunchShape launch_shape_of(ForwardParams const& params) {
  return {.grid = dim3(params.schedule.ctas),
          .threads = Config::kThreads,
          .smem_bytes = sizeof(typename Config::SharedStorage),
          .cluster_size = params.schedule.multicast ? 2 : 1,
          .use_pdl = params.use_pdl};
}

// Without this fence, the addresses that a consumer derives from the lane index would stay in
// registers between work tiles, and cause spills.
FAE_DEVICE int fresh_lane_index() {
  int lane = lane_index();
  asm volatile("" : "+r"(lane));
  return lane;
}

// The 16 rows of one consumer warp.
struct WarpRows {
  WorkTile work;  // with the warp's own head, or the first of those that are interleaved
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
  // For the lanes that describe this work tile together.
  static FAE_DEVICE void sync_lanes() {
    __syncwarp(((1u << kLanes) - 1) << (lane_index() & -kLanes));
  }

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
      if constexpr (Cfg::kPath == Path::general && !kIsPrefill<Cfg>) {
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

  static FAE_DEVICE SplitWorkTile work_at(ForwardParams const& params, int index) {
    return params.schedule.work(params.layout, index);
  }

  FAE_DEVICE void describe(ParamsOf<Cfg> const& params, WorkTile const& fetched) {
    Schedule const& schedule = params.schedule;
    MaskOf<Cfg> const mask = mask_of<Cfg>(params, fetched.sequence);
    // Two CTAs that share their loads by multicast must both visit the KV tiles of either.
    int const tiles = schedule.cluster_spans_tiles ? 2 : 1;
    int const shared_row = (fetched.tile & -tiles) * schedule.tile_rows;
    Range const queries = queries_in(schedule, shared_row, tiles * schedule.tile_rows);
    kv_tiles = BandTiles(mask, queries.begin, queries.size(), Cfg::kTileKv).at_least_one();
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
    Range const queries = queries_in(params.schedule, first_rows[0], params.schedule.tile_rows);
    Range seen = Mask(params.window, sequence).visible_keys(queries.begin, queries.size());
    if (kTakesCacheMasks<Cfg> && params.cache_masks.key_ranges)
      seen.end = min(keys_end(), sequence.k.len);
    if (kIsPrefill<Cfg>) seen.begin = max(seen.begin, kv_tiles.last() * Cfg::kTileKv);
    return {tensor, table, params.error_word, sequence, kv_head, seen};
  }

 private:
  static FAE_DEVICE Range queries_in(Schedule const& schedule, int first_row, int rows) {
    return kIsPrefill<Cfg> ? schedule.queries_in(first_row, rows)
                           : Range{0, rows}.shifted(first_row);
  }

  FAE_DEVICE int keys_end() const {
    int end = 0;
    for (Range const& keys : visible_keys) end = max(end, keys.end);
    return end;
  }

  // Takes in the tiles that only key ranges reach. Other lanes have described the other consumers.
  FAE_DEVICE void widen_band() {
    this->sync_lanes();
    if (lane_index() % Rows::kLanes != 0) return;
    Range const tiles = kv_tiles.range();
    kv_tiles = BandTiles({tiles.begin, max(tiles.end, ceil_div(keys_end(), Cfg::kTileKv))});
  }

  // In tiles of one key.
  static FAE_DEVICE TileRanges keys_of(Range queries, Mask const& mask) {
    return mask.key_tiles(queries.begin, queries.end - queries.begin, 1);
  }
  static FAE_DEVICE TileRanges keys_of(Range queries, CacheMask const& mask) {
    KeyRangeBounds bounds;
    if (mask.has_ranges()) bounds = mask.bounds_of(queries);
    return mask.key_tiles(queries.begin, queries.end - queries.begin, 1, bounds);
  }

  FAE_DEVICE void describe_keys(ForwardParams const& params, MaskOf<Cfg> const& mask,
                                int consumer) {
    Range const queries = queries_in(params.schedule, first_rows[consumer], kWarpgroupRows);
    TileRanges keys = keys_of(queries, mask);
    if (keys.visible.empty()) keys.visible = Range{0, 1}.shifted(kv_tiles.last() * Cfg::kTileKv);
    if (queries.begin >= work.sequence.q.len) keys = {};
    visible_keys[consumer] = keys.visible;
    common_keys[consumer] = keys.full_tiles;
    Range tiles = {ceil_div(keys.full_tiles.begin, Cfg::kTileKv),
                   floor_div(keys.full_tiles.end, Cfg::kTileKv)};
    full_tiles[consumer] = tiles;
    // The first tile that the consumer sees sets its row max.
    tiles.end = min(tiles.end, ceil_div(keys.visible.end, Cfg::kTileKv) - 1);
    if constexpr (Cfg::kPath == Path::general) {
      // Until the main loop has passed the diagonal, ALiBi raises the scores with every tile.
      int const diagonal = floor_div(max(mask.position(queries.begin), 0), Cfg::kTileKv);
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
