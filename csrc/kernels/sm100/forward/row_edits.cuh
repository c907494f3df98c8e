// What is done to one query row besides softmax: descales, score changes and the mask.
#pragma once

#include <cfloat>

#include "common/attention/score_mod.cuh"
#include "kernels/sm100/forward/config.cuh"
#include "kernels/sm100/tmem_row.cuh"

namespace fae::sm100 {

template <class Cfg>
class RowEdits {
  using Config = ForwardConfig<Cfg>;
  static constexpr int kKeys = Cfg::kTileKv;
  static constexpr bool kGeneral = Cfg::kPath == Path::general;

 public:
  FAE_DEVICE RowEdits(InferenceParams const& params, typename Config::WorkInfo const& item, int row)
      : params_(params), item_(item) {
    WorkTile const& work = item.work;
    Mask const mask(params.window, work.sequence);
    visible_ = mask.keys_of(row);
    if constexpr (kGeneral) {
      position_ = mask.position(row);
      slope_ = ScoreChange::slope_of(params.score, work.sequence.batch, work.head);
    }
    if constexpr (Config::kIsE4m3) {
      q_descale_ = descale(params.q_descale, item.queries(row));
      offset_ = params.score_offset(work.sequence, work.head, row);
    }
  }

  // Call this while QK runs.
  FAE_DEVICE void move_to(int kv_tile) {
    first_key_ = kv_tile * kKeys;
    if constexpr (Config::kIsE4m3) {
      k_descale_ = descale(params_.k_descale, item_.keys(kv_tile));
      v_descale_ = descale(params_.v_descale, item_.keys(kv_tile));
    }
  }

  FAE_DEVICE void apply(FloatRow<kKeys>& scores) const {
    if constexpr (Config::kIsE4m3) scores.scale_and_add(q_descale_ * k_descale_, offset_);
    if constexpr (kGeneral) change(scores);
    Range const kept = visible_.shifted(-first_key_);
    if (__any_sync(kWholeWarp, kept.begin > 0 || kept.end < kKeys)) {
      scores.fill_outside(kept, -kInfinity);
    }
  }

  // How many of the tile's keys the row sees.
  FAE_DEVICE int seen() const { return visible_.clamped({first_key_, first_key_ + kKeys}).size(); }

  // O is summed in units of the v_descale of the latest tile that the row sees, which leaves all of
  // e4m3's range to P. Returns the factor that brings O to the new unit.
  FAE_DEVICE float change_unit() {
    if (!Config::kIsE4m3 || seen() == 0) return 1.f;
    // A descale under 2^-64 of an earlier one is raised to that, so that O cannot overflow.
    least_unit_ = fmaxf(least_unit_, 0x1p-64f * fabsf(v_descale_));
    float const before = unit_;
    unit_ = fabsf(v_descale_) < least_unit_ ? least_unit_ : v_descale_;
    return before == unit_ ? 1.f : before / unit_;
  }

  FAE_DEVICE float unit() const { return unit_; }

 private:
  // Rows past the sequence's end may have none.
  FAE_DEVICE float descale(Descale const& descales, TileRows at) const {
    if (at.first_row >= at.span.len) return 1.f;
    return descales.at(at.batch, at.head, at.first_row, params_.error_word);
  }

  FAE_DEVICE void change(FloatRow<kKeys>& scores) const {
    ScoreParams const& score = params_.score;
    ScoreChange const rule(score, slope_);
    if (score.capped) {
#pragma unroll
      for (int col = 0; col < kKeys; ++col) scores.set(col, rule.cap(scores[col]));
    } else if (score.prescale != 1.f) {
      scores.scale(score.prescale);
    }
    if (score.slopes) {
      float const distance = position_ - first_key_;
#pragma unroll
      for (int col = 0; col < kKeys; ++col) {
        // The value of a Fragment that lies `col` columns after its first.
        scores.set(col, rule.add_alibi(scores[col], distance - (col & 6), col / 8 * 4 + col % 2));
      }
    }
  }

  InferenceParams const& params_;
  typename Config::WorkInfo const& item_;
  Range visible_;
  int first_key_ = 0;
  int position_ = 0;
  float slope_ = 0.f;
  float q_descale_ = 1.f, k_descale_ = 1.f, v_descale_ = 1.f;
  float offset_ = 0.f;
  float unit_ = 1.f;
  float least_unit_ = FLT_MIN;
};

}  // namespace fae::sm100
