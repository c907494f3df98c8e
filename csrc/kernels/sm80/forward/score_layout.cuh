// The sm80 forward kernel's layout for ScoreMod (common/attention/score_layout.cuh).
#pragma once

#include "common/attention/softmax.cuh"

namespace fae::sm80 {

// mma.sync is synchronous, so there is no running MMA to hide the mask's arithmetic under. This
// layout puts it off until `mask`, which keeps its registers free until then.
template <class Cfg>
class ScoreLayout : public FragmentLayout<Cfg::kTileKv, RowsAre::queries> {
  using RowSoftmax = Softmax<Cfg::kDType>;
  static constexpr int kKeys = Cfg::kTileKv;

 public:
  FAE_DEVICE ScoreLayout(Mask const& mask, TileCoord coord, float slope, bool needs_mask)
      : mask_(mask), coord_(coord) {
    this->slope_ = slope;
    this->first_distance_ = this->first_distance(mask, coord);
    this->needs_mask_ = needs_mask;
  }

  FAE_DEVICE void mask(Fragment<kKeys>& scores) const {
    limit_slopes_ = Cfg::kListsTiles ? RowSoftmax::no_limit_slopes()
                                     : RowSoftmax::template limit_slopes<kKeys>(mask_, coord_);
    (this->visible_ & this->visible_scores(mask_, coord_)).fill_others(scores, -kInfinity);
  }

  // For Softmax::update, after ScoreMod::apply.
  FAE_DEVICE RowPair limit_slopes() const { return limit_slopes_; }

 private:
  Mask const& mask_;
  TileCoord coord_;
  mutable RowPair limit_slopes_ = RowSoftmax::template limit_slopes<kKeys>();
};

}  // namespace fae::sm80
