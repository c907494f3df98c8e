// What a forward step does to one warp's scores besides softmax: changes, mask and dropout.
#pragma once

#include "common/attention/dropout.cuh"
#include "common/attention/softmax.cuh"
#include "kernels/sm90/forward/work_tile.cuh"

namespace fae::sm90 {

// Construct this while QK runs. It works out all that does not depend on the scores.
template <class Cfg>
class ScoreEdits {
  using RowSoftmax = Softmax<Cfg::kDType>;
  static constexpr int kKeys = Cfg::kTileKv;
  static constexpr bool kGeneral = Cfg::kPath == Path::general;

 public:
  FAE_DEVICE ScoreEdits(ForwardParams const& params, ForwardWorkTile<Cfg> const& item, int warp,
                        int kv_tile, bool cut)
      : ScoreEdits(params, item.view_of(warp), kv_tile, cut) {}

  FAE_DEVICE ScoreEdits(ForwardParams const& params, WarpRows const& rows, int kv_tile, bool cut)
      : params_(params), cut_(cut) {
    WorkTile const& work = rows.work;
    Mask const mask(params.window, work.sequence);
    TileCoord const coord = {rows.first_row, kv_tile * kKeys};
    if (kGeneral && params.score.slopes) {
      slope_ = rows.slope;
      distance_ = ScoreChange::first_distance<RowsAre::queries>(mask, coord);
    }
    if (drops()) {
      kept_ = Dropout(params.dropout, work.sequence.batch, work.head)
                  .kept<kKeys, RowsAre::queries>(coord);
    }
    if (cut) find_visible(params.window, work.sequence, coord);
  }

  FAE_DEVICE void apply(Fragment<kKeys>& scores) const { apply(scores, params_.score); }

  FAE_DEVICE void apply(Fragment<kKeys>& scores, ScoreParams const& score) const {
    change(scores, score);
    if (cut_) mask<0, kKeys>(scores);
  }

  // The two parts of `apply`.
  FAE_DEVICE void change(Fragment<kKeys>& scores, ScoreParams const& score) const {
    if constexpr (kGeneral) ScoreChange(score, slope_).apply(scores, distance_);
  }

  template <int kBegin, int kEnd>  // columns
  FAE_DEVICE void mask(Fragment<kKeys>& scores) const {
    Fragment<kKeys> masked = scores;
    visible_.fill_others(masked, -kInfinity);
#pragma unroll
    for (int i = kBegin / 2; i < kEnd / 2; ++i) scores[i] = masked[i];
  }

  // In a tile that is not cut, `apply_cap` is then all of `apply`, without a branch.
  static FAE_DEVICE bool only_cap(ScoreParams const& score) {
    return kGeneral && score.capped && !score.slopes;
  }
  FAE_DEVICE void apply_cap(Fragment<kKeys>& scores) const {
    ScoreChange(params_.score, 0.f).cap(scores);
  }

  // For Softmax::update.
  FAE_DEVICE RowPair limit_slopes() const { return limit_slopes_; }

  FAE_DEVICE void drop(PackedFragment<kKeys>& probs) const {
    if (drops()) kept_.zero_others(probs);
  }

 private:
  // Most masks only end a row's keys. Saying so spares half of the work, and all branches.
  FAE_DEVICE void find_visible(Window window, Sequence const& sequence, TileCoord coord) {
    if (__builtin_expect(window.left != Window::kUnbounded || window.chunk != 0, false)) {
      Mask const mask(window, sequence);
      visible_ = visible_scores<kKeys, RowsAre::queries>(mask, coord);
      limit_slopes_ = RowSoftmax::template limit_slopes<kKeys>(mask, coord);
      return;
    }
    Mask const mask({Window::kUnbounded, window.right, 0}, sequence);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int const end = mask.keys_of(coord.lane_row(half)).end;
      visible_.rows[half] = FragmentFlags<kKeys>::before(end - coord.lane_col());
      limit_slopes_[half] =
          RescaleRule<Cfg::kDType>::template limit_slope<kKeys>(min(end - coord.col, kKeys));
    }
  }

  FAE_DEVICE bool drops() const { return kGeneral && params_.dropout.threshold != 0; }

  ForwardParams const& params_;
  bool cut_;
  float slope_ = 0.f;
  float distance_ = 0.f;
  FragmentFlags<kKeys> visible_ = {};
  RowPair limit_slopes_ = RowSoftmax::template limit_slopes<kKeys>();
  FragmentFlags<kKeys> kept_ = {};
};

}  // namespace fae::sm90
