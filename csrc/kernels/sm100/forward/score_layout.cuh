// The sm100 kernel's layout for ScoreMod (common/attention/score_layout.cuh). A thread holds one
// query's scores against a whole KV tile, so value i belongs to the tile's key i.
#pragma once

#include "common/attention/score_mod.cuh"
#include "kernels/sm100/forward/config.cuh"
#include "kernels/sm100/tmem_row.cuh"

namespace fae::sm100 {

template <class Cfg>
class ScoreLayout {
  static constexpr int kKeys = Cfg::kTileKv;

 public:
  using Scores = TmemRow<kKeys>;

  FAE_DEVICE ScoreLayout(ForwardParams const& params, WorkTile const& work, int row) {
    Mask const mask(params.window, work.sequence);
    keys_ = mask.keys_of(row);
    if constexpr (Cfg::kPath == Path::general) {
      position_ = mask.position(row);
      slope_ = alibi_slope_of(params.score, work.sequence.batch, work.head);
    }
  }

  FAE_DEVICE void move_to(int kv_tile) { first_key_ = kv_tile * kKeys; }

  FAE_DEVICE float alibi_slope(int) const { return slope_; }
  FAE_DEVICE float distance(int i) const { return float(position_ - first_key_) - i; }

  FAE_DEVICE bool needs_mask() const {
    return __any_sync(kWholeWarp, visible().begin > 0 || visible().end < kKeys);
  }
  FAE_DEVICE void mask(Scores& scores) const { scores.fill_outside(visible(), -kInfinity); }

  // How many of the tile's keys the row sees.
  FAE_DEVICE int visible_keys() const {
    return keys_.clamped({first_key_, first_key_ + kKeys}).size();
  }

 private:
  FAE_DEVICE Range visible() const { return keys_.shifted(-first_key_); }

  Range keys_;  // that the row sees
  int first_key_ = 0;
  int position_ = 0;
  float slope_ = 0.f;
};

}  // namespace fae::sm100
