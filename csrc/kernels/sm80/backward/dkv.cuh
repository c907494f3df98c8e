// The dK and dV accumulators of the sm80 backward kernel, which stay in registers for a whole work
// tile, and the epilogue that stores them.
#pragma once

#include "common/mma_sync/copy.cuh"
#include "common/mma_sync/mma.cuh"
#include "kernels/sm80/backward/config.cuh"

namespace fae::sm80 {

using namespace mma_sync;

// The first half of the warps holds dV and the second half dK. Compared with giving each warp a
// part of both, a warp has one product that is twice as large, which saves a third of its reads
// from shared memory.
template <class Cfg>
class DkvAccumulator {
  using Config = BackwardConfig<Cfg>;
  static constexpr unsigned kHalf = Cfg::kWarps / 2;
  using Grid = WarpGrid<Cfg::kTileKv, Cfg::kHeadDim, kHalf>;
  // A narrower dV is split as dK is, and uses the first columns of the same registers.
  static constexpr int kDkCols = Grid::kCols;
  static constexpr int kDvCols = Cfg::kHeadDimV / Grid::kAcross;
  static_assert(Grid::kDown * Grid::kAcross == kHalf);
  static_assert(kDvCols % kBlock == 0 && kDvCols <= kDkCols);

 public:
  FAE_DEVICE explicit DkvAccumulator(int warp) : warp_(warp) {}

  FAE_DEVICE bool holds_dk() const { return warp_ >= kHalf; }

  // dK += dS' Q, or dV += P' dO. Where the sizes allow, both halves run the same instructions.
  FAE_DEVICE void add_step(int stage) {
    auto const a =
        rows_as<Operand::a>(holds_dk() ? shared_.dscores() : shared_.probs(), origin().row);
    if constexpr (kDvCols == kDkCols) {
      auto const b = holds_dk() ? shared_.q(stage) : shared_.dout(stage);
      sum_.template add<Cfg::kTileQ>(a, cols_as<Operand::b>(b, origin().col));
    } else if (holds_dk()) {
      sum_.template add<Cfg::kTileQ>(a, cols_as<Operand::b>(shared_.q(stage), origin().col));
    } else {
      sum_.template add<Cfg::kTileQ, kDvCols>(
          a, cols_as<Operand::b>(shared_.dout(stage), origin().col));
    }
  }

  // The whole CTA calls this. If the main loop is split, it stores fp32 partials for
  // backward_postprocess to sum.
  FAE_DEVICE void store(BackwardParams const& params, WorkTile const& work) const {
    if (params.schedule.splits == 1) {
      store_gradients(params, work);
    } else if (holds_dk()) {
      store_partial<kDkCols>(params.dk_acc, work);
    } else {
      store_partial<kDvCols>(params.dv_acc, work);
    }
  }

 private:
  // Where this warp's block of dK or dV begins in the tile.
  FAE_DEVICE TileCoord origin() const {
    TileCoord const of_dk = Grid::coord(warp_ % kHalf);
    return {of_dk.row, holds_dk() ? of_dk.col : floor_div(of_dk.col, kDkCols) * kDvCols};
  }

  template <int kCols>
  FAE_DEVICE Fragment<kCols> first_cols(int slab) const {
    Fragment<kCols> values;
#pragma unroll
    for (int i = 0; i < values.kSize; ++i) values[i] = sum_[slab][i];
    return values;
  }

  template <int kCols>
  FAE_DEVICE void store_partial(Accumulator const& acc, WorkTile const& work) const {
    Span const keys = work.sequence.k;
    int const first_row = work.tile * Cfg::kTileKv + origin().row;
    int const first_slab = acc.first_slab(work.sequence.batch, keys.start) + first_row / kBlock;
    float* const blocks = acc.slab(work.head, first_slab, work.split) + origin().col * kBlock;
#pragma unroll
    for (int slab = 0; slab < Grid::kSlabs; ++slab) {
      if (first_row + slab * kBlock >= keys.len) break;
      store_blocks(first_cols<kCols>(slab), blocks + slab * kBlock * acc.cols);
    }
  }

  // The gradients are staged in the buffers of K and V, so that global memory is written in whole
  // rows.
  FAE_DEVICE void store_gradients(BackwardParams const& params, WorkTile const& work) const {
    __syncthreads();  // the last dQ is still reading K
    if (holds_dk()) {
      stage<kDkCols>(shared_.k(), params.score.scale);
    } else {
      stage<kDvCols>(shared_.v(), params.dropout.keep_scale);
    }
    __syncthreads();
    auto const [batch, queries, keys] = work.sequence;
    GlobalTiles<typename Config::KTile, Config::kThreads> const dk(params.dk, batch, keys,
                                                                   work.head);
    GlobalTiles<typename Config::VTile, Config::kThreads> const dv(params.dv, batch, keys,
                                                                   work.head);
    dk.store(work.tile, shared_.k());
    dv.store(work.tile, shared_.v());
  }

  template <int kCols, class Tile>
  FAE_DEVICE void stage(Tile tile, float scale) const {
#pragma unroll
    for (int slab = 0; slab < Grid::kSlabs; ++slab) {
      Fragment<kCols> values = first_cols<kCols>(slab);
      values.scale_rows({scale, scale});
      tile.store(pack<Cfg::kDType>(values), {origin().row + slab * kBlock, origin().col});
    }
  }

  Config shared_;
  unsigned warp_;
  Product<Cfg::kDType, Grid::kSlabs, kDkCols> sum_;
};

}  // namespace fae::sm80
