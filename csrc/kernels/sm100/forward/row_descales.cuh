// The FP8 descales of one query row: those that turn its products into true scores, and the V
// descale in which its O is accumulated. Without e4m3 inputs, all of them are the constant 1.
#pragma once

#include <cfloat>

#include "kernels/sm100/forward/config.cuh"

namespace fae::sm100 {

template <class Cfg>
class RowDescales {
  using Config = ForwardConfig<Cfg>;

 public:
  FAE_DEVICE RowDescales(InferenceParams const& params, typename Config::WorkInfo const& item,
                         int row)
      : params_(params), item_(item) {
    if constexpr (Config::kIsE4m3) {
      q_descale_ = descale(params.q_descale, item.queries(row));
      offset_ = params.score_offset(item.work.sequence, item.work.head, row);
    }
  }

  // Call this while QK runs, which hides the latency of loading the descales.
  FAE_DEVICE void move_to(int kv_tile) {
    if constexpr (Config::kIsE4m3) {
      k_descale_ = descale(params_.k_descale, item_.keys(kv_tile));
      v_descale_ = descale(params_.v_descale, item_.keys(kv_tile));
    }
  }

  // For ScoreMod::apply.
  FAE_DEVICE float score_descale() const { return q_descale_ * k_descale_; }
  FAE_DEVICE float score_offset() const { return offset_; }

  // O is accumulated in units of the v_descale of the latest KV tile that the row sees, which
  // leaves all of e4m3's range to P. Returns the factor that converts O to the new unit.
  FAE_DEVICE float update_v_scale(int visible_keys) {
    if (!Config::kIsE4m3 || visible_keys == 0) return 1.f;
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

  InferenceParams const& params_;
  typename Config::WorkInfo const& item_;
  float q_descale_ = 1.f, k_descale_ = 1.f, v_descale_ = 1.f;
  float offset_ = 0.f;
  float v_scale_ = 1.f;
  float min_v_scale_ = FLT_MIN;
};

}  // namespace fae::sm100
