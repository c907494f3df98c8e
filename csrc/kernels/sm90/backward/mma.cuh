// The products of a backward step, for a math group's 64 keys. Each starts one group of MMAs.
#pragma once

#include "kernels/sm90/wgmma.cuh"

namespace fae::sm90 {

// S' = K Q', or dP' = V dO', for the keys from `first_key` on.
template <DType kDType, int kQueries, class KeyTile, class QueryTile>
FAE_DEVICE void start_key_by_query(Fragment<kQueries>& result, KeyTile const& keys,
                                   QueryTile const& queries, int first_key = 0) {
  start_mmas<kDType>(Into::fresh, result,
                     keys.template operand<Sum::over_cols, kGroupRows>(first_key),
                     queries.template operand<Sum::over_cols, kQueries>());
}

// dV += P' dO, or dK += dS' Q.
template <DType kDType, int kCols, class QueryTile>
FAE_DEVICE void start_key_sum(Fragment<kCols>& sum, PackedFragment<QueryTile::kRows>& factor,
                              QueryTile const& queries) {
  start_mmas<kDType>(Into::sum, sum, factor, queries.template operand<Sum::over_rows, kCols>());
}

// dS K over all the keys of these tiles: the part of it that begins at `corner`.
template <DType kDType, int kCols, class ScoreTile, class KeyTile>
FAE_DEVICE void start_dq_terms(Into into, Fragment<kCols>& dq, ScoreTile const& dscores,
                               KeyTile const& keys, Corner corner) {
  start_mmas<kDType>(into, dq, dscores.template operand<Sum::over_rows, kGroupRows>(0, corner.row),
                     keys.template operand<Sum::over_rows, kCols>(0, corner.col));
}

}  // namespace fae::sm90
