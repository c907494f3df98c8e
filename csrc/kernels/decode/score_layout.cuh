// The decode kernel's layout for ScoreMod (common/attention/score_layout.cuh). With GQA packing,
// each row of a fragment is a different pair of token and head.
#pragma once

#include "common/mma_sync/smem_tile.cuh"
#include "common/util/fragment.cuh"
#include "kernels/decode/row_masks.cuh"

namespace fae::decode {

// What a lane knows about its two rows.
struct PackedQueries {
  Range keys[2];  // in each row's window
  int positions[2];
  RowPair slopes;
};

template <int kKeys>
struct ScoreLayout {
  using Scores = Fragment<kKeys>;

  PackedQueries const& queries;
  Range const& full_steps;  // in units of kKeys
  int first_key;
  bool has_row_masks;
  uint32_t row_masks;                    // in shared memory, 16 for each warp
  mutable int seen[2] = {kKeys, kKeys};  // how many keys each row sees, after ScoreMod::apply

  FAE_DEVICE float alibi_slope(int i) const { return queries.slopes[half_of(i)]; }
  FAE_DEVICE float distance(int i) const {
    return float(queries.positions[half_of(i)] - lane_key()) + float(-col_of(i));
  }

  FAE_DEVICE bool needs_mask() const { return !full_steps.contains(floor_div(first_key, kKeys)); }
  FAE_DEVICE void mask(Scores& scores) const {
    if (__builtin_expect(has_row_masks, false)) return apply_row_masks(scores);
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      if (!queries.keys[half_of(i)].contains(lane_key() + col_of(i))) scores[i] = -kInfinity;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      seen[half] = queries.keys[half].clamped({first_key, first_key + kKeys}).size();
    }
  }

 private:
  FAE_DEVICE void apply_row_masks(Scores& scores) const {
    // Without this fence, what follows from the index would stay in registers through the main
    // loop.
    unsigned thread = threadIdx.x;
    asm volatile("" : "+r"(thread));
    unsigned const row = thread / 32 * 16 + thread % 32 / 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      RowMask const& mask =
          mma_sync::shared_at<RowMask>(row_masks + (row + 8 * half) * unsigned(sizeof(RowMask)));
      uint32_t const visible = mask.visible<kKeys>(queries.keys[half], first_key);
      uint32_t const own = visible >> (thread % 4 * 2);
      seen[half] = count_ones(visible);
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i) {
        if (half_of(i) == half && !(own & (1u << col_of(i)))) scores[i] = -kInfinity;
      }
    }
  }

  FAE_DEVICE int lane_key() const { return TileCoord{0, first_key}.lane_col(); }
};

}  // namespace fae::decode
