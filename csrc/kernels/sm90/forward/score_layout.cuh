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
  using Base = FragmentLayout<Cfg::kTileKv, RowsAre::queries>;
  using RowSoftmax = Softmax<kMmaDType<Cfg>>;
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
    Query const lane_queries[] = {query_in(rows, 0), query_in(rows, 1)};
    int const queries[] = {lane_queries[0].token, lane_queries[1].token};
    if (kGeneral && params.score.slopes) find_alibi(rows, mask, lane_queries, coord);
    if (drops()) {
      kept_ = Dropout(params.dropout, work.sequence.batch, work.head)
                  .kept<kKeys, RowsAre::queries>(coord);
    }
    if (!needs_mask) return;
    if constexpr (kTakesCacheMasks<Cfg>) {
      if (__builtin_expect(bool(params.cache_masks), false)) {
        CacheMaskFlags<kKeys> const flags(mask_of<Cfg>(params, work.sequence), queries, coord.col);
        this->visible_ = flags.visible;
        limit_slopes_ = RowSoftmax::template limit_slopes<kKeys>(flags.counts[0], flags.counts[1]);
        return;
      }
    }
    if constexpr (Cfg::kListsTiles) {
      find_visible_in_list(rows, mask, queries, coord);
    } else {
      find_visible(params.window, work.sequence, queries, coord);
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

  // Interleaved rows differ in their heads, and lie no fixed number of queries apart.
  FAE_DEVICE float alibi_slope(int i) const {
    return kIsPrefill<Cfg> ? slopes_[half_of(i)] : this->slope_;
  }
  FAE_DEVICE float distance(int i) const {
    return kIsPrefill<Cfg> ? first_distances_[half_of(i)] - float(col_of(i)) : Base::distance(i);
  }

  // For Softmax::update.
  FAE_DEVICE RowPair limit_slopes() const { return limit_slopes_; }

  FAE_DEVICE void drop(PackedFragment<kKeys>& probs) const {
    if (drops()) kept_.zero_others(probs);
  }

 private:
  FAE_DEVICE Query query_in(WarpRows const& rows, int half) const {
    int const row = TileCoord{rows.first_row, 0}.lane_row(half);
    return kIsPrefill<Cfg> ? params_.schedule.query_in(row, rows.work.head)
                           : Query{row, rows.work.head};
  }

  FAE_DEVICE void find_alibi(WarpRows const& rows, Mask const& mask, Query const (&queries)[2],
                             TileCoord coord) {
    if constexpr (kIsPrefill<Cfg>) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        slopes_[half] = alibi_slope_of(params_.score, rows.work.sequence.batch, queries[half].head);
        first_distances_[half] = mask.position(queries[half].token) - coord.lane_col();
      }
    } else {
      this->slope_ = rows.slope;
      this->first_distance_ = this->first_distance(mask, coord);
    }
  }

  // Most masks bound a row's keys only on the right. Telling the compiler so saves half of the
  // work, and all branches.
  FAE_DEVICE void find_visible(Window window, Sequence const& sequence, int const (&queries)[2],
                               TileCoord coord) {
    if (__builtin_expect(window.left != Window::kUnbounded || window.chunk != 0, false)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Range const keys = Mask(window, sequence).keys_of(queries[half]);
        this->visible_.rows[half] = FragmentFlags<kKeys>::within(keys.shifted(-coord.lane_col()));
        limit_slopes_[half] = RescaleRule<kMmaDType<Cfg>>::template limit_slope<kKeys>(
            keys.clamped({coord.col, coord.col + kKeys}).size());
      }
      return;
    }
    Mask const mask({Window::kUnbounded, window.right, 0}, sequence);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int const end = mask.keys_of(queries[half]).end;
      this->visible_.rows[half] = FragmentFlags<kKeys>::before(end - coord.lane_col());
      limit_slopes_[half] =
          RescaleRule<kMmaDType<Cfg>>::template limit_slope<kKeys>(min(end - coord.col, kKeys));
    }
  }

  FAE_DEVICE void find_visible_in_list(WarpRows const& rows, Mask const& mask,
                                       int const (&queries)[2], TileCoord coord) {
    BlockMask const& blocks = params_.block_mask;
    auto const kept = MaskFlags<kKeys, RowsAre::queries>::of(
        blocks, rows.work.sequence.batch, coord,
        [&](int key) { return blocks.block_in(rows.block_row, key); });
    this->visible_ = kept.all();
    if (uniform(mask.may_hide_before(coord.col + kKeys)))
      find_visible(params_.window, rows.work.sequence, queries, coord);
    this->visible_ = this->visible_ & kept;
    limit_slopes_ = RowSoftmax::no_limit_slopes();
  }

  FAE_DEVICE bool drops() const { return kGeneral && params_.dropout.threshold != 0; }

  ForwardParams const& params_;
  RowPair limit_slopes_ = RowSoftmax::template limit_slopes<kKeys>();
  FragmentFlags<kKeys> kept_ = {};
  RowPair slopes_ = {}, first_distances_ = {};  // only in a prefill kernel
};

}  // namespace fae::sm90
