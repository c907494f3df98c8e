// An arbitrary attention mask (attn_mask), as data. Kernels combine it by AND with the window of
// mask.h. It has one of two forms.
//
// Blocks. A grid holds one number for each block of scores: empty, full, or which pattern has the
// block's bits. A pattern covers 64 x 64 scores, which is what a warpgroup's MMA holds in both
// passes, so one mask serves every head size and tile size.
//
// Ranges. Each query keeps one interval of keys. That takes memory linear in the length, and unlike
// a window's, the intervals may lie anywhere.
#pragma once

#include "common/problem/geometry.h"

namespace fae {

inline constexpr int kMaskBlock = FAE_MASK_BLOCK;

// Forward kernels hold S, whose rows are queries. Backward kernels hold its transpose.
enum class RowsAre { queries, keys };

// The bits of 64 x 64 scores, once for S and once for its transpose. Each is in the layout of an
// MMA's accumulator (util/fragment.cuh), so that a lane finds all of its bits in one word. With
// r, j < 8, w, t < 4 and h, e < 2,
//
//   word 32w + 4r + t, bit 16h + 2j + e   is   row 16w + 8h + r, column 8j + 2t + e.
struct MaskPattern {
  uint32_t words[2][128];  // by RowsAre
};
static_assert(sizeof(MaskPattern) == 4 * FAE_MASK_PATTERN_WORDS);

// Whether a mask keeps any and all of the scores in some rectangle. `any` may err towards true, and
// `all` towards false.
struct Coverage {
  bool any = false;
  bool all = true;

  FAE_PORTABLE void add(Coverage part) { *this = {any || part.any, all && part.all}; }
};

// What the ranges of 64 consecutive queries have in common.
struct alignas(16) RangeSummary {
  Range hull;          // from the first key that any of them keeps to the last
  Range intersection;  // the keys that all of them keep
};

// Without `blocks` and `ranges`, it keeps every key.
struct BlockMask {
  // The values of `blocks`. A greater one, n, stands for patterns[n - kFirstPattern].
  static constexpr int kEmpty = 0;
  static constexpr int kFull = 1;
  static constexpr int kFirstPattern = 2;

  StridedView<int const, 4> blocks;   // (batch, query head, row of blocks, column of blocks)
  FastDivmod block_rows, block_cols;  // of one block: multiples of kMaskBlock
  MaskPattern const* patterns;
  int pattern_count;

  Range const* ranges;  // (batch, query)
  int64_t ranges_per_batch;
  RangeSummary* summaries;  // (batch, query / kMaskBlock), in the workspace

  bool varies_by_batch;
  bool varies_by_head;
  int queries, keys;  // the tensors' lengths, at least 1

  // These take any position, and answer for the last one if it lies past the end.
  FAE_PORTABLE int const* block_row(int batch, int head, int query) const {
    return &blocks(batch, head, block_rows.quotient(min(query, queries - 1)));
  }
  FAE_PORTABLE int block_in(int const* row, int key) const {
    return row[uint32_t(block_cols.quotient(min(key, keys - 1))) * blocks.strides[3]];
  }
  FAE_PORTABLE int block_at(int batch, int head, int query, int key) const {
    return block_in(block_row(batch, head, query), key);
  }
  FAE_PORTABLE Range const& range_of(int batch, int query) const {
    return ranges[batch * ranges_per_batch + min(query, queries - 1)];
  }

  // A value that is neither this nor kFull keeps no key.
  FAE_PORTABLE bool has_pattern(int block) const {
    return unsigned(block) - kFirstPattern < unsigned(pattern_count);
  }

  FAE_PORTABLE int summaries_per_batch() const { return ceil_div(queries, kMaskBlock); }
  FAE_PORTABLE RangeSummary& summary_of(int batch, int query) const {
    return summaries[int64_t(varies_by_batch ? batch : 0) * summaries_per_batch() +
                     floor_div(query, kMaskBlock)];
  }

  // For a rectangle that is not empty, and lies inside the tensors.
  FAE_PORTABLE Coverage coverage(int batch, int head, Range rows, Range cols) const {
    if (!blocks && !ranges) return {true, true};
    Coverage found;
    for (int query = rows.begin & -kMaskBlock; query < rows.end; query += kMaskBlock) {
      if (ranges) {
        auto const [hull, intersection] = summary_of(batch, query);
        found.add({!cols.clamped(hull).empty(),
                   intersection.begin <= cols.begin && cols.end <= intersection.end});
        continue;
      }
      for (int key = cols.begin & -kMaskBlock; key < cols.end; key += kMaskBlock) {
        int const block = block_at(batch, head, query, key);
        found.add({block == kFull || has_pattern(block), block == kFull});
      }
    }
    return found;
  }

  // `coverage`, without the keys that lie in a gap between the ranges of neighbouring queries.
  // Those may hold NaN, which a visit to their tile would spread.
  FAE_PORTABLE Coverage exact_coverage(int batch, int head, Range rows, Range cols) const {
    Coverage const kept = coverage(batch, head, rows, cols);
    if (!ranges || !kept.any || kept.all) return kept;
    auto const sees = [&](int query) { return !range_of(batch, query).clamped(cols).empty(); };
    // Where the ranges rise, the first or the last query usually settles it.
    bool any = sees(rows.begin) | sees(rows.end - 1);
    if (!any) {
#ifdef __CUDA_ARCH__
#pragma unroll 8
#endif
      for (int query = rows.begin; query < rows.end; ++query) any |= sees(query);
    }
    return {any, false};
  }
};

}  // namespace fae
