// The correction warps of the sm100 forward kernel, which take the rescaling of O off the softmax
// warps. Each owns 32 rows of O in both query tiles, with one thread per row.
//
// For every PV, softmax sends one factor per row. Within a work tile the factor rescales O for the
// next KV tile, and is usually 1 (conditional rescaling). After the last PV it normalises O, and
// the warp runs the epilogue. In a long row the warp also promotes O at the end of each segment.
#pragma once

#include "common/attention/promotion.cuh"
#include "kernels/sm100/forward/config.cuh"
#include "kernels/sm100/tmem_row.cuh"

namespace fae::sm100 {

// Promotion (common/attention/promotion.cuh) for the row of O that one thread holds: the fp32 sum
// of the finished segments of keys. It is indexed by loops that are not unrolled, which keeps it in
// local memory. It starts uninitialised.
template <int kCols>
class PromotedRow {
  using Chunk = TmemRow<kChunkCols>;

 public:
  // Records a step's factor for O, which is applied when the sum is next read.
  FAE_DEVICE void scale(float factor) { pending_ *= factor; }

  FAE_DEVICE void add_to(Chunk& chunk, int first_col) const {
#pragma unroll
    for (int i = 0; i < kChunkCols; ++i)
      chunk.set(i, fmaf(values_[first_col + i], pending_, chunk[i]));
  }

  // To replace the sum, call `keep` with every chunk and then `restart`.
  FAE_DEVICE void keep(Chunk const& chunk, int first_col) {
#pragma unroll
    for (int i = 0; i < kChunkCols; ++i) values_[first_col + i] = chunk[i];
  }
  FAE_DEVICE void restart() { pending_ = 1.f; }

 private:
  alignas(16) float values_[kCols];
  float pending_;
};

template <class Cfg>
class ForwardCorrection {
  using Config = ForwardConfig<Cfg>;
  using OutTile = typename Config::OutTile;
  using Chunk = TmemRow<kChunkCols>;
  using Promoted = PromotedRow<Cfg::kHeadDimV>;
  static constexpr unsigned kSegment = kSegmentTiles<Cfg::kTileKv>;

 public:
  FAE_DEVICE ForwardCorrection(TileMap<OutTile> const& map, typename Config::SharedStorage& shared,
                               Tmem tmem, int warp)
      : map_(map), shared_(shared), tmem_(tmem.lanes_of(warp)), warp_(warp - kCorrectionWarp) {}

  FAE_DEVICE void run() {
    map_.prefetch_descriptor();
    Promoted promoted[kQueryTiles];
    for (WorkConsumer work_tiles(shared_.work_pipeline); work_tiles.next();) {
      // Releasing the current one after its last step would keep its barrier's address in a
      // register, which spills.
      if (work_tiles.current_index() > 0) work_tiles.release_previous();
      auto const& item = work_tiles.current();
      int const steps = uniform(item.kv_tiles.count());
      for (steps_done_ = 1; steps_done_ <= steps; ++steps_done_) {
#pragma unroll 1
        for (int tile = 0; tile < kQueryTiles; ++tile) {
          correct(item, tile, steps_done_ == steps, promoted[tile]);
        }
        phase_ ^= 1;
      }
    }
    hw::wait_bulk_reads();  // shared memory must outlive the TMA stores that read it
  }

 private:
  FAE_DEVICE void correct(typename Config::WorkInfo const& item, int tile, bool is_last_step,
                          Promoted& promoted) {
    hw::PipelineState<1> scale_pipeline(shared_.scale_pipeline[tile], phase_);
    scale_pipeline.wait_full();
    float const factor = shared_.o_scales[tile][32 * warp_ + lane_index()];
    scale_pipeline.release();

    hw::PipelineState<1> out_pipeline(shared_.out_pipeline[tile], phase_);
    out_pipeline.wait_full();
    hw::fence_after_thread_sync();
    if (has_promoted()) promoted.scale(factor);
    if (is_last_step) {
      store_output(tile, factor, promoted, item.queries(item.first_row(tile) + 32 * warp_));
    } else if (steps_done_ % kSegment == 0) {
      promote(tile, factor, promoted);
    } else if (__any_sync(kWholeWarp, factor != 1.f)) {
      rescale(tile, factor);
    }
    hw::wait_stores();
    hw::fence_before_thread_sync();
    out_pipeline.release();
  }

  FAE_DEVICE Chunk load_scaled(int tile, int col, float factor) const {
    Chunk chunk;
    chunk.load(tmem_.out(tile) + col);
    chunk.scale(factor);
    return chunk;
  }

  FAE_DEVICE void rescale(int tile, float factor) const {
#pragma unroll 1
    for (int col = 0; col < Cfg::kHeadDimV; col += kChunkCols) {
      hw::tmem_store(tmem_.out(tile) + col, load_scaled(tile, col, factor).chunks[0]);
    }
  }

  FAE_DEVICE bool has_promoted() const { return __builtin_expect(steps_done_ > kSegment, false); }

  FAE_DEVICE Chunk load_total(int tile, int col, float factor, Promoted const& promoted) const {
    Chunk chunk = load_scaled(tile, col, factor);
    if (has_promoted()) promoted.add_to(chunk, col);
    return chunk;
  }

  FAE_DEVICE void promote(int tile, float factor, Promoted& promoted) const {
#pragma unroll 1
    for (int col = 0; col < Cfg::kHeadDimV; col += kChunkCols) {
      promoted.keep(load_total(tile, col, factor, promoted), col);
      hw::tmem_store(tmem_.out(tile) + col, hw::TmemCells<kChunkCols>{});
    }
    promoted.restart();
  }

  // The epilogue. It goes through shared memory and TMA, since neighbouring threads are a whole row
  // apart in the output and direct stores would not coalesce.
  FAE_DEVICE void store_output(int tile, float factor, Promoted const& promoted, TileRows to) {
#pragma unroll 1
    for (int col = 0; col < Cfg::kHeadDimV; col += kChunkCols) {
      Chunk const chunk = load_total(tile, col, factor, promoted);
      OutTile& stage = shared_.out[warp_][stores_++ % Cfg::kOutStages];
      hw::wait_bulk_reads<Cfg::kOutStages - 1>();
      __syncwarp();
      write(chunk, stage);
      hw::fence_async_proxy();
      __syncwarp();
      map_.store(stage, to, col);
    }
  }

  static FAE_DEVICE void write(Chunk const& chunk, OutTile& stage) {
    auto const word = [&](int col) { return pack_pair<Cfg::kDType>(chunk[col], chunk[col + 1]); };
#pragma unroll
    for (int col = 0; col < kChunkCols; col += 8) {
      int const byte = typename OutTile::ByteSwizzle{}(2 * OutTile::offset(lane_index(), col));
      *reinterpret_cast<uint4*>(stage.values + byte / 2) = {word(col), word(col + 2), word(col + 4),
                                                            word(col + 6)};
    }
  }

  TileMap<OutTile> const& map_;
  typename Config::SharedStorage& shared_;
  Tmem const tmem_;
  int const warp_;  // among the correction warps
  uint32_t phase_ = 0;
  uint32_t stores_ = 0;
  int steps_done_;  // in this work tile, including the current step
};

}  // namespace fae::sm100
