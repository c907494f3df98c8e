// The five matrix products of a backward step, for the 64 keys of a consumer warpgroup. ' marks a
// transpose. Each function issues and commits one group of WGMMAs, and does not wait for it.
//
// The scores are computed transposed, with keys as rows. P' and dS' then lie in registers just as
// the A operands of dV and dK must, and only dQ needs dS' in shared memory.
#pragma once

#include "kernels/sm90/wgmma.cuh"

namespace fae::sm90 {

// S' = K Q', or dP' = V dO', for the keys from `first_key` on.
template <DType kDType, int kQueries, class KeyTile, class QueryTile>
FAE_DEVICE void issue_key_by_query(Fragment<kQueries>& result, KeyTile const& keys,
                                   QueryTile const& queries, int first_key = 0) {
  wgmma_issue<kDType>(Accumulate::no, result,
                      keys.template operand<Major::K, kWarpgroupRows>(first_key),
                      queries.template operand<Major::K, kQueries>());
}

// dV += P' dO, or dK += dS' Q.
template <DType kDType, int kCols, class QueryTile>
FAE_DEVICE void issue_dkv(Fragment<kCols>& sum, PackedFragment<QueryTile::kRows>& factor,
                          QueryTile const& queries) {
  wgmma_issue<kDType>(Accumulate::yes, sum, factor, queries.template operand<Major::MN, kCols>());
}

// dQ = dS K, summed over all the keys of these tiles. Computes the 64 x kCols block of dQ that
// begins at `coord`.
template <DType kDType, int kCols, class ScoreTile, class KeyTile>
FAE_DEVICE void issue_ds_k(Accumulate accumulate, Fragment<kCols>& dq, ScoreTile const& dscores,
                           KeyTile const& keys, TileCoord coord) {
  wgmma_issue<kDType>(accumulate, dq,
                      dscores.template operand<Major::MN, kWarpgroupRows>(0, coord.row),
                      keys.template operand<Major::MN, kCols>(0, coord.col));
}

}  // namespace fae::sm90
