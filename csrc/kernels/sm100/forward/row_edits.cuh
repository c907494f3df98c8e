// What happens to one query row's scores before softmax: the FP8 descales, the score modifications
// and the mask. This class also tracks the V descale in which O is accumulated.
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

  // Call this while QK runs, which hides the latency of loading the descales.
  FAE_DEVICE void move_to(int kv_tile) {
    first_key_ = kv_tile * kKeys;
    if constexpr (Config::kIsE4m3) {
      k_descale_ = descale(params_.k_descale, item_.keys(kv_tile));
      v_descale_ = descale(params_.v_descale, item_.keys(kv_tile));
    }
  }

  FAE_DEVICE void apply(TmemRow<kKeys>& scores) const {
    if constexpr (Config::kIsE4m3) scores.scale_and_add(q_descale_ * k_descale_, offset_);
    if constexpr (kGeneral) change(scores);
    Range const kept = visible_.shifted(-first_key_);
    if (__any_sync(kWholeWarp, kept.begin > 0 || kept.end < kKeys)) {
      scores.fill_outside(kept, -kInfinity);
    }
  }

  // How many of the tile's keys the row sees.
  FAE_DEVICE int visible_keys() const {
    return visible_.clamped({first_key_, first_key_ + kKeys}).size();
  }

  // O is accumulated in units of the v_descale of the latest KV tile that the row sees, which
  // leaves all of e4m3's range to P. Returns the factor that converts O to the new unit.
  FAE_DEVICE float update_v_scale() {
    if (!Config::kIsE4m3 || visible_keys() == 0) return 1.f;
    // A descale below 2^-64 times an earlier one is raised to that bound, so that O cannot
    // overflow.
    min_v_scale_ = fmaxf(min_v_scale_, 0x1p-64f * fabsf(v_descale_));
    float const before = v_scale_;
    v_scale_ = fabsf(v_descale_) < min_v_scale_ ? min_v_scale_ : v_descale_;
    return before == v_scale_ ? 1.f : before / v_scale_;
  }

  FAE_DEVICE float v_scale() const { return v_scale_; }

 private:
  // Rows past the end of the sequence may have no descale.
  FAE_DEVICE float descale(Descale const& descales, TileRows at) const {
    if (at.first_row >= at.span.len) return 1.f;
    return descales.at(at.batch, at.head, at.first_row, params_.error_word);
  }

  FAE_DEVICE void change(TmemRow<kKeys>& scores) const {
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
        // add_alibi takes the index of the Fragment value that lies `col` columns after the first.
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
  float v_scale_ = 1.f;
  float min_v_scale_ = FLT_MIN;
};

}  // namespace fae::sm100
