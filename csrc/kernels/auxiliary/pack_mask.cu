// Turns a bool mask into the blocks and patterns of problem/block_mask.h.
//
// A warp takes one block of 64 x 64 bytes, and first reduces it to a bitmap in shared memory. That
// tells whether the block is empty or full. Only if the pattern is wanted does the warp transpose
// the bitmap, and put both bitmaps into the layout of an MMA's accumulator.
//
// A pattern holds the block both ways round, so it does not matter which way the warp reads it. The
// lanes run along whichever axis has the smaller stride, and a transposed mask costs no more.
#include "common/params/auxiliary.h"
#include "common/ptx/sync.cuh"
#include "common/util/launch.cuh"
#include "common/util/warp.cuh"

namespace fae {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;
// This tells ptxas that it may take 64 registers. With fewer, it starts some loads only after
// others have landed.
constexpr int kCtasPerSm = 8;
static_assert(kMaskBlock == 64);

// Bit c of row r stands for row r and column c.
union Bitmap {
  uint64_t rows[kMaskBlock];
  uint32_t halves[kMaskBlock][2];
  uint16_t quarters[kMaskBlock][4];
};

// The part of a block that lies inside the mask.
struct ByteBlock {
  uint8_t const* first;
  int64_t row_stride, col_stride;
  int rows, cols;

  FAE_DEVICE ByteBlock transposed() const { return {first, col_stride, row_stride, cols, rows}; }
  FAE_DEVICE uint8_t const* row(int index) const {
    return first + min(index, rows - 1) * row_stride;
  }

  FAE_DEVICE bool reads_better_transposed() const {
    return row_stride != 0 && (col_stride == 0 || llabs(row_stride) < llabs(col_stride));
  }
  FAE_DEVICE bool has_aligned_rows() const {
    return col_stride == 1 && cols == kMaskBlock &&
           (reinterpret_cast<uintptr_t>(first) | row_stride) % 16 == 0;
  }
};

// The sizes of PackMaskParams::blocks.
struct BlockGrid {
  int count;
  FastDivmod heads, rows, cols;
};

// Splits the last digit, in base `size`, off an index.
FAE_DEVICE int take_coordinate(int& index, FastDivmod size) {
  int const whole = index;
  index = size.quotient(whole);
  return whole - index * size.value;
}

// Its rows are queries.
FAE_DEVICE ByteBlock find_block(PackMaskParams const& params, BlockGrid const& grid, int index) {
  int const key = kMaskBlock * take_coordinate(index, grid.cols);
  int const query = kMaskBlock * take_coordinate(index, grid.rows);
  int const head = take_coordinate(index, grid.heads);
  return {.first = &params.mask(index, head, query, key),
          .row_stride = params.mask.strides[2],
          .col_stride = params.mask.strides[3],
          .rows = min(params.sizes[2] - query, kMaskBlock),
          .cols = min(params.sizes[3] - key, kMaskBlock)};
}

// Bit n says whether byte n is not 0.
FAE_DEVICE uint32_t bits_of(uint4 bytes) {
  uint32_t const words[] = {bytes.w, bytes.z, bytes.y, bytes.x};
  uint32_t bits = 0;
#pragma unroll
  for (uint32_t const word : words) {
    // The sum carries into a byte's top bit if any lower bit is set. The product then gathers the
    // four top bits in bits 28 to 31.
    uint32_t const tops = (((word & 0x7f7f7f7f) + 0x7f7f7f7f) | word) & 0x80808080;
    bits = __funnelshift_l(tops * 0x00204081, bits, 4);
  }
  return bits;
}

// Four lanes take a row, 16 bytes each. All loads start before the first is used.
FAE_DEVICE void load_aligned(ByteBlock const& block, Bitmap& bitmap) {
  int const row = lane_index() / 4, quarter = lane_index() % 4;
  uint4 bytes[kMaskBlock / 8];
#pragma unroll
  for (int i = 0; i < kMaskBlock / 8; ++i) {
    bytes[i] = reinterpret_cast<uint4 const*>(block.row(8 * i + row))[quarter];
  }
#pragma unroll
  for (int i = 0; i < kMaskBlock / 8; ++i) {
    bitmap.quarters[8 * i + row][quarter] = bits_of(bytes[i]);
  }
}

// For any strides. A lane takes two columns, byte by byte, so this gives the block's transpose.
FAE_DEVICE void load_transposed(ByteBlock const& block, Bitmap& bitmap) {
  constexpr int kRowsPerStep = 16;
  uint8_t const* at[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    at[half] = block.first + min(32 * half + lane_index(), block.cols - 1) * block.col_stride;
  }
  uint64_t columns[2] = {};
#pragma unroll 1
  for (int first_row = 0; first_row < block.rows; first_row += kRowsPerStep) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t bits = 0;
#pragma unroll
      for (int i = 0; i < kRowsPerStep; ++i) {
        if (*at[half]) bits |= 1 << i;
        if (i + 1 < block.rows - first_row) at[half] += block.row_stride;
      }
      columns[half] |= uint64_t(bits) << first_row;
    }
  }
  // Sign extension repeats the last row.
  int const missing_rows = kMaskBlock - block.rows;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    bitmap.rows[32 * half + lane_index()] = int64_t(columns[half] << missing_rows) >> missing_rows;
  }
}

// Fills one of `bitmaps`, which are by RowsAre, and returns its index.
FAE_DEVICE int load(ByteBlock const& by_queries, Bitmap (&bitmaps)[2]) {
  int const by_keys = by_queries.reads_better_transposed();
  ByteBlock const block = by_keys ? by_queries.transposed() : by_queries;
  if (block.has_aligned_rows()) {
    load_aligned(block, bitmaps[by_keys]);
    return by_keys;
  }
  load_transposed(block, bitmaps[1 - by_keys]);
  return 1 - by_keys;
}

FAE_DEVICE Coverage coverage_of(Bitmap const& bitmap) {
  uint64_t const upper = bitmap.rows[lane_index()], lower = bitmap.rows[32 + lane_index()];
  return {.any = bool(__any_sync(kWholeWarp, (upper | lower) != 0)),
          .all = bool(__all_sync(kWholeWarp, ~(upper & lower) == 0))};
}

// Transposes 32 x 32 bits, of which each lane holds a row. A step exchanges the two squares of
// `size` that lie off the diagonal of each square of twice that size.
FAE_DEVICE uint32_t transpose_in_warp(uint32_t row) {
#pragma unroll
  for (int size = 16; size > 0; size /= 2) {
    uint32_t const left_columns = ~0u / ((1u << size) + 1);
    bool const is_lower = lane_index() & size;
    uint32_t const kept = is_lower ? ~left_columns : left_columns;
    uint32_t const other = __shfl_xor_sync(kWholeWarp, row, size);
    row = (row & kept) | (__funnelshift_l(other, other, is_lower ? 32 - size : size) & ~kept);
  }
  return row;
}

FAE_DEVICE void transpose(Bitmap const& from, Bitmap& to) {
  uint32_t squares[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    squares[i] = transpose_in_warp(from.halves[i / 2 * 32 + lane_index()][i % 2]);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) to.halves[i % 2 * 32 + lane_index()][i / 2] = squares[i];
}

// The lane's two columns of every eight in a row, in the low 16 bits.
FAE_DEVICE uint32_t own_columns(uint64_t row) {
  // The product gathers the four pairs of bits in its top byte.
  auto const gather = [](uint32_t half) {
    return (half >> 2 * (lane_index() % 4) & 0x03030303) * 0x01041040;
  };
  return __byte_perm(gather(row), gather(row >> 32), 0x73);
}

FAE_DEVICE void store_pattern(Bitmap const (&bitmaps)[2], MaskPattern& pattern) {
#pragma unroll
  for (int rows_are = 0; rows_are < 2; ++rows_are) {
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      uint64_t const* const rows = &bitmaps[rows_are].rows[16 * w + lane_index() / 4];
      pattern.words[rows_are][32 * w + lane_index()] =
          __byte_perm(own_columns(rows[0]), own_columns(rows[8]), 0x5410);
    }
  }
}

__global__ void __launch_bounds__(kThreads, kCtasPerSm)
    pack_mask(__grid_constant__ PackMaskParams const params, BlockGrid const grid) {
  __shared__ Bitmap bitmaps_of_warp[kWarps][2];
  auto& bitmaps = bitmaps_of_warp[threadIdx.x / 32];
  int const index = blockIdx.x * kWarps + threadIdx.x / 32;
  ByteBlock const block = find_block(params, grid, index);
  pdl_wait_and_launch_dependents();
  if (index >= grid.count) return;

  int const loaded = load(block, bitmaps);
  __syncwarp();
  auto const [any, all] = coverage_of(bitmaps[loaded]);
  if (lane_index() == 0) {
    params.blocks[index] = all   ? BlockMask::kFull
                           : any ? BlockMask::kFirstPattern + index
                                 : BlockMask::kEmpty;
  }
  if (!params.patterns || (params.skips_unnamed_patterns && (all || !any))) return;
  transpose(bitmaps[loaded], bitmaps[1 - loaded]);
  __syncwarp();
  store_pattern(bitmaps, params.patterns[index]);
}

}  // namespace

cudaError_t launch_pack_mask(PackMaskParams const& params, cudaStream_t stream) {
  auto const [batch, heads, queries, keys] = params.sizes;
  if (batch == 0 || heads == 0 || queries == 0 || keys == 0) return cudaSuccess;
  int const rows = ceil_div(queries, kMaskBlock), cols = ceil_div(keys, kMaskBlock);
  BlockGrid const grid = {.count = batch * heads * rows * cols,
                          .heads = FastDivmod::of(heads),
                          .rows = FastDivmod::of(rows),
                          .cols = FastDivmod::of(cols)};
  return launch<pack_mask>(
      {.grid = dim3(ceil_div(grid.count, kWarps)), .threads = kThreads, .use_pdl = params.use_pdl},
      stream, params, grid);
}

}  // namespace fae
