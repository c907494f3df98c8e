// The tile types of the kernel for short sequences, and the layout of its shared memory.
#pragma once

#include "common/mma_sync/mma.cuh"
#include "common/mma_sync/smem_tile.cuh"
#include "common/problem/geometry.h"

namespace fae::decode {

using namespace mma_sync;

// As TensorView::at. A 64-bit product takes two instructions with an unsigned index, and five with
// a signed one.
FAE_DEVICE uint16_t const* row_of(TensorView const& tensor, unsigned batch, unsigned row,
                                  unsigned head) {
  return tensor.data +
         (batch * tensor.batch_stride + row * tensor.row_stride + head * tensor.head_stride);
}

template <class Cfg>
struct ShortConfig {
  static constexpr int kWarps = Cfg::kTileQ / kBlock;
  static constexpr int kThreads = 32 * kWarps;

  // The output is staged where Q lies.
  using QTile = SharedTile<Cfg::kTileQ, Cfg::kHeadDim>;
  using KvTile = SharedTile<Cfg::kTileKv, Cfg::kHeadDim>;
  static_assert(Cfg::kHeadDimV == Cfg::kHeadDim);

  // The bytes before Q are for `find_work`. A stage is a tile of K and one of V, and each launch
  // chooses how many there are.
  static constexpr int kQOffset = 128;
  static constexpr int kStagesOffset = kQOffset + QTile::kBytes;
  static constexpr int kStageBytes = 2 * KvTile::kBytes;
  static constexpr int kMaxBytes = Cfg::kSmemKb * 1024;
  static_assert(kStagesOffset + kStageBytes <= kMaxBytes);

  static FAE_DEVICE QTile q_tile() { return {dynamic_shared_memory() + kQOffset}; }
  static FAE_DEVICE KvTile k_tile(int stage) {
    return {dynamic_shared_memory() + kStagesOffset + stage * kStageBytes};
  }
  static FAE_DEVICE KvTile v_tile(int stage) { return {k_tile(stage).address + KvTile::kBytes}; }
};

}  // namespace fae::decode
