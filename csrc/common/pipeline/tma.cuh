// Copies of tiles by the Tensor Memory Accelerator (TMA). One elected lane starts a copy, and the
// hardware runs it in the background. A load counts its bytes on an mbarrier, and a store is waited
// for as part of a bulk group.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "common/pipeline/pipeline.cuh"
#include "common/pipeline/tensor_map.h"
#include "common/ptx/memory.cuh"

namespace fae {

using CacheHint = cute::TMA::CacheHintSm90;

// Closes a bulk group of copies out of shared memory.
FAE_DEVICE void commit_bulk_copies() { cute::tma_store_arrive(); }

// Waits until all groups but the kLater newest have read their shared memory, which is then free.
template <int kLater = 0>
FAE_DEVICE void wait_bulk_reads() {
  cute::tma_store_wait<kLater>();
}

// Rows of one head of one sequence, from `first_row` on.
struct TileRows {
  int batch;
  Span span;
  int head;
  int first_row;
};

// The coordinates of a box (the part of a tensor that one TMA instruction copies) on axes 1 to 3 of
// tensor_map.h.
struct Box {
  int missing;  // rows at the box's end that lie outside the sequence
  int low, high;

  // `offset` is that of the row which lies `missing` rows before the box.
  static FAE_DEVICE Box at(int64_t offset, int missing) {
    constexpr int kMask = (1 << kOffsetAxisBits) - 1;
    int64_t const chunks = offset >> 3;
    return {missing, int(chunks) & kMask, int(chunks >> kOffsetAxisBits) & kMask};
  }
};

// Who receives a load: this CTA, or both CTAs of its cluster at the same address.
enum class MulticastMask { cta, cluster };

// Moves Tiles to and from one tensor. What lies past the sequence's end or the head size is loaded
// as zeros, and is not stored.
template <class Tile>
struct TileMap {
  CUtensorMap map;
  TensorView rows;
  CacheHint cache_hint;  // only for the loads of paged_kv.cuh

  // An empty tensor has no address, but a map needs one; it borrows that of `stand_in`.
  cudaError_t init(TensorView const& tensor, TensorView const& stand_in) {
    rows = tensor;
    if (!rows.data) rows.data = stand_in.data;
    return encode_tensor_map(map, rows, Tile::kRows, Tile::kPanelCols);
  }

  FAE_DEVICE void prefetch_descriptor() const { cute::prefetch_tma_descriptor(&map); }

  FAE_DEVICE Box locate(TileRows from) const {
    int const missing = clamp(from.first_row + Tile::kRows - from.span.len, 0, Tile::kRows);
    int const row = from.span.start + from.first_row - missing;
    return Box::at(rows.offset(from.batch, row, from.head), missing);
  }

  // Called by a whole warp. Makes one of the arrivals that `full` counts.
  FAE_DEVICE void load(Tile& tile, Barrier& full, TileRows from,
                       CacheHint hint = CacheHint::EVICT_NORMAL, int first_col = 0) const {
    Box const box = locate(from);
    if (is_elected_lane()) {
      full.arrive_and_expect_tx(Tile::kBytes);
      load_box(tile, 0, full, box, MulticastMask::cta, hint, first_col);
    }
  }

  // Called by one lane. Loads into the tile from `row` on. The receivers' barriers must already
  // expect the bytes.
  FAE_DEVICE void load_box(Tile& tile, int row, Barrier& full, Box box, MulticastMask receivers,
                           CacheHint hint = CacheHint::EVICT_NORMAL, int first_col = 0) const {
    auto* const barrier = reinterpret_cast<uint64_t*>(&full);
#pragma unroll
    for (int col = 0; col < Tile::kCols; col += Tile::kPanelCols) {
      uint16_t* const to = tile.values + Tile::offset(row, col);
      if (receivers == MulticastMask::cluster) {
        cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&map, barrier, 0b11, uint64_t(hint), to,
                                               first_col + col, box.missing, box.low, box.high);
      } else {
        cute::SM90_TMA_LOAD_4D::copy(&map, barrier, uint64_t(hint), to, first_col + col,
                                     box.missing, box.low, box.high);
      }
    }
  }

  // Called by a whole warp. Prefetches into L2 a tile whose buffer is still in use.
  FAE_DEVICE void prefetch(TileRows from) const { prefetch_box(locate(from), 0); }

  FAE_DEVICE void prefetch_box(Box box, int first_col) const {
    if (is_elected_lane()) {
#pragma unroll
      for (int col = 0; col < Tile::kCols; col += Tile::kPanelCols) {
        cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&map, first_col + col, box.missing, box.low,
                                               box.high);
      }
    }
  }

  // Called by a whole warp. The tile is free again after wait_bulk_reads.
  FAE_DEVICE void store(Tile const& tile, TileRows to, int first_col = 0) const {
    Box const box = locate(to);
    if (is_elected_lane()) {
#pragma unroll
      for (int col = 0; col < Tile::kCols; col += Tile::kPanelCols) {
        cute::SM90_TMA_STORE_4D::copy(&map, tile.values + Tile::offset(0, col), first_col + col,
                                      box.missing, box.low, box.high);
      }
    }
    commit_bulk_copies();
  }
};

enum class BulkWrite { store, add };

// Writes floats to global memory in the background, as part of the calling lane's next group.
FAE_DEVICE void start_bulk_write(BulkWrite how, float* global, float const* shared, int count) {
  int const bytes = count * sizeof(float);
  if (how == BulkWrite::store) return cute::SM90_BULK_COPY_S2G::copy(shared, global, bytes);
  bulk_reduce_add(global, cute::cast_smem_ptr_to_uint(shared), bytes);
}

// The reverse of a store. The barrier then waits for these bytes too.
FAE_DEVICE void start_bulk_read(float* shared, float const* global, int count, Barrier& full) {
  int const bytes = count * sizeof(float);
  full.expect_transaction(bytes);
  cute::SM90_BULK_COPY_G2S::copy(global, reinterpret_cast<uint64_t*>(&full), shared, bytes);
}

// Copies `count` values to the other CTA of a cluster of two, in the background. `to` and `full`
// are given by their addresses in this CTA. That barrier must expect the bytes, and the source
// needs fence_async_proxy().
template <class T>
FAE_DEVICE void send_to_peer(T* to, T const* from, int count, Barrier& full) {
  auto const in_peer = [](void* own) {
    return cute::set_block_rank(cute::cast_smem_ptr_to_uint(own), blockIdx.x % 2 ^ 1);
  };
  bulk_copy_in_cluster(in_peer(to), cute::cast_smem_ptr_to_uint(from), count * sizeof(T),
                       in_peer(&full));
}

}  // namespace fae
