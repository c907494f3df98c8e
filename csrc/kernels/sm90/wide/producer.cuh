// The producer warpgroup of the wide kernel. Its four warps run the same loop over the work tiles,
// which the first of them also fetches. They load K and V in one of three ways:
//
//   by boxes  with TMA. Each warp loads one slice, so that no slice waits for another.
//   by rows   with cp.async. Each warp loads 16 rows of every slice, in the order of their release.
//   widened   from an e4m3 cache. That goes by rows too, but through registers.
#pragma once

#include "kernels/sm90/wide/e4m3_rows.cuh"
#include "kernels/sm90/wide/loads.cuh"

namespace fae::sm90::wide {

template <class Cfg>
class Producer {
  using Config = wide::Config<Cfg>;
  using KSlice = typename Config::KSlice;
  using KvPipeline = wide::KvPipeline<Config::kStages>;
  static_assert(kSlices == kWarpgroupWarps);

 public:
  FAE_DEVICE Producer(InferenceParams const& params, typename Config::Maps const& maps,
                      typename Config::SharedStorage& shared, int warp)
      : params_(params), maps_(maps), shared_(shared), warp_(warp) {}

  FAE_DEVICE void run() {
    WorkProducer<WorkInfo> scheduler(shared_.work_pipeline);
    WorkFetcher fetcher(params_.schedule, shared_.cluster_fetch);
    WorkConsumer<WorkInfo> work_tiles(shared_.work_pipeline);
    auto const fetch = [&](int count, bool) { return fetch_and_wait_for_prepare(fetcher, count); };
    if (!maps_.go_by_rows()) {
      maps_.k.prefetch_descriptor();
      maps_.v.prefetch_descriptor();
    }
    while (true) {
      if (warp_ == 0) scheduler.next(params_, fetch);
      if (!work_tiles.next()) break;
      load({params_, shared_, work_tiles.current(), work_tiles.current_index(), warp_});
      work_tiles.release_current();
      __syncwarp();  // as in WorkTiles::for_each
    }
    finish_cache_streams();
  }

 private:
  FAE_DEVICE void load(Loads<Cfg> const& loads) {
    if (loads.work_index > 0) loads.prefetch_queries();
    if constexpr (Config::kWidensKv) {
      load_widened(loads);
    } else {
      maps_.go_by_rows() ? load_by_rows(loads) : load_by_boxes(loads);
    }
  }

  FAE_DEVICE void load_by_boxes(Loads<Cfg> const& loads) {
    CacheRows const k_rows = loads.k_rows(), v_rows = loads.v_rows();
    Range const tiles = uniform(loads.info.kv_tiles);
    BoxIterator<KSlice> k(k_rows, maps_.k, maps_.box_rows, tiles, warp_ * kSliceCols);
    BoxIterator<Slice> v(v_rows, maps_.v, maps_.box_rows, tiles, warp_ * kSliceCols);
    // Multicast starts a load later, and prefetching the next tile into L2 then gains 2%. Without
    // multicast it loses 8% (H200). With small boxes, TMA has enough instructions to run already.
    bool const prefetches =
        params_.schedule.multicast && maps_.box_rows == kKeys && uniform(loads.reads_dram());
    loads.for_each_tile(
        step_,
        [&](int tile) {
          if (warp_ >= Config::kKSlices) return;
          load_boxes(k, tile, shared_.k[warp_], shared_.k_pipelines[warp_], prefetches);
        },
        [&](int tile) {
          load_boxes(v, tile, shared_.v[warp_], shared_.v_pipelines[warp_], prefetches);
        });
  }

  // In a cluster, each CTA sends every second slice to both.
  template <class Tile>
  FAE_DEVICE void load_boxes(BoxIterator<Tile>& boxes, int tile, Tile* stages, KvPipeline& pipeline,
                             bool prefetches) const {
    PipelineState const state = nth_use(pipeline, step_);
    boxes.go_to(tile);
    Tile& to = stages[state.wait_empty()];
    boxes.fill_bad_pages(to);
    if (is_elected_lane()) state.full().arrive_and_expect_tx(Tile::kBytes);
    KvMulticast const multicast(params_.schedule, pipeline.peer_empty, warp_ % 2);
    multicast.fill(state, [&](MulticastMask receivers) {
      boxes.load(to, state.full(), receivers);
      __syncwarp();
      if (prefetches) boxes.prefetch_next();
    });
  }

  // A prefetch into L2 costs sparse attention 5 to 9% more clocks (H200).
  FAE_DEVICE void load_by_rows(Loads<Cfg> const& loads) {
    CacheRows const k_rows = loads.k_rows(), v_rows = loads.v_rows();
    RowIterator k(params_, loads.info, k_rows, warp_), v(params_, loads.info, v_rows, warp_);
    loads.for_each_tile(
        step_, [&](int) { load_rows(k, shared_.k, shared_.k_pipelines); },
        [&](int) { load_rows(v, shared_.v, shared_.v_pipelines); });
  }

  template <class Tile, int kCount>
  FAE_DEVICE void load_rows(RowIterator& rows, Tile (&slices)[kCount][Config::kStages],
                            KvPipeline* pipelines) const {
    RowCopier const copier(rows.located(), rows.cols());
#pragma unroll
    for (int slice = 0; slice < kCount; ++slice) {
      PipelineState const state = nth_use(pipelines[slice], step_);
      copier.copy(slice, slices[slice][state.wait_empty()], warp_);
      arrive_after_cp_async(state.full());
    }
    rows.advance();
  }

  // The registers hold the rotary channels and two slices. Each load starts as soon as the values
  // before it have left them. That is too late for DRAM, so the next tile is prefetched into L2.
  FAE_DEVICE void load_widened(Loads<Cfg> const& loads) {
    constexpr int kAhead = 2;
    CacheRows const k_rows = loads.k_rows(), v_rows = loads.v_rows();
    RowIterator k(params_, loads.info, k_rows, warp_), v(params_, loads.info, v_rows, warp_);
    bool const prefetches = uniform(loads.reads_dram());
    auto const advance_v = [&] {
      v.advance();
      if (prefetches) prefetch_rows(v.located(), v.cols());
    };
    E4m3Slice<RopeSlice> rope;
    E4m3Slice<Slice> latent[kAhead];
    E4m3Rows values(v);
    E4m3Rows(k).load(0, rope);
#pragma unroll
    for (int slice = 0; slice < kAhead; ++slice) values.load(slice, latent[slice]);
    advance_v();
    loads.for_each_tile(
        step_,
        [&](int) {
          widen(rope, shared_.k[0], shared_.k_pipelines[0]);
          k.advance();
          E4m3Rows(k).load(0, rope);
        },
        [&](int) {
#pragma unroll
          for (int slice = 0; slice < kSlices; ++slice) {
            widen(latent[slice % kAhead], shared_.v[slice], shared_.v_pipelines[slice]);
            if (slice + kAhead == kSlices) values = E4m3Rows(v);
            values.load((slice + kAhead) % kSlices, latent[slice % kAhead]);
          }
          advance_v();
        });
  }

  template <class Tile>
  FAE_DEVICE void widen(E4m3Slice<Tile> const& from, Tile* stages, KvPipeline& pipeline) const {
    PipelineState state = nth_use(pipeline, step_);
    from.template widen_into<Cfg::kDType>(stages[state.wait_empty()], warp_);
    state.publish();
  }

  InferenceParams const& params_;
  typename Config::Maps const& maps_;
  typename Config::SharedStorage& shared_;
  int const warp_;
  uint32_t step_ = 0;  // the KV tiles so far, of all work tiles
};

}  // namespace fae::sm90::wide
