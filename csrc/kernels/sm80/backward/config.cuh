// The layout of the sm80 backward kernel's shared memory. kernel.cuh draws how it is used.
#pragma once

#include "common/attention/softmax_backward.cuh"
#include "common/mma_sync/bias_tile.cuh"

namespace fae::sm80 {

using namespace mma_sync;

template <class Cfg>
struct BackwardConfig {
  static constexpr int kThreads = 32 * Cfg::kWarps;

  using KTile = SharedTile<Cfg::kTileKv, Cfg::kHeadDim>;
  using VTile = SharedTile<Cfg::kTileKv, Cfg::kHeadDimV>;
  using QTile = SharedTile<Cfg::kTileQ, Cfg::kHeadDim>;
  using DoutTile = SharedTile<Cfg::kTileQ, Cfg::kHeadDimV>;
  using ScoreTile = SharedTile<Cfg::kTileKv, Cfg::kTileQ>;
  using Stats = RowStats<Cfg::kTileQ>;

  static constexpr int kStageBytes = QTile::kBytes + DoutTile::kBytes;
  static constexpr int kKOffset = 0;
  static constexpr int kVOffset = kKOffset + KTile::kBytes;
  static constexpr int kStagesOffset = kVOffset + VTile::kBytes;
  static constexpr int kProbsOffset = kStagesOffset + Cfg::kQStages * kStageBytes;
  static constexpr int kDscoresOffset = kProbsOffset + ScoreTile::kBytes;
  static constexpr int kBiasOffset = kDscoresOffset + ScoreTile::kBytes;
  static constexpr int kStatsOffset = kBiasOffset + BiasTile<Cfg>::kBytes;
  static constexpr int kWorkOffset = kStatsOffset + sizeof(Stats);
  static constexpr int kBytes = kWorkOffset + sizeof(WorkTile);
  static_assert(Cfg::kQStages == 1 || Cfg::kQStages == 2);
  static_assert(kBytes <= Cfg::kSmemKb * 1024);

  uint32_t base = dynamic_shared_memory();

  FAE_DEVICE KTile k() const { return {base + kKOffset}; }
  FAE_DEVICE VTile v() const { return {base + kVOffset}; }
  FAE_DEVICE QTile q(int stage) const { return {base + kStagesOffset + stage * kStageBytes}; }
  FAE_DEVICE DoutTile dout(int stage) const { return {q(stage).address + QTile::kBytes}; }
  FAE_DEVICE ScoreTile probs() const { return {base + kProbsOffset}; }
  FAE_DEVICE ScoreTile dscores() const { return {base + kDscoresOffset}; }
  FAE_DEVICE BiasTile<Cfg> bias() const { return {base + kBiasOffset}; }
  FAE_DEVICE Stats& stats() const { return shared_at<Stats>(base + kStatsOffset); }
  // The work tile lives in shared memory, because the main loop has no registers to spare for it.
  FAE_DEVICE WorkTile& work() const { return shared_at<WorkTile>(base + kWorkOffset); }
};

}  // namespace fae::sm80
