// The tiles and shared memory of the mma.sync backward kernel for wide heads.
#pragma once

#include "common/attention/wide_backward_tiles.cuh"
#include "common/mma_sync/copy.cuh"
#include "common/mma_sync/mma.cuh"

namespace fae::sm80::wide_backward {

using namespace mma_sync;
using namespace fae::wide_backward;

inline constexpr int kWarps = 8;
inline constexpr int kThreads = 32 * kWarps;

using ScoreGrid = WarpGrid<kTileRows, kTileRows, kWarps>;
using GradientGrid = WarpGrid<kTileRows, kGradientCols, kWarps>;

// A step's part of each operand:
//
//   product   a                       b
//   S', dP'   K or V, KMajorTile      Q or dO, KMajorTile
//   dK, dV    dS' or P', KMajorTile   Q or dO, ChannelTile
//   dQ        dS', MMajorTile         K, ChannelTile
using KMajorTile = SharedTile<kTileRows, kStepDepth>;
using MMajorTile = SharedTile<kStepDepth, kTileRows>;
using ChannelTile = SharedTile<kStepDepth, kGradientCols>;
using SlotTile = SharedTile<kTileRows, kTileRows>;

// The addresses of a step's operands.
struct Stage {
  uint32_t a, b;
};

struct SharedStorage {
  static constexpr int kStageBytes = KMajorTile::kBytes + ChannelTile::kBytes;
  static constexpr int kStatsOffset = 2 * kStageBytes;
  static constexpr int kIndexOffset = kStatsOffset + sizeof(Stats);
  static constexpr int kBytes = kIndexOffset + sizeof(LongCount);
  static_assert(SlotTile::kBytes <= kStageBytes);

  uint32_t base = dynamic_shared_memory();

  FAE_DEVICE Stage stage_of(int step) const {
    uint32_t const first = base + (step & 1) * kStageBytes;
    return {first, first + KMajorTile::kBytes};
  }
  // P' and dS' take the place of the two stages.
  FAE_DEVICE SlotTile slot(SlotPart part) const { return {stage_of(int(part)).a}; }
  FAE_DEVICE Stats& stats() const { return shared_at<Stats>(base + kStatsOffset); }
  FAE_DEVICE LongCount& fetched_index() const { return shared_at<LongCount>(base + kIndexOffset); }
};

}  // namespace fae::sm80::wide_backward
