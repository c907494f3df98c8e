// One warp's part of an sm80 forward work tile: its query rows, in slabs of 16, with their online
// softmax and their O in registers.
#pragma once

#include "common/attention/dropout.cuh"
#include "common/attention/promoted_rows.cuh"
#include "common/attention/score_mod.cuh"
#include "common/attention/speculation.h"
#include "common/attention/split_rows.cuh"
#include "common/attention/v_descale.cuh"
#include "common/mma_sync/mma.cuh"
#include "common/params/inference.h"
#include "common/problem/tile_iterator.h"
#include "kernels/sm80/forward/config.cuh"
#include "kernels/sm80/forward/score_layout.cuh"

namespace fae::sm80 {

using namespace mma_sync;

template <class Cfg>
class WarpTile {
  using Config = ForwardConfig<Cfg>;
  static constexpr int kSlabs = Config::kSlabs;
  static constexpr bool kGeneral = Cfg::kPath == Path::general;
  static constexpr bool kE4m3 = Cfg::kFp8Inputs != Fp8Inputs::none;
  static_assert(!kE4m3 || (kGeneral && FAE_FP8_BLOCK % Cfg::kTileKv == 0));
  static constexpr bool kSpeculates = !kGeneral && Cfg::kBiasStages == 0;  // it skips ScoreMod
  using TileBias = BiasOf<Cfg, Cfg::kTileKv, RowsAre::queries>;
  using Scores = Product<Cfg::kDType, kSlabs, Cfg::kTileKv>;

 public:
  using Probs = PackedSlabs<kSlabs, Cfg::kTileKv>;
  // What is kept of the earlier segments of keys, in local memory.
  using Segments = std::conditional_t<kIsPrefill<Cfg>, CombinedSegments<Cfg::kHeadDimV>,
                                      PromotedRows<Cfg::kDType, Cfg::kHeadDimV>>[kSlabs];

  FAE_DEVICE WarpTile(ParamsOf<Cfg> const& params, SplitWorkTile const& work,
                      MaskOf<Cfg> const& mask, typename Config::QTile q_tile)
      : params_(params),
        work_(work),
        mask_(mask),
        slope_(alibi_slope_of(params.score, work.sequence.batch, work.head)),
        dropout_(params.dropout, work.sequence.batch, work.head),
        q_tile_(q_tile),
        row_in_tile_(warp_index() * Config::kWarpRows),
        first_row_(work.tile * Cfg::kTileQ + row_in_tile_),
        kv_tiles_(key_tiles_by_warp(mask, first_row_, Config::kWarpRows, Cfg::kTileKv)) {
    if (first_row_ >= work.sequence.q.len) kv_tiles_.visible = {0, 0};
  }

  FAE_DEVICE void move_q_to_registers() { q_.load(rows_as<Operand::a>(q_tile_, row_in_tile_)); }

  // `at` is an iterator of BandTiles or of ListedTiles.
  template <class Iterator>
  FAE_DEVICE bool sees(Iterator const& at) const {
    if constexpr (Cfg::kListsTiles) {
      if (!at.step().is_seen_by(row_in_tile_ >= Cfg::kTileQ / 2)) return false;
    }
    return kv_tiles_.visible.contains(*at);
  }

  // Computes QK and the softmax for one KV tile.
  template <class Iterator>
  FAE_DEVICE void softmax_step(Iterator const& at, typename Config::KTile keys, Probs& probs) {
    bool const needs_mask = is_partial(at);
    if (kSpeculates && !needs_mask && !speculation_.searches(at.index()) && has_limits()) {
      if (try_without_max(keys, probs)) return;
      speculation_.note_miss(at.index());
    }
    bool const moved = softmax_with_max(*at, needs_mask, keys, probs);
    if (moved && speculation_.searches(at.index() - 1)) speculation_.note_miss(at.index());
  }

  FAE_DEVICE void add_pv(Probs const& probs, typename Config::VTile values) {
    out_.template add<Cfg::kTileKv>(probs, cols_as<Operand::b>(values));
  }

  // For each segment of keys but the last.
  FAE_DEVICE void end_segment(Segments& segments, bool is_first) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if constexpr (kIsPrefill<Cfg>) {
        segments[slab].add_states(states_of(slab), params_.score, is_first);
        segments[slab].add_out(out_[slab], params_.score, is_first);
        softmax_[slab] = {};
        v_scales_[slab] = {};
      } else {
        segments[slab].promote(softmax_[slab], out_[slab], params_.score, is_first);
      }
      out_[slab].clear();
    }
  }

  // Leaves the output in shared memory and stores the lse, or for a split stores a partial result.
  FAE_DEVICE void finalize(Segments& segments, bool has_segments,
                           typename Config::OutTile out_tile) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      int const first_row = first_row_ + slab * kBlock;
      RowPair factor;
      if constexpr (kIsPrefill<Cfg>) {
        int const partial = SplitRows::partial_of(params_.layout, work_);
        SplitRows const rows(params_, work_, first_row, partial);
        RowStates states = states_of(slab);
        if (has_segments || SplitRows::combines_lone_segment(params_, partial)) {
          states = segments[slab].add_states(states, params_.score, !has_segments);
          segments[slab].add_out(out_[slab], params_.score, !has_segments);
          out_[slab] = segments[slab].out();
        }
        factor = rows.store_states(states);
        if (!rows.is_whole()) {
          rows.store_partial(out_[slab], factor);
          continue;
        }
      } else {
        if (has_segments) {
          segments[slab].return_sums(softmax_[slab], params_.score);
          out_[slab] = segments[slab].plus(out_[slab]);
        }
        if constexpr (Cfg::kBiasStages > 0) TileBias::clear_hidden_rows(softmax_[slab]);
        factor = softmax_[slab].finalize(params_, work_, first_row);
      }
      out_tile.store(pack<Cfg::kDType>(out_[slab], factor), {row_in_tile_ + slab * kBlock, 0});
    }
  }

 private:
  FAE_DEVICE bool is_partial(BandTiles::Iterator at) const { return kv_tiles_.needs_mask(*at); }
  FAE_DEVICE bool is_partial(ListedTiles::Iterator const& at) const { return at.step().is_partial; }

  FAE_DEVICE RowStates states_of(int slab) const {
    return RowStates::of(softmax_[slab], params_, kE4m3 ? v_scales_[slab].value() : RowPair{1, 1});
  }

  FAE_DEVICE bool has_limits() const {
    bool all = true;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) all &= softmax_[slab].has_limits();
    return all;
  }

  FAE_DEVICE Scores compute_qk(typename Config::KTile keys) const {
    Scores scores;
    if constexpr (Cfg::kQInRegisters) {
      scores.template add<Cfg::kHeadDim>(q_, rows_as<Operand::b>(keys));
    } else {
      scores.template add<Cfg::kHeadDim>(rows_as<Operand::a>(q_tile_, row_in_tile_),
                                         rows_as<Operand::b>(keys));
    }
    return scores;
  }

  // Speculative softmax, the usual step, which makes the kernel 14 to 20% faster on an H200. If a
  // row may have exceeded its limit, this leaves the softmax state unchanged and returns false.
  FAE_DEVICE bool try_without_max(typename Config::KTile keys, Probs& probs) {
    Scores scores = compute_qk(keys);
    RowPair sums[kSlabs];
    bool in_range = true;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      sums[slab] = softmax_[slab].try_without_max(scores[slab], params_.score);
      in_range &= softmax_[slab].in_range(sums[slab]);
      probs.slabs[slab] = pack<Cfg::kDType>(scores[slab]);
    }
    if (!__all_sync(kWholeWarp, in_range)) return false;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) softmax_[slab].accept(sums[slab]);
    return true;
  }

  // Returns whether any row max of the warp changed.
  FAE_DEVICE bool softmax_with_max(int kv_tile, bool needs_mask, typename Config::KTile keys,
                                   Probs& probs) {
    constexpr int kKeys = Cfg::kTileKv;
    Scores scores = compute_qk(keys);
    bool moved = false;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      TileCoord const coord = {first_row_ + slab * kBlock, kv_tile * kKeys};
      ScoreLayout<Cfg> layout(mask_, coord, slope_, needs_mask);
      if constexpr (Cfg::kListsTiles) {
        if (needs_mask)
          layout.add_block_mask(params_.block_mask, work_.sequence.batch, work_.head, coord);
      }
      modify_scores(scores[slab], layout, coord, kv_tile);
      RowPair const factor =
          softmax_[slab].update(scores[slab], params_.score, layout.limit_slopes());
      if (rescale(out_[slab], factor)) moved = true;
      if constexpr (kE4m3) {
        v_scales_[slab].update(descale_of(params_.v_descale, kv_tile), layout.seen(), scores[slab],
                               out_[slab]);
      }
      probs.slabs[slab] = pack<Cfg::kDType>(scores[slab]);
      if (kGeneral && dropout_.active()) {
        dropout_.kept<kKeys, RowsAre::queries>(coord).zero_others(probs.slabs[slab]);
      }
    }
    return moved;
  }

  FAE_DEVICE void modify_scores(Fragment<Cfg::kTileKv>& scores, ScoreLayout<Cfg> const& layout,
                                TileCoord coord, int kv_tile) const {
    ScoreMod<Cfg::kPath, ScoreLayout<Cfg>, TileBias> const score_mod(params_.score, layout,
                                                                     bias_at(coord));
    if constexpr (kE4m3) {
      float const descale = descale_of(params_.k_descale, kv_tile);
      score_mod.apply(scores, RowPair{descale, descale});
    } else {
      score_mod.apply(scores);
    }
  }

  FAE_DEVICE TileBias bias_at(TileCoord coord) const {
    if constexpr (Cfg::kBiasStages > 0) {
      return Config::bias().template read<Cfg::kTileKv, RowsAre::queries>(
          {coord.row - work_.tile * Cfg::kTileQ, 0});
    } else {
      return {params_.bias, work_.sequence, work_.head, coord};
    }
  }

  FAE_DEVICE float descale_of(Descale const& descale, int kv_tile) const {
    return descale.at(work_.sequence.batch, floor_div(work_.head, params_.layout.group),
                      kv_tile * Cfg::kTileKv, params_.error_word);
  }

  ParamsOf<Cfg> const& params_;
  SplitWorkTile const& work_;
  MaskOf<Cfg> const& mask_;
  float slope_;
  Dropout dropout_;
  typename Config::QTile q_tile_;
  int row_in_tile_;
  int first_row_;
  TileRanges kv_tiles_;
  PackedSlabs<kSlabs, Cfg::kHeadDim> q_;  // only if Cfg::kQInRegisters
  Softmax<Cfg::kDType> softmax_[kSlabs];
  Speculation speculation_;
  Product<Cfg::kDType, kSlabs, Cfg::kHeadDimV> out_;
  VScale v_scales_[kSlabs];  // only for e4m3
};

}  // namespace fae::sm80
