// How the wide kernel's warps divide a work tile, and the layout of its shared memory.
#pragma once

#include "common/mma_sync/mma.cuh"
#include "common/params/inference.h"
#include "kernels/decode/score_layout.cuh"
#include "kernels/decode/wide/work.cuh"

namespace fae::decode::wide {

using namespace mma_sync;

// Whether V is also the latent part of the keys, as in absorbed MLA.
FAE_DEVICE bool shares_rows(InferenceParams const& params) { return params.qv.data != nullptr; }

// Where a key's rows lie in global memory. `v` is null if the key reads as zeros.
struct alignas(16) KeyRows {
  uint16_t const* k;
  uint16_t const* v;
};

template <class Cfg>
struct WideConfig {
  static_assert(Cfg::kHeadDim == kMlaHeadDim && Cfg::kHeadDimV == kMaxHeadDim);

  static constexpr bool kE4m3 = Cfg::kFp8Inputs != Fp8Inputs::none;
  static constexpr int kChannelsPerWord = kE4m3 ? 2 : 1;
  static constexpr int kKeys = Cfg::kTileKv;
  static_assert(FAE_FP8_BLOCK % kKeys == 0);

  // A slab of 16 rows has one warp for each slice of the channels.
  static constexpr int kSlices = Cfg::kSlices;
  static constexpr int kWarps = Cfg::kTileQ / kBlock * kSlices;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kLatentCols = kMaxHeadDim / kSlices;
  static constexpr int kRopeCols = kMaxRopeDim / kSlices;

  // A buffer holds a tile of keys. The channels of K up to 512 count as latent, and the others as
  // rotary, whether the call is one of MLA or not. A V of its own takes the next buffer.
  using LatentTile = SharedTile<kKeys, kMaxHeadDim / kChannelsPerWord>;
  using RopeTile = SharedTile<kKeys, kMaxRopeDim / kChannelsPerWord>;
  static constexpr int kBuffers = 4;

  struct Shared {
    char buffers[kBuffers][LatentTile::kBytes + RopeTile::kBytes];
    float partial_scores[kWarps][kBlock * kKeys];
    KeyRows key_rows[kThreads];
    bool is_listed[kBuffers][kKeys];  // only in sparse attention
    // Q and O leave the main loop no registers for these.
    alignas(16) OperandBlock last_q[Cfg::kSmemQBlocks][kThreads];  // each thread's own
    Work work;
    TileRanges tiles[Cfg::kTileQ / kBlock];  // of each slab
    PackedQueries queries[Cfg::kTileQ / 2];  // of each quad
    RowMask row_masks[Cfg::kTileQ];
  };
  // The stream-K schedule takes a little static shared memory besides.
  static_assert(sizeof(Shared) + 128 <= Cfg::kSmemKb * 1024);

  static FAE_DEVICE Shared& shared() { return shared_at<Shared>(dynamic_shared_memory()); }

  static FAE_DEVICE LatentTile latent(int buffer) {
    return {dynamic_shared_memory() + buffer * uint32_t(sizeof(Shared::buffers[0]))};
  }
  static FAE_DEVICE RopeTile rope(int buffer) {
    return {latent(buffer).address + LatentTile::kBytes};
  }
  static FAE_DEVICE LatentTile values(InferenceParams const& params, int buffer) {
    return latent(buffer + !shares_rows(params));
  }
  static FAE_DEVICE int buffer_of(InferenceParams const& params, int step) {
    return step << !shares_rows(params) & (kBuffers - 1);
  }
};

}  // namespace fae::decode::wide
