// What a consumer warp needs to know about a tile of scores before they arrive: the layout for
// ScoreMod, dropout's bits, and how many keys each row sees.
#pragma once

#include "common/attention/cache_mask_flags.cuh"
#include "common/attention/dropout.cuh"
#include "common/attention/softmax.cuh"
#include "kernels/sm90/forward/work_tile.cuh"

namespace fae::sm90 {

// Construct this while QK runs, so that its index arithmetic is hidden under the MMAs.
template <class Cfg>
class ScoreLayout : public FragmentLayout<Cfg::kTileKv, RowsAre::queries> {
  using RowSoftmax = Softmax<Cfg::kDType>;
  static constexpr int kKeys = Cfg::kTileKv;
  static constexpr bool kGeneral = Cfg::kPath == Path::general;

 public:
  // Whether ScoreMod::apply_cap is all that an unmasked step needs.
  static FAE_DEVICE bool only_caps(ScoreParams const& params) {
    return Cfg::kBiasStages == 0 && ScoreMod<Cfg::kPath, ScoreLayout>::only_caps(params);
  }

  FAE_DEVICE ScoreLayout(ParamsOf<Cfg> const& params, WarpRows const& rows, int kv_tile,
                         bool needs_mask)
      : params_(params) {
    WorkTile const& work = rows.work;
    Mask const mask(params.window, work.sequence);
    TileCoord const coord = {rows.first_row, kv_tile * kKeys};
    this->needs_mask_ = needs_mask;
    this->visible_ = {};  // read only if needs_mask
    if (kGeneral && params.score.slopes) {
      this->slope_ = rows.slope;
      this->first_distance_ = this->first_distance(mask, coord);
    }
    if (drops()) {
      kept_ = Dropout(params.dropout, work.sequence.batch, work.head)
                  .kept<kKeys, RowsAre::queries>(coord);
    }
    if (!needs_mask) return;
    if constexpr (kTakesCacheMasks<Cfg>) {
      if (__builtin_expect(bool(params.cache_masks), false)) {
        CacheMaskFlags<kKeys> const flags(mask_of<Cfg>(params, work.sequence), coord);
        this->visible_ = flags.visible;
        limit_slopes_ = RowSoftmax::template limit_slopes<kKeys>(flags.counts[0], flags.counts[1]);
        return;
      }
    }
    if constexpr (Cfg::kListsTiles) {
      find_visible_in_list(rows, mask, coord);
    } else {
      find_visible(params.window, work.sequence, coord);
    }
  }

  template <class TileBias>
  FAE_DEVICE ScoreMod<Cfg::kPath, ScoreLayout, TileBias> score_mod(TileBias const& bias) const {
    return {params_.score, *this, bias};
  }

  // Whether a row of the warp may see a key in the second half of the tile. Under a window, the
  // caller knows.
  FAE_DEVICE bool may_see_second_half() const {
    if (!Cfg::kListsTiles || !this->needs_mask_) return true;
    auto const keys = FragmentFlags<kKeys>::within({kKeys / 2, kKeys});
    return __any_sync(kWholeWarp, (this->visible_.rows[0] | this->visible_.rows[1]) & keys);
  }

  FAE_DEVICE void mask(Fragment<kKeys>& scores) const { mask_keys<0, kKeys>(scores); }

  // Masks only the keys from kBegin to kEnd.
  template <int kBegin, int kEnd>
  FAE_DEVICE void mask_keys(Fragment<kKeys>& scores) const {
    Fragment<kKeys> masked = scores;
    this->visible_.fill_others(masked, -kInfinity);
#pragma unroll
    for (int i = kBegin / 2; i < kEnd / 2; ++i) scores[i] = masked[i];
  }

  // For Softmax::update.
  FAE_DEVICE RowPair limit_slopes() const { return limit_slopes_; }

  FAE_DEVICE void drop(PackedFragment<kKeys>& probs) const {
    if (drops()) kept_.zero_others(probs);
  }

 private:
  // Most masks bound a row's keys only on the right. Telling the compiler so saves half of the
  // work, and all branches.
  FAE_DEVICE void find_visible(Window window, Sequence const& sequence, TileCoord coord) {
    if (__builtin_expect(window.left != Window::kUnbounded || window.chunk != 0, false)) {
      Mask const mask(window, sequence);
      this->visible_ = this->visible_scores(mask, coord);
      limit_slopes_ = RowSoftmax::template limit_slopes<kKeys>(mask, coord);
      return;
    }
    Mask const mask({Window::kUnbounded, window.right, 0}, sequence);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int const end = mask.keys_of(coord.lane_row(half)).end;
      this->visible_.rows[half] = FragmentFlags<kKeys>::before(end - coord.lane_col());
      limit_slopes_[half] =
          RescaleRule<Cfg::kDType>::template limit_slope<kKeys>(min(end - coord.col, kKeys));
    }
  }

  FAE_DEVICE void find_visible_in_list(WarpRows const& rows, Mask const& mask, TileCoord coord) {
    BlockMask const& blocks = params_.block_mask;
    auto const kept = MaskFlags<kKeys, RowsAre::queries>::of(
        blocks, rows.work.sequence.batch, coord,
        [&](int key) { return blocks.block_in(rows.block_row, key); });
    this->visible_ = kept.all();
    if (uniform(mask.may_hide_before(coord.col + kKeys)))
      find_visible(params_.window, rows.work.sequence, coord);
    this->visible_ = this->visible_ & kept;
    limit_slopes_ = RowSoftmax::no_limit_slopes();
  }

  FAE_DEVICE bool drops() const { return kGeneral && params_.dropout.threshold != 0; }

  ForwardParams const& params_;
  RowPair limit_slopes_ = RowSoftmax::template limit_slopes<kKeys>();
  FragmentFlags<kKeys> kept_ = {};
};

}  // namespace fae::sm90
