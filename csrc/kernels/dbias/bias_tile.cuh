// The two places where a dbias CTA may keep its tile of the bias from one step to the next. In
// both, `of_slab` gives a bias class for ScoreMod. A tile serves all batch entries, so it is loaded
// up to the tensors' ends, whatever seqused says.
#pragma once

#include "common/attention/bias.cuh"
#include "common/mma_sync/copy.cuh"
#include "kernels/dbias/config.cuh"

namespace fae::dbias {

// For a 16-bit bias whose rows are whole, aligned chunks of 16 bytes.
template <class Cfg>
struct BiasInSharedMemory {
  using Shared = Config<Cfg>;
  static constexpr int kCols = Shared::Grid::kCols;

  // Starts the copy, which finish_loads waits for.
  FAE_DEVICE void load(BackwardParams const& params, TileIndex tile, TileCoord) {
    auto const& bytes = params.bias.bytes;
    int const first_key = tile.kv_tile * Cfg::kTileKv;
    char* const first = const_cast<char*>(&bytes(tile.batch, tile.head));
    TensorView const columns = {.data = reinterpret_cast<uint16_t*>(first) + first_key,
                                .row_stride = bytes.strides[2] >> 1,
                                .cols = min(params.layout.k.rows - first_key, Cfg::kTileKv)};
    GlobalTiles<typename Shared::BiasTile, Shared::kThreads>(columns, 0, {0, params.layout.q.rows},
                                                             0)
        .load(tile.q_tile, Shared().bias());
  }

  // An A operand has the layout of a PackedFragment.
  FAE_DEVICE PackedBias<Cfg::kDType, kCols> of_slab(int slab, TileCoord origin) const {
    PackedBias<Cfg::kDType, kCols> bias;
    auto const rows = rows_as<Operand::a>(Shared().bias(), origin.row);
#pragma unroll
    for (int col = 0; col < kCols; col += kBlock) {
      OperandBlock const block = rows.block(slab, origin.col + col);
#pragma unroll
      for (int i = 0; i < 4; ++i) bias.pairs.v[col / 4 + i] = block.v[i];
    }
    return bias;
  }
};

// For any bias, in float32.
template <class Cfg>
class BiasInRegisters {
  using Grid = typename Config<Cfg>::Grid;

  struct Slab : Fragment<Grid::kCols> {
    static FAE_DEVICE constexpr bool is_given() { return true; }
  };

 public:
  FAE_DEVICE void load(BackwardParams const& params, TileIndex tile, TileCoord origin) {
    Sequence const whole = {tile.batch, {0, params.layout.q.rows}, {0, params.layout.k.rows}};
#pragma unroll
    for (int slab = 0; slab < Grid::kSlabs; ++slab) {
      GlobalBias<Cfg::kDType, RowsAre::queries> const bias(params.bias, whole, tile.head,
                                                           slab_coord<Cfg>(tile, origin, slab));
#pragma unroll
      for (int i = 0; i < Slab::kSize; ++i) slabs_[slab][i] = bias[i];
    }
  }

  FAE_DEVICE Slab of_slab(int slab, TileCoord) const { return slabs_[slab]; }

 private:
  Slab slabs_[Grid::kSlabs] = {};
};

}  // namespace fae::dbias
