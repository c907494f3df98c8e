// One warp's part of a work tile in the kernel for short sequences: 16 GQA-packed query rows, from
// the load of Q to the store of out. It needs no other warp for any of that, except for K and V.
#pragma once

#include "common/attention/paged_rows.cuh"
#include "common/attention/promoted_rows.cuh"
#include "common/params/inference.h"
#include "kernels/decode/short/config.cuh"
#include "kernels/decode/short/score_layout.cuh"

namespace fae::decode {

template <class Cfg>
class ShortWarpTile {
  using Config = ShortConfig<Cfg>;
  using QTile = typename Config::QTile;
  using KvTile = typename Config::KvTile;
  static constexpr DType kDType = Cfg::kDType;
  static constexpr int kKeys = Cfg::kTileKv;

 public:
  using Promoted = PromotedRows<kDType, Cfg::kHeadDimV>;

  // Takes the work tile's rows from `first_row` on.
  FAE_DEVICE ShortWarpTile(InferenceParams const& params, PackedRows const& work, int first_row)
      : params_(params), work_(work), first_row_(first_row) {
    work_.rows = {work.rows.begin + first_row,
                  min(work.rows.begin + first_row + kBlock, work.rows.end)};
  }

  // Only a warp that has rows may call the other functions.
  FAE_DEVICE bool has_rows() const { return !work_.rows.empty(); }

  FAE_DEVICE void load_queries() const {
    start_cache_copy<QTile, kBlock>(lane_row_of(params_.q), params_.q.cols,
                                    Config::q_tile().address, first_row_);
  }

  // The index arithmetic of the main loop and the epilogue. Call this while the loads are in
  // flight, where it costs nothing.
  FAE_DEVICE void prepare() {
    auto const [token, head] = query(lane_index());
    Range const keys = Mask(params_.window, work_.sequence).keys_of(token);
    auto const keys_of = [&](int row) {
      return Range{__shfl_sync(kWholeWarp, keys.begin, row),
                   __shfl_sync(kWholeWarp, keys.end, row)};
    };
    keys_[0] = keys_of(TileCoord{}.lane_row(0));
    keys_[1] = keys_of(TileCoord{}.lane_row(1));
    kv_tiles_ = Mask::tiles_between(keys_of(0), keys_of(kBlock - 1), kKeys);
    out_row_ = lane_row_of(params_.out);
    lse_ = nullptr;
    if (params_.lse && lane_index() < work_.rows.size()) {
      lse_ = &params_.lse(work_.sequence.batch, head, work_.sequence.q.start + token);
    }
    // Without this fence, the compiler would put the addresses off until the epilogue.
    asm volatile("" : "+l"(lse_), "+l"(out_row_));
  }

  // FlashAttention's inner loop, for the tiles that lie in the stages from 0 on.
  FAE_DEVICE void attend(Range tiles) {
    Range const visible = kv_tiles_.visible.clamped(tiles);
#pragma unroll 1
    for (int tile = visible.begin; tile < visible.end; ++tile) {
      step(tile, Config::k_tile(tile - tiles.begin), Config::v_tile(tile - tiles.begin));
    }
  }

  // At the end of a segment of keys.
  FAE_DEVICE void promote(Promoted& promoted, bool is_first) {
    promoted.promote(softmax_, out_[0], params_.score, is_first);
    out_[0].clear();
  }

  // After the last segment, if there have been others.
  FAE_DEVICE void add_promoted(Promoted& promoted) {
    promoted.return_sums(softmax_, params_.score);
    out_[0] = promoted.plus(out_[0]);
  }

  // O crosses the warp's own rows of the Q tile, so that each lane stores 16 bytes at a time.
  FAE_DEVICE void store() const {
    RowPair const factor = finalize();
    __syncwarp();
    Config::q_tile().store(pack<kDType>(out_[0], factor), {first_row_, 0});
    __syncwarp();
    for_each_cache_chunk<QTile, kBlock>(
        out_row_, params_.out.cols, Config::q_tile().address, first_row_,
        [](uint32_t from, uint16_t const* row, int col, uint32_t exists) {
          uint4 const chunk = shared_at<uint4>(from);
          if (exists)
            store_global(reinterpret_cast<uint4*>(const_cast<uint16_t*>(row) + col), chunk);
        });
  }

 private:
  // The compiler cannot tell where an address lies once it has passed a fence or a shuffle.
  template <class T>
  static FAE_DEVICE void store_global(T* to, T const& value) {
    __builtin_assume(__isGlobal(to));
    *to = value;
  }

  // Rows past the end repeat the last one, and their results are not stored.
  FAE_DEVICE Query query(int row) const {
    return work_.query(min(row, work_.rows.size() - 1), params_.short_schedule.group);
  }

  // Where the row with the lane's index lies in q or out, or null if there is no such row.
  FAE_DEVICE uint16_t const* lane_row_of(TensorView const& tensor) const {
    auto const [token, head] = query(lane_index());
    uint16_t const* row =
        row_of(tensor, work_.sequence.batch, work_.sequence.q.start + token, head);
    return lane_index() < work_.rows.size() ? row : nullptr;
  }

  FAE_DEVICE void step(int tile, KvTile keys, KvTile values) {
    Product<kDType, 1, kKeys> product;
    product.template add<Cfg::kHeadDim>(rows_as<Operand::a>(Config::q_tile(), first_row_),
                                        rows_as<Operand::b>(keys));
    modify_scores(product[0], tile);
    bool const is_first = tile == kv_tiles_.visible.begin;
    RowPair const factor = softmax_step(product[0], is_first);
    if (!is_first) rescale(out_[0], factor);
    out_.template add<kKeys>(PackedSlabs<1, kKeys>{pack<kDType>(product[0])},
                             cols_as<Operand::b>(values));
  }

  // The usual call has only the mask. The others find their slopes and positions at each step, so
  // that these hold no registers.
  FAE_DEVICE void modify_scores(Fragment<kKeys>& scores, int tile) const {
    ScoreParams const& score = params_.score;
    ShortScoreLayout<kKeys> layout = {keys_, TileCoord{0, tile * kKeys}.lane_col(),
                                      kv_tiles_.needs_mask(tile)};
    if (__builtin_expect(score.capped | (score.prescale != 1.f) | bool(score.slopes), false)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        int row = TileCoord{}.lane_row(half);
        asm volatile("" : "+r"(row));  // or the compiler would hoist all this out of the loop
        auto const [token, head] = query(row);
        layout.positions[half] = Mask(params_.window, work_.sequence).position(token);
        layout.slopes[half] = alibi_slope_of(score, work_.sequence.batch, head);
      }
      ScoreMod<Cfg::kPath, ShortScoreLayout<kKeys>>(score, layout)
          .apply_without_mask(scores, score.prescale);
    }
    if (layout.needs_mask()) layout.mask(scores);
  }

  // Softmax::update without a limit on P (attention/rescale_rule.cuh), which a few steps could not
  // repay. So each row keeps its true maximum.
  FAE_DEVICE RowPair softmax_step(Fragment<kKeys>& scores, bool is_first) {
    RowPair tile_max, sums;
    find_lane_max<0, kKeys / 2>(scores, tile_max);
    auto const rescaling = softmax_.update_row_max(scores, quad_max(tile_max), params_.score,
                                                   softmax_.no_limit_slopes(), is_first);
    exponentiate<0, kKeys / 2>(scores, params_.score.exp_scale_log2, rescaling.offset, sums);
    softmax_.accept(sums, rescaling);
    return rescaling.factor;
  }

  // Stores the lse, and returns the factors that turn the accumulated O into the output.
  FAE_DEVICE RowPair finalize() const {
    SoftmaxState first, second;
    RowPair const factor = {softmax_.finalize_partial(params_.score, 0, first),
                            softmax_.finalize_partial(params_.score, 1, second)};
    if (!params_.lse && !params_.sinks) return factor;
    // The lanes of a quad divide its two rows among them.
    int const half = lane_index() % 2;
    SoftmaxState const state = {half ? second.row_max : first.row_max,
                                half ? second.sum : first.sum};
    float lse = state.lse(params_.score.exp_scale);
    RowPair with_sinks = factor;
    if (__builtin_expect(bool(params_.sinks), false)) {
      float own = half ? factor[1] : factor[0];
      add_sink(params_.sinks(query(TileCoord{}.lane_row(half)).head), lse, own);
      float const other = __shfl_xor_sync(kWholeWarp, own, 1);
      with_sinks = {half ? other : own, half ? own : other};
    }
    lse = __shfl_sync(kWholeWarp, lse, lane_index() % 8 * 4 + lane_index() / 8 % 2);
    if (lse_) store_global(lse_, lse);
    return with_sinks;
  }

  InferenceParams const& params_;
  PackedRows work_;  // with the warp's rows alone
  int first_row_;
  TileRanges kv_tiles_;
  Range keys_[2];  // that the lane's two rows of a fragment see
  // Of the row with the lane's index, or null if there is none.
  uint16_t const* out_row_;
  float* lse_;
  Softmax<kDType> softmax_;
  Product<kDType, 1, Cfg::kHeadDimV> out_;
};

}  // namespace fae::decode
