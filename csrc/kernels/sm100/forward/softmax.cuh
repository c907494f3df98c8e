// The softmax warps of the sm100 forward kernel. Each owns 32 rows of one query tile, with one
// thread per row. A step loads S from TMEM, sends the correction warp its factor for O, and stores
// P back to TMEM. row_softmax.cuh has the arithmetic.
#pragma once

#include "kernels/sm100/forward/row_descales.cuh"
#include "kernels/sm100/forward/row_softmax.cuh"
#include "kernels/sm100/forward/score_layout.cuh"

namespace fae::sm100 {

template <class Cfg>
class ForwardSoftmax {
  using Config = ForwardConfig<Cfg>;
  using WorkInfo = typename Config::WorkInfo;
  using Softmax = RowSoftmax<Cfg>;

 public:
  FAE_DEVICE ForwardSoftmax(InferenceParams const& params, typename Config::SharedStorage& shared,
                            Tmem tmem, int warp)
      : params_(params),
        shared_(shared),
        tmem_(tmem.lanes_of(warp)),
        tile_(floor_div(warp, kWarpgroupWarps)),
        score_pipeline_(shared.score_pipeline[tile_]),
        scale_pipeline_(shared.scale_pipeline[tile_]) {}

  FAE_DEVICE void run() {
    for (WorkConsumer work_tiles(shared_.work_pipeline); work_tiles.next();
         work_tiles.release_current()) {
      WorkInfo const& item = work_tiles.current();
      int const row = item.first_row(tile_) + row_in_tile();
      ScoreLayout<Cfg> layout(params_, item.work, row);
      RowDescales<Cfg> descales(params_, item, row);
      Softmax softmax(params_.score);
      BandTiles const kv_tiles = item.kv_tiles.with([](int bound) { return uniform(bound); });
      for (int const kv_tile : kv_tiles) {
        layout.move_to(kv_tile);
        descales.move_to(kv_tile);
        step(softmax, layout, descales, kv_tile == kv_tiles.first());
      }
      finalize(softmax, descales.v_scale(), item.work, row);
    }
  }

 private:
  FAE_DEVICE void step(Softmax& softmax, ScoreLayout<Cfg> const& layout, RowDescales<Cfg>& descales,
                       bool is_first_step) {
    typename Softmax::Scores scores;
    score_pipeline_.wait_full();
    hw::fence_after_thread_sync();
    scores.load(tmem_.scores(tile_));
    ScoreMod<Cfg::kPath, ScoreLayout<Cfg>> const score_mod(params_.score, layout);
    if constexpr (Config::kIsE4m3) {
      score_mod.apply(scores, descales.score_descale(), descales.score_offset());
    } else {
      score_mod.apply(scores);
    }

    // The factor is sent first, so that O is rescaled while the exponentials are computed. Its
    // stage is known to be empty: this S was issued after a PV that had to wait until the previous
    // factor had been used.
    float const factor =
        softmax.update_row_max(scores) * descales.update_v_scale(layout.visible_keys());
    if (!is_first_step) publish_scale(factor);

#pragma unroll
    for (int chunk = 0; chunk < scores.kChunks; ++chunk) {
      constexpr int kCells = kChunkCols * bytes_of(Config::kElement) / 4;
      hw::tmem_store(tmem_.probs(tile_) + chunk * kCells, softmax.exponentiate(scores, chunk));
    }
    hw::wait_stores();
    hw::fence_before_thread_sync();
    score_pipeline_.release();
    softmax.update_row_sum(layout.visible_keys());
  }

  // Sends the factor that turns O into the output, and stores the lse.
  FAE_DEVICE void finalize(Softmax const& softmax, float v_scale, WorkTile const& work, int row) {
    auto const result = softmax.finalize(params_.sinks ? params_.sinks(work.head) : -kInfinity);
    scale_pipeline_.wait_empty();
    publish_scale(result.factor * v_scale);
    Span const queries = work.sequence.q;
    if (params_.lse && row < queries.len) {
      params_.lse(work.sequence.batch, work.head, queries.start + row) = result.lse;
    }
  }

  FAE_DEVICE void publish_scale(float factor) {
    shared_.o_scales[tile_][row_in_tile()] = factor;
    scale_pipeline_.publish();
  }

  static FAE_DEVICE int row_in_tile() { return threadIdx.x % kMmaRows; }

  InferenceParams const& params_;
  typename Config::SharedStorage& shared_;
  Tmem const tmem_;
  int const tile_;
  hw::PipelineState<1> score_pipeline_;
  hw::PipelineState<1> scale_pipeline_;
};

}  // namespace fae::sm100
