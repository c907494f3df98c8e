// A consumer warp of the Hopper backward kernel for wide heads. Its warpgroup computes 64 rows of
// each work tile.
#pragma once

#include "kernels/sm90/wide_backward/config.cuh"

namespace fae::sm90::wide_backward {

template <DType kDType>
class Consumer {
 public:
  // `warp` is the index among the consumer warps.
  FAE_DEVICE Consumer(BackwardParams const& params, SharedStorage& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  FAE_DEVICE void run() {
#pragma unroll 1
    for (;; work_.release()) {
      Work const& work = shared_.work[work_.wait_full()];
      int const kind = uniform(work.kind);
      if (kind == Work::end) return;
      if (kind == Work::scores) {
        compute_scores(work.score_tile, work.needs_mask);
      } else {
        compute_gradient(work.gradient_tile, uniform(work.gradient_steps));
      }
    }
  }

 private:
  FAE_DEVICE void compute_scores(ScoreTile const& tile, bool needs_mask) {
    Stats::Fetched const fetched = fetch_stats(params_, tile);
    Fragment<kTileRows> const scores = sum_over_channels(params_.q.cols);
    Stats& stats = shared_.stats[warp_];
    stats.store(fetched);
    __syncwarp();
    Fragment<kTileRows> const dprobs = sum_over_channels(params_.v.cols);
#pragma unroll
    for (int col = 0; col < kTileRows; col += kSoftmaxCols) {
      TileCoord const coord = {first_row(), col};
      auto const [probs, dscores] = differentiate_softmax<kDType>(
          params_, tile, needs_mask, stats, coord, cols_from(scores, col), cols_from(dprobs, col));
      store(probs, tile.slot, SlotPart::probs, coord);
      store(dscores, tile.slot, SlotPart::dscores, coord);
    }
  }

  // S' or dP'.
  FAE_DEVICE Fragment<kTileRows> sum_over_channels(int channels) {
    return main_loop<kTileRows>(ceil_div(channels, kStepDepth), [&](auto& sum, Stage& stage) {
      issue(sum, own_rows(stage.a), stage.b.operand<Major::K, kTileRows>());
    });
  }

  FAE_DEVICE void compute_gradient(GradientTile const& tile, int steps) {
    auto const multiply_by_channels = [&](auto a_of) {
      return main_loop<kGradientCols>(steps, [&](auto& sum, Stage& stage) {
        issue(sum, a_of(stage), stage.b_channels.operand<Major::MN, kGradientCols>());
      });
    };
    if (uniform(tile.of == Gradient::dq)) {
      add(multiply_by_channels([&](Stage& stage) { return own_cols(stage.a_transposed); }), tile);
    } else {
      add(multiply_by_channels([&](Stage& stage) { return own_rows(stage.a); }), tile);
    }
  }

  // While one warpgroup waits for its step, the other's MMAs keep the tensor cores busy.
  template <int kCols, class IssueStep>
  FAE_DEVICE Fragment<kCols> main_loop(int steps, IssueStep issue_step) {
    Fragment<kCols> sum = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      issue_step(sum, shared_.stages[operands_.wait_full()]);
      wgmma_wait<0>(sum);
      operands_.release();
    }
    return sum;
  }

  template <int kCols, class A, class B>
  static FAE_DEVICE void issue(Fragment<kCols>& sum, A a, B b) {
    wgmma_issue<kDType>(Accumulate::yes, sum, a, b);
  }

  // The warpgroup's part of `a`.
  FAE_DEVICE auto own_rows(KMajorTile const& a) const {
    return a.operand<Major::K, kWarpgroupRows>(first_row() & -kWarpgroupRows);
  }
  FAE_DEVICE auto own_cols(MMajorTile const& a) const {
    return a.operand<Major::MN, kWarpgroupRows>(0, first_row() & -kWarpgroupRows);
  }

  static FAE_DEVICE Fragment<kSoftmaxCols> cols_from(Fragment<kTileRows> const& all, int col) {
    Fragment<kSoftmaxCols> part;
#pragma unroll
    for (int i = 0; i < part.kSize; ++i) part[i] = all[col / 2 + i];
    return part;
  }

  FAE_DEVICE void store(PackedFragment<kSoftmaxCols> const& packed, int slot, SlotPart part,
                        TileCoord coord) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint16_t* const row = slots_of(params_).at(slot, coord.lane_row(half), int(part));
#pragma unroll
      for (int col = 0; col < kSoftmaxCols; col += 32) {
        uint32_t const* const words = packed.v + col / 4 + half;
        reinterpret_cast<uint4*>(row + coord.col + col)[lane_index() % 4] =
            shared_.store_stages[warp_].regroup({words[0], words[2], words[4], words[6]});
      }
    }
  }

  // No other work tile of the phase adds to these sums. The reduction only saves a load.
  FAE_DEVICE void add(Fragment<kGradientCols> const& terms, GradientTile const& tile) const {
    GradientSums const sums(params_, tile, {first_row(), 0});
#pragma unroll
    for (int i = 0; i < terms.kSize; i += 4) {
      if (col_of(i) >= sums.cols) break;
      red_add(sums.blocks + 32 * i + 4 * lane_index(),
              {terms[i], terms[i + 1], terms[i + 2], terms[i + 3]});
    }
  }

  FAE_DEVICE int first_row() const { return 16 * warp_; }

  BackwardParams const& params_;
  SharedStorage& shared_;
  int const warp_;
  PipelineState<kStages> operands_{shared_.operand_pipeline};
  PipelineState<kWorkStages> work_{shared_.work_pipeline};
};

}  // namespace fae::sm90::wide_backward
