// How the dbias kernel divides a tile among its warps, and the layout of its shared memory.
#pragma once

#include "common/attention/backward_stats.cuh"
#include "common/mma_sync/mma.cuh"

namespace fae::sm80 {

using namespace mma_sync;

template <class Cfg>
struct DbiasConfig {
  static constexpr int kThreads = 32 * Cfg::kWarps;

  using Grid = WarpGrid<Cfg::kTileQ, Cfg::kTileKv, Cfg::kWarps>;
  using WarpTile = Product<Cfg::kDType, Grid::kSlabs, Grid::kCols>;  // of S, dP or dbias
  static_assert(Grid::kDown * Grid::kAcross == Cfg::kWarps);

  using QTile = SharedTile<Cfg::kTileQ, Cfg::kHeadDim>;
  using DoutTile = SharedTile<Cfg::kTileQ, Cfg::kHeadDimV>;
  using KTile = SharedTile<Cfg::kTileKv, Cfg::kHeadDim>;
  using VTile = SharedTile<Cfg::kTileKv, Cfg::kHeadDimV>;
  using Stats = RowStats<Grid::kRows>;  // each warp has its own

  static constexpr int kDoutOffset = QTile::kBytes;
  static constexpr int kKOffset = kDoutOffset + DoutTile::kBytes;
  static constexpr int kVOffset = kKOffset + KTile::kBytes;
  static constexpr int kStageBytes = kVOffset + VTile::kBytes;
  static constexpr int kStatsOffset = Cfg::kStages * kStageBytes;
  static constexpr int kBytes = kStatsOffset + Cfg::kWarps * sizeof(Stats);
  static_assert(Cfg::kStages == 1 || Cfg::kStages == 2);
  static_assert(kBytes <= Cfg::kSmemKb * 1024);

  uint32_t base = dynamic_shared_memory();

  FAE_DEVICE QTile q(int stage) const { return {base + stage * kStageBytes}; }
  FAE_DEVICE DoutTile dout(int stage) const { return {q(stage).address + kDoutOffset}; }
  FAE_DEVICE KTile k(int stage) const { return {q(stage).address + kKOffset}; }
  FAE_DEVICE VTile v(int stage) const { return {q(stage).address + kVOffset}; }
  FAE_DEVICE Stats& stats(int warp) const {
    return shared_at<Stats>(base + kStatsOffset + warp * sizeof(Stats));
  }
};

// The first query and key of a slab of the warp whose part of `tile` begins at `origin`.
template <class Cfg>
FAE_DEVICE TileCoord slab_coord(TileIndex tile, TileCoord origin, int slab) {
  return {tile.q_tile * Cfg::kTileQ + origin.row + slab * kBlock,
          tile.kv_tile * Cfg::kTileKv + origin.col};
}

}  // namespace fae::sm80
