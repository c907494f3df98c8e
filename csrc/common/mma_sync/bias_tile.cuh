// A tile of an aligned 16-bit attn_bias in shared memory, with queries as rows.
#pragma once

#include "common/attention/bias.cuh"
#include "common/mma_sync/copy.cuh"
#include "common/mma_sync/mma.cuh"

namespace fae::mma_sync {

template <class Cfg, int kRows = Cfg::kTileQ>
struct BiasTile {
  // A kernel without a stage for it may have a tile_kv that no SharedTile has.
  using Tile = SharedTile<kRows, Cfg::kBiasStages ? Cfg::kTileKv : 32>;
  static constexpr int kBytes = Cfg::kBiasStages * Tile::kBytes;
  static_assert(Cfg::kBiasStages <= 1);

  Tile tile;

  // Starts the copy, which finish_loads waits for. kThreads consecutive threads call this.
  template <int kThreads>
  FAE_DEVICE void load(Bias const& bias, Sequence const& sequence, int head, int q_tile,
                       int kv_tile) const {
    if constexpr (Cfg::kBiasStages > 0) {
      TensorView columns = bias.rows(sequence.k.len - kv_tile * Tile::kCols);
      columns.data += kv_tile * Tile::kCols;
      GlobalTiles<Tile, kThreads>(columns, sequence.batch, sequence.q, head)
          .load_ragged(q_tile, tile);
    }
  }

  // For the fragment that begins at `coord` in the tile of S, or of its transpose.
  template <int kCols, RowsAre kRowsAre>
  FAE_DEVICE PackedBias<Cfg::kDType, kCols> read(TileCoord coord) const {
    // An A operand has the layout of a PackedFragment.
    constexpr auto kDepthAlong = kRowsAre == RowsAre::queries ? DepthAlong::cols : DepthAlong::rows;
    SharedOperand<Operand::a, kDepthAlong, Tile> const rows = {tile, coord.row};
    PackedBias<Cfg::kDType, kCols> bias;
#pragma unroll
    for (int col = 0; col < kCols; col += kBlock) {
      OperandBlock const block = rows.block(0, coord.col + col);
#pragma unroll
      for (int i = 0; i < 4; ++i) bias.pairs.v[col / 4 + i] = block.v[i];
    }
    return bias;
  }
};

}  // namespace fae::mma_sync
