// Copies of tiles between global and shared memory for the mma.sync kernels: cp.async in, and
// ordinary stores out.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "common/mma_sync/smem_tile.cuh"
#include "common/ptx/memory.cuh"
#include "common/ptx/workarounds.cuh"

namespace fae::mma_sync {

// One head of one sequence, divided into tiles. Any kThreads consecutive threads move a tile
// together. Neighbouring threads take neighbouring 16-byte chunks of a row, so that the accesses
// coalesce.
template <class Tile, int kThreads>
class GlobalTiles {
 public:
  FAE_DEVICE GlobalTiles(TensorView const& tensor, int batch, Span span, int head)
      : tensor_(tensor), origin_(opaque(tensor.at(batch, span.start, head))), rows_(span.len) {
    __builtin_assume(__isGlobal(origin_));
  }

  // Starts the copy, which finish_loads waits for. Rows and columns that the tensor lacks become
  // zeros, since the memory there may hold NaN.
  FAE_DEVICE void load(int tile_index, Tile tile) const {
    using Copy = cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>;
    if (is_whole(tile_index)) {
      for_each_chunk(tile_index, tile,
                     [](uint4& global, uint4& shared, bool) { Copy::copy(global, shared, true); });
    } else {
      for_each_chunk(tile_index, tile, Copy::copy);
    }
  }

  // The same for a tensor whose rows may end inside a chunk.
  FAE_DEVICE void load_ragged(int tile_index, Tile tile) const {
    for_each_chunk<int>(tile_index, tile, [](uint4& global, uint4& shared, int cols) {
      cp_async_first_bytes(cute::cast_smem_ptr_to_uint(&shared), &global, cols * kElementBytes);
    });
  }

  FAE_DEVICE void store(int tile_index, Tile tile) const {
    for_each_chunk(tile_index, tile, [](uint4& global, uint4& shared, bool exists) {
      if (exists) global = shared;
    });
  }

 private:
  // A pass must cover a multiple of 8 rows, the swizzle's period, so a single warp takes half a
  // panel.
  static constexpr int kThreadsPerRow = min(Tile::kPanelCols / kChunkCols, kThreads / 8);
  static constexpr int kRowsPerPass = kThreads / kThreadsPerRow;

  FAE_DEVICE bool is_whole(int tile_index) const {
    return (tile_index + 1) * Tile::kRows <= rows_ && tensor_.cols == Tile::kCols;
  }

  // `move` is told whether the tensor has the chunk, or as an int how many of its columns.
  template <class Extent = bool, class Move>
  FAE_DEVICE void for_each_chunk(int tile_index, Tile tile, Move move) const {
    int const thread_row = threadIdx.x % kThreads / kThreadsPerRow;
    int const thread_col = threadIdx.x % kThreadsPerRow * kChunkCols;
    int const first_row = tile_index * Tile::kRows + thread_row;
    int const rows_left = rows_ - first_row;
    int const cols_left = tensor_.cols - thread_col;
    auto const cursor = tile.cursor(thread_row, thread_col);
    uint16_t* chunk = origin_ + opaque(first_row * tensor_.row_stride + thread_col);
#pragma unroll
    for (int row = 0; row < Tile::kRows; row += kRowsPerPass) {
      if (row + kRowsPerPass > Tile::kRows && row + thread_row >= Tile::kRows) break;
#pragma unroll
      for (int col = 0; col < Tile::kCols; col += kThreadsPerRow * kChunkCols) {
        bool const exists = row < rows_left && col < cols_left;
        Extent extent = exists;
        if constexpr (std::is_same_v<Extent, int>)
          extent = exists ? min(cols_left - col, kChunkCols) : 0;
        move(*reinterpret_cast<uint4*>(chunk + col), cursor.template ahead<uint4>(row, col),
             extent);
      }
      chunk += kRowsPerPass * tensor_.row_stride;
    }
  }

  TensorView const& tensor_;
  uint16_t* origin_;
  int rows_;
};

// Returns when all loads of the CTA have landed. Since this is a __syncthreads, it also frees every
// tile that was being read.
FAE_DEVICE void finish_loads() {
  cute::cp_async_wait<0>();
  __syncthreads();
}

}  // namespace fae::mma_sync
