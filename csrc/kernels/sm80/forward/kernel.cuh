// The forward kernel on mma.sync and cp.async, for sm80 and every later GPU. It follows
// FlashAttention 2. A CTA takes one tile of queries, and its warps divide the rows (warp_tile.cuh),
// so softmax stays inside a warp and P stays in registers. KV tiles go from last to first. All
// warps both load and compute, with ' for transposed:
//
//   load     Q, K0 | V0             | K1         | V1             | K2         |
//   compute        | S0 = Q K0', P0 | O += P0 V0 | S1 = Q K1', P1 | O += P1 V1 | ...
//
// Each | is finish_loads: one tile has landed, and the other one's buffer is free to refill.
// Several CTAs share an SM, so the MMAs of one overlap the softmax of another. A second stage for K
// and V would save a barrier, but is no faster on an H200, and on Ampere it leaves space for one
// CTA fewer.
//
// The prefill kernel is this one with K and V from a KV cache (kv_loads.cuh), and with split-KV
// (schedule/split_kv.h).
#pragma once

#include "common/problem/tile_iterator.h"
#include "common/util/launch.cuh"
#include "kernels/sm80/find_work.cuh"
#include "kernels/sm80/forward/kv_loads.cuh"
#include "kernels/sm80/forward/warp_tile.cuh"

namespace fae::sm80 {

template <class Cfg>
FAE_DEVICE auto kv_tiles_of(ParamsOf<Cfg> const& params, SplitWorkTile const& work,
                            MaskOf<Cfg> const& mask) {
  if constexpr (Cfg::kListsTiles) {
    return ListedTiles(params.tile_lists, work);
  } else {
    Range tiles =
        key_tiles_by_warp(mask, work.tile * Cfg::kTileQ, Cfg::kTileQ, Cfg::kTileKv).visible;
    if constexpr (kIsPrefill<Cfg>) tiles = params.split_kv.tiles_of(mask, work, tiles);
    return BandTiles(tiles);
  }
}

// Segments end at fixed keys (attention/promotion.cuh, schedule/split_kv.h).
template <class Cfg>
FAE_DEVICE bool ends_segment(ParamsOf<Cfg> const& params, int index) {
  if constexpr (kIsPrefill<Cfg>) {
    return KeySegments(Cfg::kTileKv, params.split_kv.is_batch_invariant).begin_at(index) == index;
  } else {
    return index % unsigned(kSegmentTiles<Cfg::kTileKv>) == 0;
  }
}

template <class Cfg>
__global__ void __launch_bounds__(ForwardConfig<Cfg>::kThreads, Cfg::kCtasPerSm)
    forward_kernel(__grid_constant__ ParamsOf<Cfg> const params) {
  using Config = ForwardConfig<Cfg>;
  constexpr int kThreads = Config::kThreads;

  if (!has_work<Cfg>(params, blockIdx.x)) return;
  SplitWorkTile const work = find_work<Cfg>(params, blockIdx.x);
  auto const [batch, queries, keys] = work.sequence;
  int const kv_head = floor_div(work.head, params.layout.group);
  MaskOf<Cfg> const mask = mask_of<Cfg>(params, work.sequence);
  auto const kv_tiles = kv_tiles_of<Cfg>(params, work, mask);

  uint32_t const shared = dynamic_shared_memory();
  typename Config::QTile const q_tile = {shared + Config::kQOffset};
  typename Config::KTile const k_tile = {shared + Config::kKOffset};
  typename Config::VTile const v_tile = {shared + Config::kVOffset};
  typename Config::OutTile const out_tile = {q_tile.address};
  GlobalTiles<typename Config::QTile, kThreads> const q(params.q, batch, queries, work.head);
  KvTiles<Cfg, typename Config::KTile, Holds::keys> k(params, work, kv_head, kv_tiles.first());
  KvTiles<Cfg, typename Config::VTile, Holds::values> v(params, work, kv_head, kv_tiles.first());

  auto const load_k = [&](int kv_tile) {
    k.load(kv_tile, k_tile);
    Config::bias().template load<kThreads>(params.bias, work.sequence, work.head, work.tile,
                                           kv_tile);
  };
  if (!kv_tiles.empty()) {
    q.load(work.tile, q_tile);
    load_k(kv_tiles.first());
  }
  WarpTile<Cfg> rows(params, work, mask, q_tile);
  if constexpr (Cfg::kQInRegisters) {
    finish_loads();
    rows.move_q_to_registers();
  }

  auto const step = [&](auto const& at) {
    int const kv_tile = *at;
    typename WarpTile<Cfg>::Probs probs;
    finish_loads();
    v.load(kv_tile, v_tile);
    if (rows.sees(at)) rows.softmax_step(at, k_tile, probs);

    finish_loads();
    if (!kIsShort<Cfg> && at.has_next()) load_k(at.next_tile());
    if (rows.sees(at)) rows.add_pv(probs, v_tile);
  };

  typename WarpTile<Cfg>::Segments segments;
  // Whether there are earlier ones. The prefill kernel has no register to spare for this.
  std::conditional_t<kIsPrefill<Cfg>, int volatile, bool> has_segments = false;
#pragma unroll 1
  for (auto at = kv_tiles.before_begin(); at.has_next();) {
#pragma unroll 1
    do {
      step(++at);
    } while (!kIsShort<Cfg> && at.has_next() && !ends_segment<Cfg>(params, at.index()));
    if (kIsShort<Cfg> || at.index() == kv_tiles.last_index()) break;
    rows.end_segment(segments, !has_segments);
    has_segments = true;
  }

  // With Q in registers, the output tile overlaps V, which other warps may still be reading.
  if constexpr (Cfg::kQInRegisters) __syncthreads();
  rows.finalize(segments, has_segments, out_tile);
  if (kIsPrefill<Cfg> && work.splits > 1) return;
  __syncthreads();
  GlobalTiles<typename Config::OutTile, kThreads>(params.out, batch, queries, work.head)
      .store(work.tile, out_tile);
}

template <class Cfg>
cudaError_t launch_forward(ParamsOf<Cfg> const& params, cudaStream_t stream) {
  using Config = ForwardConfig<Cfg>;
  return launch<forward_kernel<Cfg>>({.grid = dim3(params.schedule.max_work_tiles),
                                      .threads = Config::kThreads,
                                      .smem_bytes = Config::kBytes},
                                     stream, params);
}

}  // namespace fae::sm80
