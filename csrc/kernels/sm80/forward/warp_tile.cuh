// One warp's part of a forward or prefill block, and the tiles that it works on.
#pragma once

#include "common/attention/dropout.cuh"
#include "common/attention/promoted_rows.cuh"
#include "common/attention/score_mod.cuh"
#include "common/attention/speculation.h"
#include "common/attention/v_descale.cuh"
#include "common/mma_sync/mma.cuh"
#include "common/params/inference.h"
#include "kernels/sm80/forward/kv_loads.cuh"

namespace fae::sm80 {

template <class Row>
struct ForwardLayout {
  static constexpr int kThreads = 32 * Row::kWarps;
  static constexpr int kWarpRows = Row::kTileQ / Row::kWarps;
  static constexpr int kSlabs = kWarpRows / kBlock;

  using QTile = SharedTile<Row::kTileQ, Row::kHeadDim>;
  using KTile = SharedTile<Row::kTileKv, Row::kHeadDim>;
  using VTile = SharedTile<Row::kTileKv, Row::kHeadDimV>;
  using OutTile = SharedTile<Row::kTileQ, Row::kHeadDimV>;

  // Q gives its room to V if it moves to registers. The output passes through Q's room.
  static constexpr int kKOffset = 0;
  static constexpr int kVOffset = kKOffset + KTile::kBytes;
  static constexpr int kQOffset = kVOffset + (Row::kQInRegisters ? 0 : VTile::kBytes);
  static constexpr int kBytes = greater(kQOffset + QTile::kBytes, kVOffset + VTile::kBytes);
  static_assert(OutTile::kBytes <= QTile::kBytes);
  static_assert(kBytes <= Row::kSmemKb * 1024);
};

// One warp's query rows: their softmax and their O.
template <class Row>
class QueryRows {
  using Layout = ForwardLayout<Row>;
  static constexpr int kSlabs = Layout::kSlabs;
  static constexpr bool kGeneral = Row::kPath == Path::general;
  static constexpr bool kE4m3 = Row::kE4m3Inputs > 0;
  static_assert(!kE4m3 || (kGeneral && FAE_FP8_BLOCK % greater(Row::kTileQ, Row::kTileKv) == 0));
  using Scores = Product<Row::kDType, kSlabs, Row::kTileKv>;

 public:
  using Probabilities = PackedSlabs<kSlabs, Row::kTileKv>;
  using Promoted = PromotedRows<Row::kDType, Row::kHeadDimV>[kSlabs];

  FAE_DEVICE QueryRows(ParamsOf<Row> const& params, Work const& work, Mask const& mask,
                       typename Layout::QTile q_tile)
      : params_(params),
        work_(work),
        mask_(mask),
        change_(params.score, work.sequence.batch, work.head),
        dropout_(params.dropout, work.sequence.batch, work.head),
        q_tile_(q_tile),
        row_in_tile_(warp_index() * Layout::kWarpRows),
        first_row_(work.tile * Row::kTileQ + row_in_tile_),
        kv_tiles_(mask.key_tiles(first_row_, Layout::kWarpRows, Row::kTileKv)) {
    if (first_row_ >= work.sequence.q.len) kv_tiles_.visible = {0, 0};
    if constexpr (kE4m3) {
      q_descale_ = params.q_descale.at(work.sequence.batch, work.head, work.tile * Row::kTileQ,
                                       params.error_word);
    }
  }

  // In place of the block's copy, for e4m3.
  FAE_DEVICE void load_widened_q() const {
    auto const [batch, queries, keys] = work_.sequence;
    int const row = first_row_ + lane_index();
    copy_widened<Row::kDType, Layout::kWarpRows>(
        row < queries.len ? params_.q.at(batch, queries.start + row, work_.head) : nullptr,
        params_.q.cols, q_tile_, row_in_tile_);
  }

  FAE_DEVICE void move_q_to_registers() { q_.load(rows_as<Operand::a>(q_tile_, row_in_tile_)); }

  FAE_DEVICE bool sees(int kv_tile) const { return kv_tiles_.visible.contains(kv_tile); }

  // Finds P against one tile of keys.
  FAE_DEVICE void weigh(int kv_tile, typename Layout::KTile keys, Probabilities& probs) {
    bool const cut = !kv_tiles_.uncut.contains(kv_tile);
    if (!kGeneral && !cut && !speculation_.searches(kv_tile) && has_limits()) {
      if (weigh_without_maximum(keys, probs)) return;
      speculation_.note_excess(kv_tile);
    }
    bool const moved = weigh_with_maximum(kv_tile, cut, keys, probs);
    if (moved && speculation_.searches(kv_tile - 1)) speculation_.note_excess(kv_tile);
  }

  FAE_DEVICE void add_values(Probabilities const& probs, typename Layout::VTile values) {
    out_.template add<Row::kTileKv>(probs, cols_as<Operand::b>(values));
  }

  // At the end of a segment of keys.
  FAE_DEVICE void promote(Promoted& promoted, bool is_first) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      promoted[slab].take(softmax_[slab], out_[slab], params_.score, is_first, unit(slab));
      out_[slab].clear();
    }
  }

  // After the last segment, if there have been others.
  FAE_DEVICE void add_promoted(Promoted& promoted) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      promoted[slab].return_sums(softmax_[slab], params_.score, unit(slab));
      out_[slab] = promoted[slab].plus(out_[slab]);
    }
  }

  // Leaves the output in shared memory, and stores the LSE.
  FAE_DEVICE void finish(typename Layout::OutTile out_tile) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      out_[slab].scale_rows(softmax_[slab].finish(params_, work_, first_row_ + slab * kBlock));
      if constexpr (kE4m3) out_[slab].scale_rows(units_[slab].value());
      out_tile.store(pack<Row::kDType>(out_[slab]), {row_in_tile_ + slab * kBlock, 0});
    }
  }

 private:
  FAE_DEVICE RowPair unit(int slab) const {
    return kE4m3 ? units_[slab].value() : RowPair{1.f, 1.f};
  }

  FAE_DEVICE RowPair score_offsets(Corner corner) const {
    return {params_.score_offset(work_.sequence, work_.head, corner.lane_row(0)),
            params_.score_offset(work_.sequence, work_.head, corner.lane_row(1))};
  }

  FAE_DEVICE bool has_limits() const {
    bool all = true;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) all &= softmax_[slab].has_limits();
    return all;
  }

  FAE_DEVICE Scores multiply_by(typename Layout::KTile keys) const {
    Scores scores;
    if constexpr (Row::kQInRegisters) {
      scores.template add<Row::kHeadDim>(q_, rows_as<Operand::b>(keys));
    } else {
      scores.template add<Row::kHeadDim>(rows_as<Operand::a>(q_tile_, row_in_tile_),
                                         rows_as<Operand::b>(keys));
    }
    return scores;
  }

  // The usual step, which makes the kernel 14 to 20% faster on an H200. If a row may have passed
  // its limit, this leaves the softmax as it was and returns false.
  FAE_DEVICE bool weigh_without_maximum(typename Layout::KTile keys, Probabilities& probs) {
    Scores scores = multiply_by(keys);
    RowPair sums[kSlabs];
    bool in_range = true;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      sums[slab] = softmax_[slab].attempt(scores[slab], params_.score);
      in_range &= softmax_[slab].in_range(sums[slab]);
      probs.slabs[slab] = pack<Row::kDType>(scores[slab]);
    }
    if (!__all_sync(kWholeWarp, in_range)) return false;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) softmax_[slab].accept(sums[slab]);
    return true;
  }

  // Returns whether a row of the warp moved.
  FAE_DEVICE bool weigh_with_maximum(int kv_tile, bool cut, typename Layout::KTile keys,
                                     Probabilities& probs) {
    constexpr int kKeys = Row::kTileKv;
    Scores scores = multiply_by(keys);
    bool moved = false;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      Corner const corner = {first_row_ + slab * kBlock, kv_tile * kKeys};
      if constexpr (kE4m3) {
        float const descale = q_descale_ * descale_of(params_.k_descale, kv_tile);
        scores[slab].scale_and_add(descale, score_offsets(corner));
      }
      if constexpr (kGeneral) change_.apply<RowsAre::queries>(scores[slab], mask_, corner);
      RowPair slopes = softmax_[slab].template limit_slopes<kKeys>();
      if (cut) {
        slopes = softmax_[slab].template limit_slopes<kKeys>(mask_, corner);
        visible_scores<kKeys, RowsAre::queries>(mask_, corner)
            .fill_others(scores[slab], -kInfinity);
      }
      RowPair const factor = softmax_[slab].update(scores[slab], params_.score, slopes);
      if (rescale(out_[slab], factor)) moved = true;
      if constexpr (kE4m3) {
        Range const keys[] = {mask_.keys_of(corner.lane_row(0)), mask_.keys_of(corner.lane_row(1))};
        units_[slab].admit(descale_of(params_.v_descale, kv_tile), corner.col, keys, scores[slab],
                           out_[slab]);
      }
      probs.slabs[slab] = pack<Row::kDType>(scores[slab]);
      if (kGeneral && dropout_.active()) {
        dropout_.kept<kKeys, RowsAre::queries>(corner).zero_others(probs.slabs[slab]);
      }
    }
    return moved;
  }

  FAE_DEVICE float descale_of(Descale const& descale, int kv_tile) const {
    return descale.at(work_.sequence.batch, div_down(work_.head, params_.geometry.group),
                      kv_tile * Row::kTileKv, params_.error_word);
  }

  ParamsOf<Row> const& params_;
  Work const& work_;
  Mask const& mask_;
  ScoreChange change_;
  Dropout dropout_;
  typename Layout::QTile q_tile_;
  int row_in_tile_;
  int first_row_;
  TileRanges kv_tiles_;
  PackedSlabs<kSlabs, Row::kHeadDim> q_;  // only if Row::kQInRegisters
  Softmax<Row::kDType> softmax_[kSlabs];
  Speculation speculation_;
  Product<Row::kDType, kSlabs, Row::kHeadDimV> out_;

  // Only for e4m3.
  float q_descale_;
  ValueUnit units_[kSlabs];
};

}  // namespace fae::sm80
