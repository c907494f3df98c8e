// The forward pass on mma.sync. A block takes one tile of queries, and its warps split the rows, so
// softmax stays inside a warp and P in registers. Key tiles go last to first.
//
//   copy   Q, K0 | V0             | K1         | V1             | K2         |
//   math         | S0 = Q K0', P0 | O += P0 V0 | S1 = Q K1', P1 | O += P1 V1 | ...
//
// Each | is finish_loads: one tile has landed, and the other one's buffer is free to refill. Small
// blocks share an SM, so the MMAs of one run under the softmax of another. A second stage for K and
// V would save a barrier, but measured no faster on an H200, and on Ampere it costs a block.
//
// The prefill kernel is the same, with K and V from a cache. Given e4m3 queries it finds only the
// lse, for which the sums of Hopper's e4m3 tensor cores are too coarse.
#pragma once

#include "common/util/launch.cuh"
#include "kernels/sm80/forward/kv_loads.cuh"
#include "kernels/sm80/forward/warp_tile.cuh"

namespace fae::sm80 {

template <class Row>
__global__ void __launch_bounds__(ForwardLayout<Row>::kThreads, Row::kBlocksPerSm)
    forward_kernel(__grid_constant__ ParamsOf<Row> const params) {
  using Layout = ForwardLayout<Row>;
  constexpr int kThreads = Layout::kThreads;

  if (int(blockIdx.x) >= params.schedule.items(params.geometry)) return;
  Work const work = params.schedule.work(params.geometry, blockIdx.x);
  auto const [batch, queries, keys] = work.sequence;
  int const kv_head = div_down(work.head, params.geometry.group);
  Mask const mask(params.window, work.sequence);
  Range const kv_tiles = mask.key_tiles(work.tile * Row::kTileQ, Row::kTileQ, Row::kTileKv).visible;

  uint32_t const shared = dynamic_shared_memory();
  typename Layout::QTile const q_tile = {shared + Layout::kQOffset};
  typename Layout::KTile const k_tile = {shared + Layout::kKOffset};
  typename Layout::VTile const v_tile = {shared + Layout::kVOffset};
  typename Layout::OutTile const out_tile = {q_tile.address};
  GlobalTiles<typename Layout::QTile, kThreads> const q(params.q, batch, queries, work.head);
  KeyTiles<Row, typename Layout::KTile, Holds::keys> k(params, work, kv_head, kv_tiles.end - 1);
  KeyTiles<Row, typename Layout::VTile, Holds::values> v(params, work, kv_head, kv_tiles.end - 1);

  bool lse_only = false;
  if constexpr (Row::kE4m3Inputs > 0) lse_only = params.e4m3_inputs == 3;

  if (!kv_tiles.empty()) {
    if (!lse_only) q.load(work.tile, q_tile);
    k.load(kv_tiles.end - 1, k_tile);
  }
  QueryRows<Row> rows(params, work, mask, q_tile);
  if (lse_only) rows.load_widened_q();
  if constexpr (Row::kQInRegisters) {
    finish_loads();
    rows.move_q_to_registers();
  }

  auto const step = [&](int kv_tile) {
    typename QueryRows<Row>::Probabilities probs;
    finish_loads();
    if (!lse_only) v.load(kv_tile, v_tile);
    if (rows.sees(kv_tile)) rows.weigh(kv_tile, k_tile, probs);

    finish_loads();
    if (kv_tile > kv_tiles.begin) k.load(kv_tile - 1, k_tile);
    if (rows.sees(kv_tile) && !lse_only) rows.add_values(probs, v_tile);
  };

  // Segments end at fixed keys (attention/promoted_rows.cuh).
  constexpr unsigned kSegment = kSegmentTiles<Row::kTileKv>;
  typename QueryRows<Row>::Promoted promoted;
  bool has_promoted = false;
#pragma unroll 1
  for (int kv_tile = kv_tiles.end; kv_tile > kv_tiles.begin;) {
#pragma unroll 1
    do {
      step(--kv_tile);
    } while (kv_tile > kv_tiles.begin && kv_tile % kSegment != 0);
    if (kv_tile == kv_tiles.begin) break;
    rows.promote(promoted, !has_promoted);
    has_promoted = true;
  }
  if (has_promoted) rows.add_promoted(promoted);

  if constexpr (Row::kQInRegisters) __syncthreads();  // V is still being read in the output's room
  rows.finish(out_tile);
  if (lse_only) return;
  __syncthreads();
  GlobalTiles<typename Layout::OutTile, kThreads>(params.out, batch, queries, work.head)
      .store(work.tile, out_tile);
}

template <class Row>
cudaError_t launch_forward(ParamsOf<Row> const& params, cudaStream_t stream) {
  using Layout = ForwardLayout<Row>;
  return launch<forward_kernel<Row>>({.blocks = dim3(params.schedule.max_items),
                                      .threads = Layout::kThreads,
                                      .smem_bytes = Layout::kBytes},
                                     stream, params);
}

}  // namespace fae::sm80
