// What the work tiles of a backward kernel for wide heads (schedule/rounds.h) read and write, and
// the arithmetic between its products. The sm80 and sm90 kernels differ only in their GEMMs.
#pragma once

#include "common/attention/softmax_backward.cuh"

namespace fae::wide_backward {

// A step of either main loop sums over this many channels, queries or keys.
inline constexpr int kStepDepth = 64;
inline constexpr int kStepsPerTerm = kTileRows / kStepDepth;

// The buffer of P' and dS' as a tensor: a slot is a batch entry of kTileRows keys, with these two
// as its heads and the queries as its columns.
enum class SlotPart { probs, dscores };

FAE_PORTABLE TensorView slots_of(BackwardParams const& params) {
  return {.data = params.rounds.slots,
          .batch_stride = RoundPlan::kSlotValues,
          .row_stride = kTileRows,
          .head_stride = kTileRows * kTileRows,
          .cols = kTileRows};
}

using Stats = RowStats<kTileRows>;

FAE_DEVICE Stats::Fetched fetch_stats(BackwardParams const& params, ScoreTile const& tile) {
  return fae::fetch_stats<kTileRows>(params, tile.sequence, tile.head, tile.q_tile * kTileRows);
}

// A warp turns so many queries at a time into P' and dS'. More would not fit its registers.
inline constexpr int kSoftmaxCols = 64;

struct SlotFragments {
  PackedFragment<kSoftmaxCols> probs, dscores;
};

// Takes a warp's fragments of S' and dP', which begin at `in_tile`.
template <DType kDType>
FAE_DEVICE SlotFragments differentiate_softmax(BackwardParams const& params, ScoreTile const& tile,
                                               bool needs_mask, Stats const& stats,
                                               TileCoord in_tile, Fragment<kSoftmaxCols> scores,
                                               Fragment<kSoftmaxCols> dprobs) {
  Sequence const& sequence = tile.sequence;
  TileCoord const coord = {tile.kv_tile * kTileRows + in_tile.row,
                           tile.q_tile * kTileRows + in_tile.col};
  SoftmaxGradient<kDType, Path::general, kSoftmaxCols, GlobalBias<kDType, RowsAre::keys>> softmax(
      params, stats.has_large_lse);
  softmax.place(Mask(params.window, sequence), sequence.batch, tile.head, coord, needs_mask);
  if (needs_mask) softmax.add_block_mask(sequence.batch, tile.head, coord);
  softmax.set_bias({params.bias, sequence, tile.head, coord});
  auto const probs =
      softmax.probabilities(scores, stats.lse_of<kSoftmaxCols>(in_tile.col, lane_index()));
  return {probs, softmax.score_gradient(scores, dprobs,
                                        stats.delta_of<kSoftmaxCols>(in_tile.col, lane_index()))};
}

// Where a warp adds its fragment of a gradient, which begins at `in_tile`.
struct GradientSums {
  float* blocks;  // of an Accumulator
  int cols;       // how many the gradient has from there on; 0 past the sequence's end

  FAE_DEVICE GradientSums(BackwardParams const& params, GradientTile const& tile,
                          TileCoord in_tile) {
    ScoreTile const& at = tile.first_term;
    bool const is_dq = tile.of == Gradient::dq, is_dv = tile.of == Gradient::dv;
    Accumulator const& sums = is_dq ? params.dq_acc : is_dv ? params.dv_acc : params.dk_acc;
    Span const span = is_dq ? at.sequence.q : at.sequence.k;
    int const row = (is_dq ? at.q_tile : at.kv_tile) * kTileRows + in_tile.row;
    int const col = tile.first_col + in_tile.col;
    int const slab = sums.first_slab(at.sequence.batch, span.start) + row / sums.kSlabRows;
    blocks = sums.slab(is_dq ? at.head : at.kv_head, slab) + col * sums.kSlabRows;
    cols = row < span.len ? (is_dv ? params.v.cols : params.q.cols) - col : 0;
  }
};

}  // namespace fae::wide_backward
