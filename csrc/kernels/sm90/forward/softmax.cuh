// A forward math warp's softmax: from a tile's scores to P, while the PV of the tile before runs.
#pragma once

#include "common/attention/softmax.cuh"
#include "kernels/sm90/forward/mma.cuh"
#include "kernels/sm90/forward/row_max.cuh"
#include "kernels/sm90/forward/score_layout.cuh"

namespace fae::sm90 {

// Each way of weighing leaves P in the products, and no MMA running.
template <class Cfg>
class ForwardSoftmax {
  using Products = ForwardProducts<Cfg>;
  using Scores = Fragment<Cfg::kTileKv>;
  using RowSoftmax = Softmax<Cfg::kDType>;
  static constexpr int kKeys = Cfg::kTileKv;

 public:
  // `weigh_carefully` has two halves, and may skip the second.
  static constexpr int kFirstKeys = kKeys / 2;

  FAE_DEVICE ForwardSoftmax(ForwardParams const& params, Products& products, RowSoftmax& softmax)
      : params_(params), products_(products), softmax_(softmax) {}

  // For an item's first edited scores, with no PV running.
  FAE_DEVICE void weigh_alone(Scores& scores, RowPair limit_slopes) {
    softmax_.update(scores, params_.score, limit_slopes, /*is_first=*/true);
    products_.probs = pack<Cfg::kDType>(scores);
  }

  // Masks the keys from `uncut_keys` on, and finds the maximum. Returns the factors for the output
  // so far.
  FAE_DEVICE RowPair weigh_carefully(Scores& scores, ScoreLayout<Cfg> const& layout, int uncut_keys,
                                     bool is_wide, bool is_first) {
    layout.score_mod().apply_without_mask(scores, params_.score.prescale);
    RowPair highest;
    search<0, kFirstKeys>(scores, layout, uncut_keys, highest);
    if (is_wide) search<kFirstKeys, kKeys>(scores, layout, uncut_keys, highest);
    auto const move = softmax_.move_references(scores, quad_max(highest), params_.score,
                                               layout.limit_slopes(), is_first);
    products_.finish_pv();

    RowPair sums;
    make_probs<0, kFirstKeys>(scores, move.offset, sums);
    if (is_wide) {
      make_probs<kFirstKeys, kKeys>(scores, move.offset, sums);
    } else {
      clear_later_probs();
    }
    softmax_.accept(sums, move);
    return move.factor;
  }

  // For `try_to_weigh`, until the next search.
  FAE_DEVICE RowPair steady_offset() const {
    RowPair offset = softmax_.frozen_offset(params_.score);
    asm volatile("" : "+f"(offset[0]), "+f"(offset[1]));  // or each step works it out again
    return offset;
  }

  // No mask and no maximum. If a row of this warp may have passed its limit, this fails, and
  // `weigh_steadily` must follow. The scores are kept for that, so the warp need not ask the others
  // to repeat QK. Without that barrier in each step, head size 128 gains 2% and 64 gains 4% (H200).
  FAE_DEVICE bool try_to_weigh(Scores const& scores, RowPair offset) {
    RowPair const sums = make_probs_beside_pv(scores, offset);
    bool const in_range = __all_sync(kWholeWarp, softmax_.in_range(sums));
    softmax_.accept({in_range ? sums[0] : 0.f, in_range ? sums[1] : 0.f});
    return in_range;
  }

  // No mask. Finds the maximum and rescales O. Returns whether a row of the warp moved.
  template <bool kPvRuns>
  FAE_DEVICE bool weigh_steadily(Scores& scores) {
    auto const move = softmax_.move_references(scores, row_maximum(scores), params_.score,
                                               RowSoftmax::template limit_slopes<kKeys>());
    RowPair sums;
    // Half of the exponentials fit beside PV.
    exponentiate<0, kKeys / 4>(scores, params_.score.exp_scale_log2, move.offset, sums);
    if constexpr (kPvRuns) {
      compute_now(__float_as_uint(sums[0] + sums[1]));
      products_.finish_pv();
    }
    exponentiate<kKeys / 4, kKeys / 2>(scores, params_.score.exp_scale_log2, move.offset, sums);
    pack_probs<0, kKeys>(scores);
    softmax_.accept(sums, move);
    return rescale(products_.out, move.factor);
  }

 private:
  // These three take keys kBegin to kEnd of the tile.

  template <int kBegin, int kEnd>
  static FAE_DEVICE void search(Scores& scores, ScoreLayout<Cfg> const& layout, int uncut_keys,
                                RowPair& highest) {
    if (uncut_keys < kEnd) layout.template mask_keys<kBegin, kEnd>(scores);
    find_highest<kBegin / 2, kEnd / 2>(scores, highest);
  }

  template <int kBegin, int kEnd>
  FAE_DEVICE void make_probs(Scores& scores, RowPair offset, RowPair& sums) {
    exponentiate<kBegin / 2, kEnd / 2>(scores, params_.score.exp_scale_log2, offset, sums);
    pack_probs<kBegin, kEnd>(scores);
  }

  template <int kBegin, int kEnd>
  FAE_DEVICE void pack_probs(Scores const& probs) {
    auto const packed = pack<Cfg::kDType>(probs);
#pragma unroll
    for (int i = kBegin / 4; i < kEnd / 4; ++i) products_.probs.v[i] = packed.v[i];
  }

  // The compiler would put plain zeros between the next MMAs, which serialises them.
  FAE_DEVICE void clear_later_probs() {
#pragma unroll
    for (int i = kFirstKeys / 4; i < kKeys / 4; ++i) {
      products_.probs.v[i] = opaque_zero();
    }
  }

  // The running PV still reads the last P. So the first exponentials wait in spare registers, and
  // each part of P is written once PV is past it.
  FAE_DEVICE RowPair make_probs_beside_pv(Scores probs, RowPair offset) {
    constexpr int kSpare = ForwardConfig<Cfg>::kConsumers == 2 ? 12 : 8;  // more would spill
    constexpr int kEarlyKeys = Products::kEarlyKeys;
    constexpr int kBesidePv = max(kSpare, kEarlyKeys / 2);
    float const c = params_.score.exp_scale_log2;
    RowPair sums;
    exponentiate<0, kSpare>(probs, c, offset, sums);
    compute_now(__float_as_uint(sums[0] + sums[1]));
    if constexpr (kEarlyKeys > 0) {
      products_.finish_early_pv();
      exponentiate<kSpare, kBesidePv>(probs, c, offset, sums);
      pack_probs<0, kEarlyKeys>(probs);
      products_.pin_early_probs();
      compute_now(__float_as_uint(sums[0] + sums[1]));
    }
    products_.finish_pv();
    exponentiate<kBesidePv, Scores::kSize>(probs, c, offset, sums);
    pack_probs<kEarlyKeys, kKeys>(probs);
    fence_operands(products_.probs);
    return sums;
  }

  ForwardParams const& params_;
  Products& products_;
  RowSoftmax& softmax_;
};

}  // namespace fae::sm90
