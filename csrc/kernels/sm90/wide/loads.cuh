// What a producer warp needs for the loads of one work tile, whichever way K and V take, and the
// load of Q.
#pragma once

#include "kernels/sm90/wide/config.cuh"
#include "kernels/sm90/wide/rows.cuh"

namespace fae::sm90::wide {

template <class Cfg>
struct Loads {
  using Config = wide::Config<Cfg>;

  InferenceParams const& params;
  typename Config::SharedStorage& shared;
  WorkInfo const& info;
  uint32_t work_index;  // among this CTA's work tiles
  int warp;

  FAE_DEVICE CacheRows k_rows() const { return rows_of(params.k, params.k_pages); }
  FAE_DEVICE CacheRows v_rows() const { return rows_of(params.v, params.v_pages); }

  // Whether so few work tiles share these keys that they are unlikely to be in L2.
  FAE_DEVICE bool reads_dram() const {
    constexpr int kFewRows = 8 * kRows;
    return int64_t(info.work.sequence.q.len) * params.layout.group <= kFewRows;
  }

  FAE_DEVICE void prefetch_queries() const {
    TensorView const& widest = Config::kIsMla ? params.qv : params.q;
    prefetch_rows(locate_query(widest), widest.cols);
  }

  // Calls `load_keys` and `load_values` for each KV tile. In MLA the values count as keys. Q
  // follows the first keys, whose buffers are free sooner.
  template <class LoadKeys, class LoadValues>
  FAE_DEVICE void for_each_tile(uint32_t& step, LoadKeys load_keys, LoadValues load_values) const {
    Range const tiles = uniform(info.kv_tiles);
    for (int tile = tiles.end - 1; tile >= tiles.begin; --tile, ++step) {
      load_keys(tile);
      if constexpr (Config::kIsMla) load_values(tile);
      if (tile == tiles.end - 1 && work_index > 0) load_queries();
      if constexpr (!Config::kIsMla) load_values(tile);
    }
  }

  // Called by a whole warpgroup.
  FAE_DEVICE void load_queries() const {
    PipelineState const state = nth_use(shared.q_pipeline, work_index);
    state.wait_empty();
    copy_queries(params.q, shared.q);
    if constexpr (Config::kIsMla) copy_queries(params.qv, shared.qv);
    arrive_after_cp_async(state.full());
  }

 private:
  FAE_DEVICE CacheRows rows_of(TensorView const& tensor, PageTable const& table) const {
    return {tensor, table, params.error_word, info.work.sequence, info.kv_head, info.keys};
  }

  FAE_DEVICE uint16_t const* locate_query(TensorView const& tensor) const {
    return info.row_in(tensor, params.schedule, info.first_row(warp) + lane_index() % kWarpRows);
  }

  template <class Tile, int kCount>
  FAE_DEVICE void copy_queries(TensorView const& from, Tile (&slices)[kCount]) const {
    RowCopier const rows(locate_query(from), from.cols);
#pragma unroll 1
    for (int slice = 0; slice < kCount; ++slice) rows.copy(slice, slices[slice], warp);
  }
};

}  // namespace fae::sm90::wide
