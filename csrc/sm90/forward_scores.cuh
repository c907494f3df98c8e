// What a forward step does to one warp's scores besides softmax: changes, mask and dropout.
#pragma once

#include "common/dropout.cuh"
#include "sm90/forward_item.cuh"

namespace fae::sm90 {

// Construct this while QK runs. It works out all that does not depend on the scores.
template <class Row>
class ScoreEdits {
  static constexpr int kKeys = Row::kTileKv;
  static constexpr bool kGeneral = Row::kPath == Path::general;

 public:
  FAE_DEVICE ScoreEdits(ForwardParams const& params, ForwardItem<Row> const& item, int warp,
                        int kv_tile, bool cut)
      : params_(params), cut_(cut) {
    Work const& work = item.work;
    Mask const mask(params.window, work.sequence);
    Corner const corner = {work.tile * Row::kTileQ + 16 * warp, kv_tile * kKeys};
    if (kGeneral && params.score.slopes) {
      slope_ = item.slope;
      distance_ = ScoreChange::first_distance<RowsAre::queries>(mask, corner);
    }
    if (drops()) {
      kept_ = Dropout(params.dropout, work.sequence.batch, work.head)
                  .kept<kKeys, RowsAre::queries>(corner);
    }
    if (cut) visible_ = visible_scores<kKeys, RowsAre::queries>(mask, corner);
  }

  FAE_DEVICE void apply(Fragment<kKeys>& scores) const { apply(scores, params_.score); }

  FAE_DEVICE void apply(Fragment<kKeys>& scores, ScoreParams const& score) const {
    if constexpr (kGeneral) ScoreChange(score, slope_).apply(scores, distance_);
    if (cut_) visible_.fill_others(scores, -kInfinity);
  }

  // `apply_cap` is then all of `apply`, without a branch.
  FAE_DEVICE bool is_only_a_cap() const {
    return kGeneral && params_.score.capped && !params_.score.slopes && !cut_;
  }
  FAE_DEVICE void apply_cap(Fragment<kKeys>& scores) const {
    ScoreChange(params_.score, 0.f).cap(scores);
  }

  FAE_DEVICE void drop(PackedFragment<kKeys>& probs) const {
    if (drops()) kept_.zero_others(probs);
  }

 private:
  FAE_DEVICE bool drops() const { return kGeneral && params_.dropout.threshold != 0; }

  ForwardParams const& params_;
  bool cut_;
  float slope_ = 0.f;
  float distance_ = 0.f;
  FragmentFlags<kKeys> visible_ = {};
  FragmentFlags<kKeys> kept_ = {};
};

}  // namespace fae::sm90
