// The TMA descriptor of an attn_bias, whose rows are queries and whose columns are keys.
#pragma once

#include "common/params/forward.h"
#include "common/pipeline/tma.cuh"

namespace fae::sm90 {

template <class Tile>
struct BiasMap : TileMap<Tile> {
  cudaError_t init(ForwardParams const& params) {
    return TileMap<Tile>::init(params.bias.rows(params.layout.k.rows), params.q);
  }
};

// In place of a member that only the kernels with bias stages have.
struct Absent {
  cudaError_t init(ForwardParams const&) { return cudaSuccess; }
};

template <class Cfg, class Member>
using IfBiasStages = std::conditional_t<(Cfg::kBiasStages > 0), Member, Absent>;

}  // namespace fae::sm90
