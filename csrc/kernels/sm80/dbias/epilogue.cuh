// The epilogue of the dbias kernel, which stores a finished tile. If the bias is broadcast over
// queries or keys, it first sums the tile along those axes.
#pragma once

#include "common/attention/dbias_store.cuh"
#include "kernels/sm80/dbias/config.cuh"

namespace fae::sm80 {

template <class Cfg>
class DbiasEpilogue {
  using Shared = DbiasConfig<Cfg>;
  using Grid = typename Shared::Grid;
  using WarpTile = typename Shared::WarpTile;

 public:
  FAE_DEVICE DbiasEpilogue(BiasGradient const& dbias, int tile, int split, TileCoord origin)
      : dbias_(dbias),
        tile_(dbias.schedule.tile(tile)),
        origin_(origin),
        target_(dbias, tile_, split) {}

  // The whole CTA calls this.
  FAE_DEVICE void store(WarpTile const& sums) const {
    if (dbias_.sums_queries() || dbias_.sums_keys()) return reduce_and_store(sums);
#pragma unroll
    for (int slab = 0; slab < Grid::kSlabs; ++slab) {
      target_.store(sums[slab], slab_coord<Cfg>(tile_, origin_, slab));
    }
  }

 private:
  // The odd length of its rows keeps the sums along either axis free of bank conflicts.
  using Staged = float[Cfg::kTileQ][Cfg::kTileKv + 1];

  // Such a CTA has only one tile, so no load is in flight and the stages are free.
  FAE_DEVICE void reduce_and_store(WarpTile const& sums) const {
    static_assert(sizeof(Staged) <= Shared::kStatsOffset);
    static_assert(Cfg::kTileQ <= Shared::kThreads && Cfg::kTileKv <= Shared::kThreads);
    Staged& staged = shared_at<Staged>(Shared().base);
    __syncthreads();
    stage(sums, staged);
    __syncthreads();
    int const own = threadIdx.x;
    if (dbias_.sums_queries() && own < Cfg::kTileKv) {
      staged[0][own] = sum<Cfg::kTileQ>([&](int row) { return staged[row][own]; });
    }
    __syncthreads();
    if (!dbias_.sums_keys()) {
      if (own < Cfg::kTileKv) target_.store(0, tile_.kv_tile * Cfg::kTileKv + own, staged[0][own]);
    } else if (own < Cfg::kTileQ) {
      target_.store(tile_.q_tile * Cfg::kTileQ + own, 0,
                    sum<Cfg::kTileKv>([&](int col) { return staged[own][col]; }));
    }
  }

  FAE_DEVICE void stage(WarpTile const& sums, Staged& staged) const {
#pragma unroll
    for (int slab = 0; slab < Grid::kSlabs; ++slab) {
#pragma unroll
      for (int i = 0; i < sums[slab].kSize; ++i) {
        staged[origin_.lane_row(half_of(i)) + slab * kBlock][origin_.lane_col() + col_of(i)] =
            sums[slab][i];
      }
    }
  }

  template <int kCount, class Term>
  static FAE_DEVICE float sum(Term term) {
    float total = 0.f;
#pragma unroll 4
    for (int i = 0; i < kCount; ++i) total += term(i);
    return total;
  }

  BiasGradient const& dbias_;
  TileIndex tile_;
  TileCoord origin_;
  dbias::TargetMatrix<Cfg::kDType> target_;
};

}  // namespace fae::sm80
