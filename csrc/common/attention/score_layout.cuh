// Where the scores in a thread's registers lie in the attention matrix.
//
// ScoreMod (score_mod.cuh) knows what is done to a score, and a layout knows which query and key
// each register belongs to. A layout stands for one tile of scores, and has these members:
//
//   Scores          the registers, with `kSize` values that are read by [i] and written by set(i)
//   alibi_slope(i)  the slope of value i's head, over ScoreParams::postscale
//   distance(i)     how far value i's query and key are apart, with either sign
//   needs_mask()    whether the mask hides any score of the warp; the same in all lanes
//   mask(scores)    sets the hidden scores to -inf
//
// This file has the layout of an MMA's accumulator, which the sm80 and sm90 forward kernels refine.
// Decode and sm100 each have one of their own.
#pragma once

#include "common/attention/mask_flags.cuh"
#include "common/problem/mask.h"
#include "common/util/fragment.cuh"

namespace fae {

// How many of a fragment's keys one of the lane's queries sees, in all four lanes of its quad.
template <int kCols>
FAE_DEVICE int count_visible_keys(Mask const& mask, TileCoord coord, int half) {
  return mask.keys_of(coord.lane_row(half)).clamped({coord.col, coord.col + kCols}).size();
}

// A warp's 16 consecutive rows of one head, against kCols columns. The constructor does all the
// index arithmetic, so that a kernel can call it while the MMAs that produce the scores still run.
template <int kCols, RowsAre kRowsAre>
class FragmentLayout {
 public:
  using Scores = Fragment<kCols>;
  using Flags = FragmentFlags<kCols>;

  // For a tile without ALiBi, in which every score is visible.
  FragmentLayout() = default;

  FAE_DEVICE FragmentLayout(Mask const& mask, TileCoord coord, float slope, bool needs_mask)
      : slope_(slope), first_distance_(first_distance(mask, coord)), needs_mask_(needs_mask) {
    if (needs_mask) visible_ = visible_scores(mask, coord);
  }

  // Also hides what an attn_mask hides.
  FAE_DEVICE void add_block_mask(BlockMask const& mask, int batch, int head, TileCoord coord) {
    needs_mask_ = true;
    visible_ = visible_ & MaskFlags<kCols, kRowsAre>::of(mask, batch, head, coord);
  }

  FAE_DEVICE float alibi_slope(int) const { return slope_; }
  FAE_DEVICE float distance(int i) const {
    return first_distance_ + float(8 * half_of(i) - col_of(i));
  }

  FAE_DEVICE bool needs_mask() const { return needs_mask_; }
  FAE_DEVICE bool is_visible(int i) const { return visible_[i]; }
  FAE_DEVICE void mask(Scores& scores) const { visible_.fill_others(scores, -kInfinity); }

 protected:
  // The row's position minus the column's, for the lane's first value.
  static FAE_DEVICE float first_distance(Mask const& mask, TileCoord coord) {
    return float(kRowsAre == RowsAre::queries
                     ? mask.position(coord.lane_row(0)) - coord.lane_col()
                     : coord.lane_row(0) - mask.position(coord.lane_col()));
  }

  static FAE_DEVICE Flags visible_scores(Mask const& mask, TileCoord coord) {
    Flags flags;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int const row = coord.lane_row(half);
      Range const cols = kRowsAre == RowsAre::queries ? mask.keys_of(row) : mask.queries_of(row);
      flags.rows[half] = flags.within(cols.shifted(-coord.lane_col()));
    }
    return flags;
  }

  float slope_ = 0.f;
  float first_distance_ = 0.f;
  bool needs_mask_ = false;
  Flags visible_ = Flags::all();
};

}  // namespace fae
