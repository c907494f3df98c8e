// A softmax warp: turns 32 rows of one query tile's S into P, with a thread to each row.
#pragma once

#include "kernels/sm100/forward/row_edits.cuh"
#include "kernels/sm100/forward/row_softmax.cuh"

namespace fae::sm100 {

template <class Cfg>
class ForwardSoftmax {
  using Config = ForwardConfig<Cfg>;
  using WorkInfo = typename Config::WorkInfo;
  using Softmax = RowSoftmax<Cfg>;

 public:
  FAE_DEVICE ForwardSoftmax(InferenceParams const& params, typename Config::SharedStorage& shared,
                            TensorMemory memory, int warp)
      : params_(params),
        shared_(shared),
        memory_(memory.lanes_of(warp)),
        tile_(floor_div(warp, kWarpgroupWarps)),
        score_pipeline_(shared.score_pipeline[tile_]),
        factor_pipeline_(shared.factor_pipeline[tile_]) {}

  FAE_DEVICE void run() {
    for (WorkConsumer items(shared_.work_pipeline); items.next(); items.release_current()) {
      WorkInfo const& item = items.current();
      int const row = item.first_row(tile_) + row_in_tile();
      RowEdits<Cfg> edits(params_, item, row);
      Softmax softmax(params_.score);
      int const first = uniform(item.kv_tiles.begin), last = uniform(item.kv_tiles.end) - 1;
      for (int kv_tile = last; kv_tile >= first; --kv_tile) {
        edits.move_to(kv_tile);
        step(softmax, edits, kv_tile == last);
      }
      finish(softmax, edits.unit(), item.work, row);
    }
  }

 private:
  FAE_DEVICE void step(Softmax& softmax, RowEdits<Cfg>& edits, bool opens_item) {
    typename Softmax::Scores scores;
    score_pipeline_.wait_full();
    hw::fence_after_sync();
    scores.load(memory_.scores(tile_));
    edits.apply(scores);

    // The factor goes first, so that O is rescaled beside the exponentials. There is room for it:
    // this S followed a PV that had to wait until the factor before was used.
    float const factor = softmax.admit(scores) * edits.change_unit();
    if (!opens_item) send(factor);

#pragma unroll
    for (int run = 0; run < scores.kRuns; ++run) {
      constexpr int kCells = kRunCols * bytes_of(Config::kElement) / 4;
      hw::start_store(memory_.probs(tile_) + run * kCells, softmax.exponentiate(scores, run));
    }
    hw::wait_stores();
    hw::fence_before_sync();
    score_pipeline_.release();
    softmax.accept(edits.seen());
  }

  FAE_DEVICE void finish(Softmax const& softmax, float unit, WorkTile const& work, int row) {
    auto const result = softmax.finish(params_.sinks ? params_.sinks(work.head) : -kInfinity);
    factor_pipeline_.wait_empty();
    send(result.factor * unit);
    Span const queries = work.sequence.q;
    if (params_.lse && row < queries.len) {
      params_.lse(work.sequence.batch, work.head, queries.start + row) = result.lse;
    }
  }

  FAE_DEVICE void send(float factor) {
    shared_.factors[tile_][row_in_tile()] = factor;
    factor_pipeline_.publish();
  }

  static FAE_DEVICE int row_in_tile() { return threadIdx.x % kMmaRows; }

  InferenceParams const& params_;
  typename Config::SharedStorage& shared_;
  TensorMemory const memory_;
  int const tile_;
  hw::PipelineState<1> score_pipeline_;
  hw::PipelineState<1> factor_pipeline_;
};

}  // namespace fae::sm100
