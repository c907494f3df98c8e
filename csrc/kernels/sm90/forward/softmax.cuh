// A consumer warp's softmax step, which turns a tile's scores into P while the previous tile's PV
// runs. The maths is in attention/softmax.cuh. This file orders its parts around the wait for that
// PV, which reads the registers of P until it is done.
#pragma once

#include "common/attention/softmax.cuh"
#include "kernels/sm90/forward/mma.cuh"
#include "kernels/sm90/forward/row_max.cuh"
#include "kernels/sm90/forward/score_layout.cuh"

namespace fae::sm90 {

// Each kind of step leaves P in `mma`, and no MMA running.
template <class Cfg>
class ForwardSoftmax {
  using Mma = ForwardMma<Cfg>;
  using Scores = Fragment<Cfg::kTileKv>;
  using RowSoftmax = Softmax<kMmaDType<Cfg>>;
  static constexpr int kKeys = Cfg::kTileKv;

 public:
  // `run_masked` works in two halves, and skips the second if the consumer sees none of its keys.
  static constexpr int kHalfKeys = kKeys / 2;

  FAE_DEVICE ForwardSoftmax(ForwardParams const& params, Mma& mma, RowSoftmax& softmax)
      : params_(params), mma_(mma), softmax_(softmax) {}

  // For the CTA's first tile, after ScoreMod and with no PV running.
  FAE_DEVICE void run_first(Scores& scores, RowPair limit_slopes) {
    softmax_.update(scores, params_.score, limit_slopes, /*is_first=*/true);
    mma_.probs = pack<kMmaDType<Cfg>>(scores);
  }

  // Applies ScoreMod, masking the keys from `mask_begin` on, and searches for the maximum. Returns
  // the factors by which O must be rescaled.
  template <class TileBias>
  FAE_DEVICE RowPair run_masked(Scores& scores, ScoreLayout<Cfg> const& layout,
                                TileBias const& bias, int mask_begin, bool sees_second_half,
                                bool is_first) {
    sees_second_half &= layout.may_see_second_half();
    layout.score_mod(bias).apply_without_mask(scores, params_.score.prescale);
    RowPair tile_max;
    mask_and_find_max<0, kHalfKeys>(scores, layout, mask_begin, tile_max);
    if (sees_second_half) mask_and_find_max<kHalfKeys, kKeys>(scores, layout, mask_begin, tile_max);
    auto const rescaling = softmax_.update_row_max(scores, quad_max(tile_max), params_.score,
                                                   layout.limit_slopes(), is_first);
    mma_.wait_pv();

    RowPair sums;
    make_probs<0, kHalfKeys>(scores, rescaling.offset, sums);
    if (sees_second_half) {
      make_probs<kHalfKeys, kKeys>(scores, rescaling.offset, sums);
    } else {
      clear_second_half();
    }
    softmax_.accept(sums, rescaling);
    return rescaling.factor;
  }

  // The offset for `try_without_max`, which is valid until the next search for the maximum.
  FAE_DEVICE RowPair frozen_offset() const {
    RowPair offset = softmax_.frozen_offset(params_.score);
    // Without this fence, each step would compute the offset again.
    asm volatile("" : "+f"(offset[0]), "+f"(offset[1]));
    return offset;
  }

  // Speculative softmax on a full tile. If a row of this warp may have exceeded its limit, this
  // returns false, and `run_unmasked` must follow. The scores are kept for that, so the warp need
  // not ask the rest of its warpgroup to repeat QK. Saving that barrier in each step gains 2% at
  // head size 128, and 4% at 64 (H200).
  FAE_DEVICE bool try_without_max(Scores const& scores, RowPair offset) {
    RowPair const sums = make_probs_beside_pv(scores, offset);
    bool const in_range = __all_sync(kWholeWarp, softmax_.in_range(sums));
    softmax_.accept({in_range ? sums[0] : 0.f, in_range ? sums[1] : 0.f});
    return in_range;
  }

  // Searches a full tile for the maximum, and rescales O. Returns whether any row max of the warp
  // changed.
  template <bool kPvRuns>
  FAE_DEVICE bool run_unmasked(Scores& scores) {
    auto const rescaling = softmax_.update_row_max(scores, row_maximum(scores), params_.score,
                                                   RowSoftmax::template limit_slopes<kKeys>());
    RowPair sums;
    // Half of the exponentials fit beside PV.
    exponentiate<0, kKeys / 4>(scores, params_.score.exp_scale_log2, rescaling.offset, sums);
    if constexpr (kPvRuns) {
      compute_now(__float_as_uint(sums[0] + sums[1]));
      mma_.wait_pv();
    }
    exponentiate<kKeys / 4, kKeys / 2>(scores, params_.score.exp_scale_log2, rescaling.offset,
                                       sums);
    pack_probs<0, kKeys>(scores);
    softmax_.accept(sums, rescaling);
    return rescale(mma_.out, rescaling.factor);
  }

 private:
  // These three take keys kBegin to kEnd of the tile.

  template <int kBegin, int kEnd>
  static FAE_DEVICE void mask_and_find_max(Scores& scores, ScoreLayout<Cfg> const& layout,
                                           int mask_begin, RowPair& tile_max) {
    if (mask_begin < kEnd) layout.template mask_keys<kBegin, kEnd>(scores);
    find_lane_max<kBegin / 2, kEnd / 2>(scores, tile_max);
  }

  template <int kBegin, int kEnd>
  FAE_DEVICE void make_probs(Scores& scores, RowPair offset, RowPair& sums) {
    exponentiate<kBegin / 2, kEnd / 2>(scores, params_.score.exp_scale_log2, offset, sums);
    pack_probs<kBegin, kEnd>(scores);
  }

  template <int kBegin, int kEnd>
  FAE_DEVICE void pack_probs(Scores const& probs) {
    auto const packed = pack<kMmaDType<Cfg>>(probs);
#pragma unroll
    for (int i = kBegin / 4; i < kEnd / 4; ++i) mma_.probs.v[i] = packed.v[i];
  }

  // The compiler would move the writes of plain zeros between the next MMAs, which serialises them.
  FAE_DEVICE void clear_second_half() {
#pragma unroll
    for (int i = kHalfKeys / 4; i < kKeys / 4; ++i) {
      mma_.probs.v[i] = opaque_zero();
    }
  }

  // The running PV still reads the previous P. So the first exponentials wait in spare registers,
  // and each part of P is overwritten once PV is past it.
  FAE_DEVICE RowPair make_probs_beside_pv(Scores probs, RowPair offset) {
    constexpr int kSpare = ForwardConfig<Cfg>::kConsumers == 2 ? 12 : 8;  // more would spill
    constexpr int kEarlyKeys = Mma::kEarlyKeys;
    constexpr int kBesidePv = max(kSpare, kEarlyKeys / 2);
    float const c = params_.score.exp_scale_log2;
    RowPair sums;
    exponentiate<0, kSpare>(probs, c, offset, sums);
    compute_now(__float_as_uint(sums[0] + sums[1]));
    if constexpr (kEarlyKeys > 0) {
      mma_.wait_early_pv();
      exponentiate<kSpare, kBesidePv>(probs, c, offset, sums);
      pack_probs<0, kEarlyKeys>(probs);
      mma_.pin_early_probs();
      compute_now(__float_as_uint(sums[0] + sums[1]));
    }
    mma_.wait_pv();
    exponentiate<kBesidePv, Scores::kSize>(probs, c, offset, sums);
    pack_probs<kEarlyKeys, kKeys>(probs);
    fence_operands(mma_.probs);
    return sums;
  }

  ForwardParams const& params_;
  Mma& mma_;
  RowSoftmax& softmax_;
};

}  // namespace fae::sm90
