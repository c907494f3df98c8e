// The tile of the bias that a dbias CTA keeps in registers from one step to the next, in float32.
// `of_slab` gives a bias class for ScoreMod. A tile serves all batch entries, so it is loaded up to
// the tensors' ends, whatever seqused says.
#pragma once

#include "common/attention/bias.cuh"
#include "kernels/sm80/dbias/config.cuh"

namespace fae::sm80 {

template <class Cfg>
class BiasInRegisters {
  using Grid = typename DbiasConfig<Cfg>::Grid;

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

  FAE_DEVICE Slab of_slab(int slab) const { return slabs_[slab]; }

 private:
  Slab slabs_[Grid::kSlabs] = {};
};

}  // namespace fae::sm80
