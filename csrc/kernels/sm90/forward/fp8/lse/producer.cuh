// The producer warps of the lse kernel. Each public method is the whole life of one warp.
#pragma once

#include "kernels/sm90/forward/fp8/lse/config.cuh"

namespace fae::sm90 {

template <class Cfg>
struct LseProducer {
  using Config = LseConfig<Cfg>;

  InferenceParams const& params;
  typename Config::Maps const& maps;
  typename Config::SharedStorage& shared;

  // The load warp, which also fetches the work tiles.
  FAE_DEVICE void load_q_and_k() const {
    PipelineState pipeline(shared.raw_pipeline);
    for (WorkProducer work_tiles(shared.work_pipeline); work_tiles.next(params);) {
      auto const& item = work_tiles.current();
      load_queries(maps.q, work_tiles, shared);
      if (params.is_cache) {
        stream_cache(item.cached(params, Kv::keys), maps.k, maps.box_rows, item.kv_tiles.range(),
                     shared.raw, pipeline);
      } else {
        for (int const tile : item.kv_tiles) {
          fill_stage(maps.k, item.keys(tile), shared.raw, pipeline, {});
          pipeline.advance();
        }
      }
    }
    finish_cache_streams();
  }

  // `warp` is the index among the widening warps. The last has the fewest rows, and so also passes
  // on the descales.
  FAE_DEVICE void widen_k(int warp) const {
    bool const has_descales = warp == Config::kWideningWarps - 1;
    PipelineState raw_pipeline(shared.raw_pipeline);
    PipelineState k_pipeline(shared.k_pipeline);
    for (WorkConsumer work_tiles(shared.work_pipeline); work_tiles.next();
         work_tiles.release_current()) {
      DescaleLoader descales(params, work_tiles.current());
      for (int const tile : work_tiles.current().kv_tiles) {
        if (has_descales) descales.advance_to(tile);
        auto& raw = shared.raw[raw_pipeline.wait_full()];
        int const stage = k_pipeline.wait_empty();
        widen_rows(raw, shared.k[stage], warp);
        if (has_descales) descales.write(shared.descales[stage]);
        fence_async_proxy();
        k_pipeline.publish();
        raw_pipeline.release();
      }
    }
  }

 private:
  static FAE_DEVICE void widen_rows(typename Config::RawTile& from, typename Config::KTile& to,
                                    int warp) {
    constexpr int kWords = Config::RawTile::kPanelCols;
#pragma unroll 1
    for (int row = 16 * warp; row < Cfg::kTileKv; row += 16 * Config::kWideningWarps) {
#pragma unroll
      for (int col = 0; col < Config::RawTile::kCols; col += kWords)
        to.write(widened(from.template read_columns<kWords>(row, col, lane_index())), row, 2 * col);
    }
  }
};

}  // namespace fae::sm90
