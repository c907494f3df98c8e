// Reads a paged KV cache row by row, so that pages of any size cost the same.
//
// Each lane looks up the address of one row. The warp then copies those rows together, passing the
// addresses round by shuffles. Neighbouring lanes take neighbouring chunks of a row, so the reads
// are coalesced.
#pragma once

#include "common/problem/kv_cache.h"
#include "common/ptx/memory.cuh"
#include "common/ptx/workarounds.cuh"
#include "common/util/fragment.cuh"

namespace fae {

// A page id that is out of range reads as this row, which is NaN in every format.
struct alignas(16) NanRow {
  uint32_t words[kMlaHeadDim / 2];

  constexpr NanRow() : words() {
    for (uint32_t& word : words) word = ~0u;
  }
};
static __device__ constexpr NanRow kNanRow;

// The K or V rows of one head of one sequence. Keys outside `seen` read as zeros, because their
// slots may hold NaN and their entries of the page table may hold anything.
class CacheRows {
 public:
  FAE_DEVICE CacheRows(TensorView const& tensor, PageTable const& table, int* error_word,
                       Sequence const& sequence, int head, Range seen)
      : tensor_(tensor),
        table_(table),
        error_word_(error_word),
        head_offset_(opaque(head * tensor.head_stride)),
        pages_(table.pages_of(sequence.batch)),
        first_slot_(sequence.k.start),
        seen_(seen) {}

  FAE_DEVICE int cols() const { return tensor_.cols; }

  // A key lies at the same Spot of K and of V.
  struct Spot {
    bool is_seen;
    Place place;
  };
  FAE_DEVICE Spot spot_of(int key) const {
    return {unsigned(key - seen_.begin) < unsigned(seen_.size()), place_of(key)};
  }

  // These read the page table in global memory, so call them well before `locate`. A Range must lie
  // inside one page.
  FAE_DEVICE int page_of(Spot spot) const { return spot.is_seen ? pages_.page_at(spot.place) : 0; }
  FAE_DEVICE int page_of(int key) const { return page_of(spot_of(key)); }
  FAE_DEVICE int page_of(Range keys) const {
    return page_of({is_seen(keys), place_of(keys.begin)});
  }

  // The address of the key's row, or null if the row reads as zeros.
  FAE_DEVICE uint16_t const* locate(Spot spot, int page) const {
    uint16_t const* row = opaque(tensor_.data + offset_of(spot.place, page));
    if (is_missing(page, spot.is_seen)) row = reinterpret_cast<uint16_t const*>(&kNanRow);
    return spot.is_seen ? row : nullptr;
  }
  FAE_DEVICE uint16_t const* locate(int key, int page) const { return locate(spot_of(key), page); }

  // The rows to read from `offset` on; zeros follow them. Keys before `seen` are read too if they
  // share the Range with seen ones, which makes them tokens of this sequence.
  struct Run {
    int64_t offset;
    int rows;
    bool is_nan;
  };
  FAE_DEVICE Run locate(Range keys, int page) const {
    if (!is_seen(keys)) return {};
    if (is_missing(page, true)) return {.is_nan = true};
    return {offset_of(place_of(keys.begin), page), min(keys.end, seen_.end) - keys.begin};
  }

 private:
  FAE_DEVICE bool is_seen(Range keys) const {
    return max(keys.begin, seen_.begin) < min(keys.end, seen_.end);
  }

  FAE_DEVICE Place place_of(int key) const { return table_.place_of(first_slot_ + key); }

  FAE_DEVICE int64_t offset_of(Place place, unsigned page) const {
    return head_offset_ + page * tensor_.batch_stride + place.row * tensor_.row_stride;
  }

  FAE_DEVICE bool is_missing(int page, bool is_seen) const {
    bool const missing = is_seen & !table_.has(page);
    if (__builtin_expect(missing, false) && error_word_) *error_word_ = table_.bad_id;
    return missing;
  }

  TensorView const& tensor_;
  PageTable const& table_;
  int* const& error_word_;
  int64_t head_offset_;
  PageList pages_;
  int first_slot_;
  Range seen_;
};

// Visits the copy of kRows rows, whose addresses the first kRows lanes hold in `located`, to rows
// `first_row` on of a swizzled tile at `address` in shared memory. `move(to, row, col, exists)` is
// called for each chunk of 8 columns. The chunk exists if its row is not null and its column is
// less than `cols`. Otherwise `move` must write zeros.
template <class Tile, int kRows, class Move>
FAE_DEVICE void for_each_cache_chunk(uint16_t const* located, int cols, uint32_t address,
                                     int first_row, Move move) {
  constexpr int kLanesPerRow = Tile::kPanelCols / 8;
  constexpr int kRowBytes = 2 * Tile::kPanelCols;
  constexpr int kPassRows = 32 / kLanesPerRow;
  static_assert(kRows <= 32 && kRows % kPassRows == 0);
  auto const swizzle_of = [](uint32_t offset) { return offset >> 3 & (kRowBytes - 16); };

  int const lane_row = lane_index() / kLanesPerRow;
  int const lane_col = lane_index() % kLanesPerRow * 8;
  uint32_t const offset = (first_row + lane_row) * kRowBytes + 2 * lane_col;
  uint32_t const first = address + (offset ^ swizzle_of(offset));
  uint32_t const rows_exist = __ballot_sync(kWholeWarp, located != nullptr) >> lane_row;
  uint32_t exist[Tile::kCols / Tile::kPanelCols];
#pragma unroll
  for (int col = 0; col < Tile::kCols; col += Tile::kPanelCols) {
    // This is a bit mask, because the compiler would repeat a comparison for each row.
    exist[col / Tile::kPanelCols] = rows_exist & (col + lane_col - cols) >> 31;
  }
#pragma unroll
  for (int row = 0; row < kRows; row += kPassRows) {
    auto const* from = reinterpret_cast<uint16_t const*>(
        __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(located), row + lane_row));
    uint32_t const to = (first ^ swizzle_of(row * kRowBytes)) + row * kRowBytes;
#pragma unroll
    for (int col = 0; col < Tile::kCols; col += Tile::kPanelCols) {
      move(to + 2 * col * Tile::kRows, from, col + lane_col,
           exist[col / Tile::kPanelCols] & 1u << row);
    }
  }
}

// Starts those copies with cp.async.
template <class Tile, int kRows>
FAE_DEVICE void start_cache_copy(uint16_t const* located, int cols, uint32_t address,
                                 int first_row) {
  for_each_cache_chunk<Tile, kRows>(located, cols, address, first_row,
                                    [](uint32_t to, uint16_t const* row, int col, uint32_t exists) {
                                      cp_async_or_zero(to, row + col, exists);
                                    });
}

}  // namespace fae
