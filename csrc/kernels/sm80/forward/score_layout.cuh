// The sm80 forward kernel's layout for ScoreMod (common/attention/score_layout.cuh).
#pragma once

#include "common/attention/cache_mask_flags.cuh"
#include "common/attention/softmax.cuh"
#include "common/params/inference.h"

namespace fae::sm80 {

// mma.sync is synchronous, so there is no running MMA to hide the mask's arithmetic under. This
// layout puts it off until `mask`, which keeps its registers free until then.
template <class Cfg>
class ScoreLayout : public FragmentLayout<Cfg::kTileKv, RowsAre::queries> {
  using RowSoftmax = Softmax<Cfg::kDType>;
  static constexpr int kKeys = Cfg::kTileKv;

 public:
  FAE_DEVICE ScoreLayout(MaskOf<Cfg> const& mask, TileCoord coord, float slope, bool needs_mask)
      : mask_(mask), coord_(coord) {
    this->slope_ = slope;
    this->first_distance_ = this->first_distance(mask, coord);
    this->needs_mask_ = needs_mask;
  }

  FAE_DEVICE void mask(Fragment<kKeys>& scores) const {
    if constexpr (kTakesCacheMasks<Cfg>) {
      if (__builtin_expect(mask_.is_given(), false)) return apply_cache_mask(scores);
      seen_[0] = count_visible_keys<kKeys>(mask_, coord_, 0);
      seen_[1] = count_visible_keys<kKeys>(mask_, coord_, 1);
    }
    limit_slopes_ = Cfg::kListsTiles ? RowSoftmax::no_limit_slopes()
                                     : RowSoftmax::template limit_slopes<kKeys>(mask_, coord_);
    (this->visible_ & this->visible_scores(mask_, coord_)).fill_others(scores, -kInfinity);
  }

  // For Softmax::update and VScale::update, after ScoreMod::apply.
  FAE_DEVICE auto const& seen() const { return seen_; }
  FAE_DEVICE RowPair limit_slopes() const { return limit_slopes_; }

 private:
  FAE_DEVICE void apply_cache_mask(Fragment<kKeys>& scores) const {
    CacheMaskFlags<kKeys> const flags(mask_, coord_);
    seen_[0] = flags.counts[0];
    seen_[1] = flags.counts[1];
    limit_slopes_ = RowSoftmax::template limit_slopes<kKeys>(seen_[0], seen_[1]);
    flags.visible.fill_others(scores, -kInfinity);
  }

  MaskOf<Cfg> const& mask_;
  TileCoord coord_;
  mutable int seen_[2] = {kKeys, kKeys};  // how many keys each row sees
  mutable RowPair limit_slopes_ = RowSoftmax::template limit_slopes<kKeys>();
};

}  // namespace fae::sm80
