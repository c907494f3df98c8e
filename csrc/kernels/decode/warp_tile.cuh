// One warp's part of a decode work tile: 16 GQA-packed query rows, with Q, the online softmax and O
// in registers. Each step is FlashAttention's inner loop over a few keys: S = Q K^T, the score
// changes and the mask, P = softmax(S), O += P V.
#pragma once

#include "common/attention/score_mod.cuh"
#include "common/attention/softmax.cuh"
#include "common/attention/v_descale.cuh"
#include "common/mma_sync/e4m3_operand.cuh"
#include "common/params/inference.h"
#include "kernels/decode/narrow_query.cuh"
#include "kernels/decode/score_layout.cuh"

namespace fae::decode {

using namespace mma_sync;

// The warps' partial results in shared memory, 16 rows for each warp, for the CTA to combine.
template <class Cfg>
struct WarpResults {
  // The padding keeps a warp's stores free of bank conflicts.
  float o_partial[Cfg::kTileQ][Cfg::kHeadDimV + 8];
  SoftmaxState states[Cfg::kTileQ];
};

template <class Cfg>
class WarpTile {
  static constexpr bool kE4m3 = Cfg::kFp8Inputs != Fp8Inputs::none;
  // The format of the MMAs' operands. An e4m3 cache is widened to fp16, since widening it to bf16
  // takes three times the instructions, more than a step can spare.
  static constexpr DType kDType = kE4m3 ? DType::fp16 : Cfg::kDType;
  static_assert(!kE4m3 || FAE_FP8_BLOCK % Cfg::kTileKv == 0);

 public:
  // The keys of one step. Every warp gets a part of a tile, unless that would be less than one
  // MMA's worth.
  static constexpr int kKeys = max(Cfg::kTileKv / (Cfg::kTileQ / kBlock), kBlock);

  // Starts to load Q. Rows past the work tile's end repeat its last row, and their results are not
  // used.
  FAE_DEVICE WarpTile(InferenceParams const& params, PackedRows const& work, int first_row)
      : params_(params), work_(work) {
    auto const [batch, queries, keys] = work.sequence;
    CacheMask const mask = mask_of<Cfg>(params, work.sequence);
    Query mine[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int const row = min(TileCoord{first_row, 0}.lane_row(half), work.rows.size() - 1);
      mine[half] = work.query(row, params.stream_k.group);
      load_query(params.q.at(batch, queries.start + mine[half].token, mine[half].head), half);
    }
    // Key ranges could make only a few more steps full, which is not worth waiting for them here.
    full_tiles_ = mask.key_tiles(0, queries.len, kKeys, KeyRangeBounds{}).full_tiles;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto const [token, head] = mine[half];
      queries_.keys[half] = mask.keys_of(token);
      queries_.positions[half] = mask.position(token);
      queries_.slopes[half] = alibi_slope_of(params.score, batch, head);
      if constexpr (kE4m3) {
        q_descales_[half] = params.q_descale.at(batch, head, token, params.error_word);
      }
    }
  }

  // Stores a RowMask for each of the warp's rows. A barrier must follow.
  FAE_DEVICE void load_row_masks(int first_row, uint32_t row_masks) const {
    int const lane_row = lane_index() % kBlock;
    int const row = min(first_row + lane_row, work_.rows.size() - 1);
    RowMask* const rows = &shared_at<RowMask>(row_masks) + warp_index() * kBlock;
    rows[lane_row].load(mask_of<Cfg>(params_, work_.sequence),
                        work_.query(row, params_.stream_k.group).token, lane_index() / kBlock);
  }

  // Converts Q if the MMAs need another format. This is the first use of Q, so it waits for the
  // load.
  FAE_DEVICE void prepare_queries() {
    if constexpr (kE4m3 && Cfg::kDType == DType::bf16) {
      if (params_.fp8_inputs != Fp8Inputs::kv) return;
      q_descales_ = {narrow_query(q_.slabs[0], 0), narrow_query(q_.slabs[0], 1)};
    }
  }

  // Reads the tile's descales. Call this before waiting for the tile, which hides the latency of
  // global memory.
  FAE_DEVICE void start_tile(int first_key, bool is_first) {
    auto const update = [&](float& value, Descale const& descale) {
      if (!is_first && descale.blocks == kMaxRows) return;
      value = descale.at(work_.sequence.batch, work_.kv_head, first_key, params_.error_word);
    };
    if constexpr (kE4m3) {
      update(k_descale_, params_.k_descale);
      update(v_descale_, params_.v_descale);
    }
  }

  // One step, over the first kKeys rows of `keys` and `values`.
  template <class KTile, class VTile>
  FAE_DEVICE void attend(int first_key, KTile keys, VTile values, uint32_t row_masks) {
    Product<kDType, 1, kKeys> product;
    product.template add<Cfg::kHeadDim>(q_, operand<DepthAlong::cols>(keys));
    Fragment<kKeys>& scores = product[0];
    ScoreLayout<kKeys> const layout = {queries_, full_tiles_, first_key, bool(params_.cache_masks),
                                       row_masks};
    ScoreMod<Path::general, ScoreLayout<kKeys>> const score_mod(params_.score, layout);
    if constexpr (kE4m3) {
      score_mod.apply(scores, {q_descales_[0] * k_descale_, q_descales_[1] * k_descale_});
    } else {
      score_mod.apply(scores);
    }
    Fragment<kKeys> probs = softmax_step(scores, layout.seen);
    if constexpr (kE4m3) v_scale_.update(v_descale_, layout.seen, probs, out_[0]);
    out_.template add<kKeys>(PackedSlabs<1, kKeys>{pack<kDType>(probs)},
                             operand<DepthAlong::rows>(values));
  }

  // Writes the softmax state and the normalised O into `results`, from `first_row` on. Only the
  // first `rows` rows are needed.
  FAE_DEVICE void write_partials(WarpResults<Cfg>& results, int first_row, int rows) const {
    int const quad_lane = lane_index() % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (8 * half >= rows) break;
      int const row = TileCoord{first_row, 0}.lane_row(half);
      SoftmaxState state;
      float const factor = softmax_.finalize_partial(params_.score, half, state) *
                           (kE4m3 ? v_scale_.value()[half] : 1.f);
      if (quad_lane == 0) results.states[row] = state;
#pragma unroll
      for (int col = 0; col < Cfg::kHeadDimV; col += kBlock) {
        float const* o = out_[0].v + col / 2 + 2 * half;
        float* o_partial = results.o_partial[row] + col;
        if constexpr (kE4m3) {
          reinterpret_cast<float4*>(o_partial)[quad_lane] = {o[0] * factor, o[4] * factor,
                                                             o[1] * factor, o[5] * factor};
        } else {
          reinterpret_cast<float2*>(o_partial)[quad_lane] = {o[0] * factor, o[1] * factor};
          reinterpret_cast<float2*>(o_partial + 8)[quad_lane] = {o[4] * factor, o[5] * factor};
        }
      }
    }
  }

 private:
  // Returns P. Once a row max is known, this tries the speculative softmax, which keeps that row
  // max. If some row's sum shows that the row max is too low, the step is redone with a search for
  // the max.
  FAE_DEVICE Fragment<kKeys> softmax_step(Fragment<kKeys> scores, int const (&seen)[2]) {
    if (has_row_max_ && softmax_.has_limits()) {
      Fragment<kKeys> probs = scores;
      RowPair const sums = softmax_.try_without_max(probs, params_.score);
      if (__all_sync(kWholeWarp, softmax_.in_range(sums))) {
        softmax_.accept(sums);
        return probs;
      }
    }
    RowPair const factor =
        softmax_.update(scores, params_.score,
                        softmax_.template limit_slopes<kKeys>(seen[0], seen[1]), !has_row_max_);
    if (has_row_max_) rescale(out_[0], factor);
    has_row_max_ = true;
    return scores;
  }

  template <DepthAlong kDepthAlong, class Tile>
  static FAE_DEVICE auto operand(Tile tile) {
    if constexpr (kE4m3) {
      return E4m3Operand<kDepthAlong, Tile>{tile};
    } else {
      return SharedOperand<Operand::b, kDepthAlong, Tile>{tile, 0};
    }
  }

  // Q is small and read once, so it goes straight to registers. Against an e4m3 cache its channels
  // take the order of mma_sync/e4m3_operand.cuh.
  FAE_DEVICE void load_query(uint16_t const* query, int half) {
    auto const* words = reinterpret_cast<uint32_t const*>(query);
    int const lane = lane_index() % 4;
    auto const word = [&](int index) { return 2 * index < params_.q.cols ? words[index] : 0; };
#pragma unroll
    for (int block = 0; block < Cfg::kHeadDim / kBlock; ++block) {
      uint2 pairs;
      if (!kE4m3) {
        pairs = {word(8 * block + lane), word(8 * block + 4 + lane)};
      } else if (params_.fp8_inputs == Fp8Inputs::qkv) {
        pairs = widen_e4m3<kDType>(word(4 * block + lane));
      } else {
        pairs = {word(8 * block + 2 * lane), word(8 * block + 2 * lane + 1)};
      }
      q_.slabs[0].v[4 * block + half] = pairs.x;
      q_.slabs[0].v[4 * block + 2 + half] = pairs.y;
    }
  }

  InferenceParams const& params_;
  PackedRows const& work_;
  Range full_tiles_;  // the steps that need no mask
  bool has_row_max_ = false;
  PackedSlabs<1, Cfg::kHeadDim> q_;
  PackedQueries queries_;
  Softmax<kDType> softmax_;
  Product<kDType, 1, Cfg::kHeadDimV> out_;

  // Only for e4m3.
  RowPair q_descales_;
  float k_descale_;
  float v_descale_;
  VScale v_scale_;
};

}  // namespace fae::decode
