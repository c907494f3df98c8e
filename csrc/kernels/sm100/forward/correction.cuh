// A correction warp: looks after 32 rows of both query tiles' O, with a thread to each row.
//
// After every PV it gets a factor from softmax. That rescales O for the next key tile or, after an
// item's last, turns O into the output. In a long row it also promotes O at each segment's end.
#pragma once

#include "kernels/sm100/forward/promoted_row.cuh"

namespace fae::sm100 {

template <class Cfg>
class ForwardCorrection {
  using Config = ForwardConfig<Cfg>;
  using OutTile = typename Config::OutTile;
  using Run = FloatRow<kRunCols>;
  using Promoted = PromotedRow<Cfg::kHeadDimV>;
  static constexpr unsigned kSegment = kSegmentTiles<Cfg::kTileKv>;

 public:
  FAE_DEVICE ForwardCorrection(TileMap<OutTile> const& map, typename Config::SharedStorage& shared,
                               TensorMemory memory, int warp)
      : map_(map), shared_(shared), memory_(memory.lanes_of(warp)), warp_(warp - kCorrectionWarp) {}

  FAE_DEVICE void run() {
    map_.prefetch_descriptor();
    Promoted promoted[kQueryTiles];
    for (WorkConsumer items(shared_.work_pipeline); items.next(); items.release_current()) {
      auto const& item = items.current();
      int const steps = uniform(item.kv_tiles.size());
      for (steps_done_ = 1; steps_done_ <= steps; ++steps_done_) {
#pragma unroll 1
        for (int tile = 0; tile < kQueryTiles; ++tile)
          correct(item, tile, steps_done_ == steps, promoted[tile]);
        phase_ ^= 1;
      }
    }
    hw::wait_bulk_reads();  // shared memory must outlast them
  }

 private:
  FAE_DEVICE void correct(typename Config::WorkInfo const& item, int tile, bool ends_item,
                          Promoted& promoted) {
    hw::PipelineState<1> factor_pipeline(shared_.factor_pipeline[tile], phase_);
    factor_pipeline.wait_full();
    float const factor = shared_.factors[tile][32 * warp_ + lane_index()];
    factor_pipeline.release();

    hw::PipelineState<1> out_pipeline(shared_.out_pipeline[tile], phase_);
    out_pipeline.wait_full();
    hw::fence_after_sync();
    if (has_promoted()) promoted.scale(factor);
    if (ends_item) {
      store_output(tile, factor, promoted, item.queries(item.first_row(tile) + 32 * warp_));
    } else if (steps_done_ % kSegment == 0) {
      promote(tile, factor, promoted);
    } else if (__any_sync(kWholeWarp, factor != 1.f)) {
      rescale(tile, factor);
    }
    hw::wait_stores();
    hw::fence_before_sync();
    out_pipeline.release();
  }

  FAE_DEVICE Run load_scaled(int tile, int col, float factor) const {
    Run run;
    run.load(memory_.out(tile) + col);
    run.scale(factor);
    return run;
  }

  FAE_DEVICE void rescale(int tile, float factor) const {
#pragma unroll 1
    for (int col = 0; col < Cfg::kHeadDimV; col += kRunCols) {
      hw::start_store(memory_.out(tile) + col, load_scaled(tile, col, factor).runs[0]);
    }
  }

  FAE_DEVICE bool has_promoted() const { return __builtin_expect(steps_done_ > kSegment, false); }

  FAE_DEVICE Run load_total(int tile, int col, float factor, Promoted const& promoted) const {
    Run run = load_scaled(tile, col, factor);
    if (has_promoted()) promoted.add_to(run, col);
    return run;
  }

  FAE_DEVICE void promote(int tile, float factor, Promoted& promoted) const {
#pragma unroll 1
    for (int col = 0; col < Cfg::kHeadDimV; col += kRunCols) {
      promoted.keep(load_total(tile, col, factor, promoted), col);
      hw::start_store(memory_.out(tile) + col, hw::Cells<kRunCols>{});
    }
    promoted.restart();
  }

  // Through shared memory, since a warp's threads lie a whole row apart in the output.
  FAE_DEVICE void store_output(int tile, float factor, Promoted const& promoted, TileRows to) {
#pragma unroll 1
    for (int col = 0; col < Cfg::kHeadDimV; col += kRunCols) {
      Run const run = load_total(tile, col, factor, promoted);
      OutTile& stage = shared_.out[warp_][stores_++ % Cfg::kOutStages];
      hw::wait_bulk_reads<Cfg::kOutStages - 1>();
      __syncwarp();
      write(run, stage);
      hw::fence_async_proxy();
      __syncwarp();
      map_.store(stage, to, col);
    }
  }

  static FAE_DEVICE void write(Run const& run, OutTile& stage) {
    auto const word = [&](int col) { return pack_pair<Cfg::kDType>(run[col], run[col + 1]); };
#pragma unroll
    for (int col = 0; col < kRunCols; col += 8) {
      int const byte = typename OutTile::ByteSwizzle{}(2 * OutTile::offset(lane_index(), col));
      *reinterpret_cast<uint4*>(stage.values + byte / 2) = {word(col), word(col + 2), word(col + 4),
                                                            word(col + 6)};
    }
  }

  TileMap<OutTile> const& map_;
  typename Config::SharedStorage& shared_;
  TensorMemory const memory_;
  int const warp_;  // among the correction warps
  uint32_t phase_ = 0;
  uint32_t stores_ = 0;
  int steps_done_;  // of this item, with the current one
};

}  // namespace fae::sm100
