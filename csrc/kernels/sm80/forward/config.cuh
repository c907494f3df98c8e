// The tile types of the sm80 forward kernel, and the layout of its shared memory.
#pragma once

#include "common/mma_sync/bias_tile.cuh"
#include "common/mma_sync/mma.cuh"
#include "common/mma_sync/smem_tile.cuh"

namespace fae::sm80 {

using namespace mma_sync;

template <class Cfg>
struct ForwardConfig {
  static constexpr int kThreads = 32 * Cfg::kWarps;
  static constexpr int kWarpRows = Cfg::kTileQ / Cfg::kWarps;
  static constexpr int kSlabs = kWarpRows / kBlock;

  using QTile = SharedTile<Cfg::kTileQ, Cfg::kHeadDim>;
  using KTile = SharedTile<Cfg::kTileKv, Cfg::kHeadDim>;
  using VTile = SharedTile<Cfg::kTileKv, Cfg::kHeadDimV>;
  using OutTile = SharedTile<Cfg::kTileQ, Cfg::kHeadDimV>;

  // If Q moves to registers, V reuses its shared memory. The output is staged where Q lies.
  static constexpr int kBiasOffset = 0;
  static constexpr int kKOffset = kBiasOffset + BiasTile<Cfg>::kBytes;
  static constexpr int kVOffset = kKOffset + KTile::kBytes;
  static constexpr int kQOffset = kVOffset + (Cfg::kQInRegisters ? 0 : VTile::kBytes);
  static constexpr int kBytes = max(kQOffset + QTile::kBytes, kVOffset + VTile::kBytes);
  static_assert(OutTile::kBytes <= QTile::kBytes);
  static_assert(kBytes <= Cfg::kSmemKb * 1024);

  static FAE_DEVICE BiasTile<Cfg> bias() { return {dynamic_shared_memory() + kBiasOffset}; }
};

}  // namespace fae::sm80
