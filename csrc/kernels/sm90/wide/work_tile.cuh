// A work tile of the wide kernel, as all roles see it: 64 query rows, and the KV tiles to visit.
// The rows interleave the heads of a GQA group (Schedule::query_in).
#pragma once

#include "common/attention/split_rows.cuh"
#include "common/params/inference.h"
#include "common/pipeline/work_pipeline.cuh"
#include "common/problem/tile_iterator.h"
#include "kernels/sm90/smem_tile.cuh"

namespace fae::sm90::wide {

inline constexpr int kRows = kWarpgroupRows;  // of a work tile
inline constexpr int kKeys = 64;              // of a KV tile
inline constexpr int kWarpRows = 16;          // of either, for each warp of a warpgroup

using fae::uniform;
FAE_DEVICE Range uniform(Range range) { return {uniform(range.begin), uniform(range.end)}; }

// Without the compiler fence, all that is derived from the lane index would stay in registers
// through the kernel, and cause spills.
FAE_DEVICE unsigned fresh_lane_index() {
  unsigned thread = threadIdx.x;
  asm volatile("" : "+r"(thread));
  return thread % 32;
}

// The WorkInfo of pipeline/work_pipeline.cuh.
struct WorkInfo {
  static constexpr int kMaxPerFetch = 1;

  SplitWorkTile work;
  int kv_head;
  // These three are the same in both CTAs of a cluster.
  Range keys;        // that any row sees in `kv_tiles`
  Range kv_tiles;    // never empty
  Range full_tiles;  // that need no mask

  static FAE_DEVICE SplitWorkTile work_at(InferenceParams const& params, int index) {
    return params.schedule.work(params.layout, index);
  }

  FAE_DEVICE void describe(InferenceParams const& params, SplitWorkTile const& tile) {
    int const cluster_log2 = params.schedule.cluster_spans_tiles;
    int const cluster_rows = kRows << cluster_log2;
    Range const queries =
        params.schedule.queries_in((tile.tile >> cluster_log2) * cluster_rows, cluster_rows);
    Mask const mask(params.window, tile.sequence);
    TileRanges const ranges = mask.key_tiles(queries.begin, queries.size(), kKeys);
    Range const own = params.split_kv.tiles_of(mask, tile, ranges.visible);
    work = tile;
    kv_head = floor_div(tile.head, params.layout.group);
    keys = mask.visible_keys(queries.begin, queries.size())
               .clamped({own.begin * kKeys, own.end * kKeys});
    // Without keys, one fully masked tile spares every role a special case.
    kv_tiles = BandTiles(own).at_least_one().range();
    full_tiles = ranges.full_tiles.clamped(own);
  }

  // Of a warp's rows, counted from the start of the sequence.
  FAE_DEVICE int first_row(int warp) const { return work.tile * kRows + warp * kWarpRows; }

  // The address of such a row in q, qv or out, or null if it lies past the sequence's end.
  FAE_DEVICE uint16_t* row_in(TensorView const& tensor, Schedule const& schedule, int row) const {
    auto const [batch, queries, keys] = work.sequence;
    auto const [token, head] = schedule.query_in(row, work.head);
    return token < queries.len ? tensor.at(batch, queries.start + token, head) : nullptr;
  }
};

struct WorkTiles : WorkConsumer<WorkInfo> {
  using WorkConsumer::WorkConsumer;

  // Calls `run` with each work tile of the CTA. If the loop ended in the release, which only one
  // lane makes, ptxas would treat all of it as divergent. Seen with nvcc 13.0.
  template <class Run>
  FAE_DEVICE void for_each(Run run) {
    while (next()) {
      run(current());
      release_current();
      __syncwarp();
    }
  }
};

// In sparse attention, the cache slots of a work tile's keys.
class SlotList {
 public:
  FAE_DEVICE SlotList(InferenceParams const& params, WorkInfo const& info)
      : indices_(params.indices),
        first_(opaque(&indices_(info.work.sequence.batch, info.kv_head))),
        keys_(info.keys) {}

  FAE_DEVICE explicit operator bool() const { return bool(indices_); }
  FAE_DEVICE int operator[](int key) const {
    return keys_.contains(key) ? __ldg(first_ + key * indices_.strides[2]) : kNoSlot;
  }

 private:
  StridedView<int const> const& indices_;
  int const* first_;
  Range keys_;
};

}  // namespace fae::sm90::wide
