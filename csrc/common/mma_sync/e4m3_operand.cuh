// An e4m3 tile in shared memory as the B operand of an fp16 MMA, widened on its way to registers.
// Decode reads an FP8 cache like this.
//
// ldmatrix gives a lane four neighbouring bytes, whereas an MMA expects two pairs of channels that
// lie eight apart. No data is moved to mend that, since the order of the channels does not matter
// as long as all operands agree. Of each 16 channels, lane t of a quad has 4t to 4t + 3, in K and V
// and therefore also in Q and O.
#pragma once

#include "common/mma_sync/mma.cuh"
#include "common/util/fp8.cuh"

namespace fae::mma_sync {

// The columns of `tile` are words, of two channels each.
template <DepthAlong kDepthAlong, class Tile>
struct E4m3Operand {
  Tile tile;

  FAE_DEVICE OperandBlock block(int index, int depth) const {
    auto const lane = tile.cursor(lane_index() % 16, 0);
    uint32_t early_keys, late_keys;
    if constexpr (kDepthAlong == DepthAlong::cols) {
      cute::SM75_U32x2_LDSM_N::copy(lane.template ahead<cute::uint128_t>(index * kBlock, depth / 2),
                                    early_keys, late_keys);
      uint2 const early = widen_e4m3<DType::fp16>(early_keys);
      uint2 const late = widen_e4m3<DType::fp16>(late_keys);
      return {early.x, early.y, late.x, late.y};
    } else {
      // A word has two channels of two keys. The even channels become the first 8 columns.
      cute::SM75_U16x4_LDSM_T::copy(lane.template ahead<cute::uint128_t>(depth, index * kBlock / 2),
                                    early_keys, late_keys);
      uint2 const early = widen_e4m3<DType::fp16>(__byte_perm(early_keys, 0, 0x3120));
      uint2 const late = widen_e4m3<DType::fp16>(__byte_perm(late_keys, 0, 0x3120));
      return {early.x, late.x, early.y, late.y};
    }
  }
};

}  // namespace fae::mma_sync
