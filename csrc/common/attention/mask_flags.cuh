// Which of a warp's scores an attn_mask keeps (problem/block_mask.h). Only partial tiles ask.
#pragma once

#include "common/problem/block_mask.h"
#include "common/ptx/workarounds.cuh"
#include "common/util/fragment.cuh"

namespace fae {

// For a warp's 16 rows against kCols columns of one head. Flags past the tensors' ends mean
// nothing.
template <int kCols, RowsAre kRowsAre>
class MaskFlags {
  using Flags = FragmentFlags<kCols>;
  static_assert(kMaskBlock % kCols == 0 || kCols == 2 * kMaskBlock);

 public:
  // `coord.col` is a multiple of kCols.
  static FAE_DEVICE Flags of(BlockMask const& mask, int batch, int head, TileCoord coord) {
    return of(mask, batch, coord, [&](int col) {
      return kRowsAre == RowsAre::queries ? mask.block_at(batch, head, coord.row, col)
                                          : mask.block_at(batch, head, col, coord.row);
    });
  }

  // The same for a caller with a faster way to the block at a column.
  template <class BlockAt>
  static FAE_DEVICE Flags of(BlockMask const& mask, int batch, TileCoord coord, BlockAt block_at) {
    if (mask.blocks) return of_blocks(mask, coord, block_at);
    if (!mask.ranges) return Flags::all();
    return kRowsAre == RowsAre::queries ? of_row_ranges(mask, batch, coord)
                                        : of_column_ranges(mask, batch, coord);
  }

 private:
  static constexpr int kBlocks = ceil_div(kCols, kMaskBlock);

  // From one word of a pattern for each block, whose halves are the lane's two rows.
  static FAE_DEVICE Flags from_words(uint32_t const (&words)[kBlocks]) {
    return {{__byte_perm(words[0], words[kBlocks - 1], 0x5410),
             __byte_perm(words[0], words[kBlocks - 1], 0x7632)}};
  }

  template <class BlockAt>
  static FAE_DEVICE Flags of_blocks(BlockMask const& mask, TileCoord coord, BlockAt block_at) {
    int const word_index = 2 * (coord.row & (kMaskBlock - 1)) + lane_index();
    uint32_t words[kBlocks];
#pragma unroll
    for (int nth = 0; nth < kBlocks; ++nth) {
      int const block = block_at(coord.col + nth * kMaskBlock);
      words[nth] = block == BlockMask::kFull ? ~0u : 0;
      if (mask.has_pattern(block)) {
        words[nth] =
            mask.patterns[block - BlockMask::kFirstPattern].words[int(kRowsAre)][word_index];
      }
    }
    if constexpr (kCols < kMaskBlock) words[0] >>= (coord.col & (kMaskBlock - 1)) / 4;
    return from_words(words);
  }

  static FAE_DEVICE Range load_range(BlockMask const& mask, int batch, int query) {
    auto const [begin, end] = reinterpret_cast<int2 const&>(mask.range_of(batch, query));
    return {max(begin, 0), max(end, 0)};
  }

  static FAE_DEVICE Flags of_row_ranges(BlockMask const& mask, int batch, TileCoord coord) {
    Flags flags;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Range const keys = load_range(mask, batch, coord.lane_row(half));
      flags.rows[half] = Flags::within(keys.shifted(-coord.lane_col()));
    }
    return flags;
  }

  // A lane's values belong to 16 queries of each block. Rather than load all their ranges, lane n
  // turns those of queries 2n and 2n + 1 into bits for the warp's 16 keys, and the lanes exchange
  // them.
  static FAE_DEVICE Flags of_column_ranges(BlockMask const& mask, int batch, TileCoord coord) {
    uint32_t words[kBlocks] = {};
#pragma unroll
    for (int nth = 0; nth < kBlocks; ++nth) {
      uint32_t own = 0;
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        int const query = coord.col + nth * kMaskBlock + 2 * lane_index() + e;
        Range const keys = load_range(mask, batch, query).shifted(-coord.row).clamped({0, 16});
        own |= (((1u << keys.end) - 1) & ~((1u << keys.begin) - 1)) << 16 * e;
      }
      // Bytes 1 and 2 change places: then the halves are the two rows, and a half's bytes the two
      // queries.
      own = __byte_perm(own, 0, 0x3120);
#pragma unroll
      for (int j = 0; j < min(kCols, kMaskBlock) / 8; ++j) {
        uint32_t const bits =
            __shfl_sync(kWholeWarp, own, 4 * j + lane_index() % 4) >> lane_index() / 4 & 0x01010101;
        words[nth] |= ((bits | bits >> 7) & 0x00030003) << 2 * j;
      }
    }
    return from_words(words);
  }
};

// Called by a whole warp of a producer, for a partial tile. Finding a pattern takes two loads, of
// which the second depends on the first. This brings both into L1 before the consumers need them.
// It really loads, because after prefetch.global.L1 they still wait for L2 (H200).
template <RowsAre kRowsAre, int kQueries, int kKeys>
FAE_DEVICE void prefetch_mask(BlockMask const& mask, int batch, int head, int query, int key) {
  constexpr int kAcross = kKeys / kMaskBlock;
  constexpr int kBlocks = kQueries / kMaskBlock * kAcross;
  constexpr int kSectorWords = 8;
  if (!mask.blocks) return;
  // Half a warp takes a block, and each lane one sector of its pattern.
  uint32_t sum = 0;
#pragma unroll
  for (int first = 0; first < kBlocks; first += 2) {
    int const nth = first + lane_index() / 16;
    int const block = mask.block_at(batch, head, query + nth / kAcross * kMaskBlock,
                                    key + nth % kAcross * kMaskBlock);
    if (mask.has_pattern(block)) {
      sum |= mask.patterns[block - BlockMask::kFirstPattern]
                 .words[int(kRowsAre)][lane_index() % 16 * kSectorWords];
    }
  }
  compute_now(sum);
  __syncwarp();
}

}  // namespace fae
