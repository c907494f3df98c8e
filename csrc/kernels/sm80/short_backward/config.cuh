// The shared memory of the backward kernel for short sequences. kernel.cuh draws how it is used.
#pragma once

#include "common/mma_sync/bias_tile.cuh"

namespace fae::sm80 {

using namespace mma_sync;

template <class Cfg>
struct ShortBackwardConfig {
  static constexpr int kThreads = 32 * Cfg::kWarps;
  static constexpr int kSlabs = Cfg::kTileQ / kBlock;  // of one step
  static_assert(kSlabs <= Cfg::kWarps && Cfg::kHeadDimV == Cfg::kHeadDim);

  using KvTile = SharedTile<Cfg::kTileKv, Cfg::kHeadDim>;
  using RowTile = SharedTile<kBlock, Cfg::kHeadDim>;
  using ScoreTile = SharedTile<kBlock, 2 * Cfg::kTileKv>;  // P, and beside it dS
  using SlabBias = BiasTile<Cfg, kBlock>;
  static constexpr int kDscoresCol = Cfg::kTileKv;

  static constexpr int kSlabBytes = 3 * RowTile::kBytes + ScoreTile::kBytes + SlabBias::kBytes;
  static constexpr int kBytes = 2 * KvTile::kBytes + kSlabs * kSlabBytes;
  static_assert(kBytes <= Cfg::kSmemKb * 1024);

  // The buffers of one slab of queries.
  struct SlabTiles {
    uint32_t base;

    FAE_DEVICE RowTile q() const { return {base}; }
    FAE_DEVICE RowTile dout() const { return {base + RowTile::kBytes}; }
    FAE_DEVICE RowTile out() const { return {base + 2 * RowTile::kBytes}; }
    FAE_DEVICE ScoreTile scores() const { return {base + 3 * RowTile::kBytes}; }
    FAE_DEVICE SlabBias bias() const { return {scores().address + ScoreTile::kBytes}; }
  };

  static FAE_DEVICE KvTile k() { return {dynamic_shared_memory()}; }
  static FAE_DEVICE KvTile v() { return {k().address + KvTile::kBytes}; }
  static FAE_DEVICE SlabTiles slab(int index) {
    return {v().address + KvTile::kBytes + index * kSlabBytes};
  }
};

}  // namespace fae::sm80
