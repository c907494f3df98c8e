// The layout of a KV cache, paged or not.
//
// A slot is a token's index in its sequence's cache, and the page table says which page holds each
// run of slots. The other layouts are special cases of this one. A cache without pages has one
// endless page per sequence, and cache_batch_idx is its table. Plain k and v are such a cache with
// no table.
#pragma once

#include <climits>

#include "common/problem/geometry.h"

namespace fae {

// Where a slot lies among its sequence's pages. Unsigned numbers halve the cost of a 64-bit
// product.
struct Place {
  unsigned nth_page;
  unsigned row;
};

// One sequence's pages.
struct PageList {
  int const* ids;  // absent: the batch is the page
  int64_t stride;
  int batch;

  FAE_PORTABLE int page_at(Place place) const { return ids ? ids[place.nth_page * stride] : batch; }
};

// The row of a paged cache's table that each sequence takes.
struct TableRows {
  StridedView<int const> chosen;  // cache_batch_idx; absent: sequence b takes row b
  int count;

  FAE_PORTABLE int of(int batch) const { return chosen ? chosen(batch) : batch; }
  FAE_PORTABLE bool exists(int batch) const {
    return !chosen || unsigned(chosen(batch)) < unsigned(count);
  }
};

// The page table of K or of V. The tensor's TensorView is indexed by page in place of batch.
struct PageTable {
  StridedView<int const> ids;  // (row, nth page)
  FastDivmod page_slots;       // the same for K and V
  int pages;
  fae_index_error bad_id;
  TableRows rows;

  FAE_PORTABLE bool is_paged() const { return page_slots.value < kMaxRows; }
  // The list may be read only if the sequence's row exists.
  FAE_PORTABLE PageList pages_of(int batch) const {
    return {ids ? &ids(rows.of(batch)) : nullptr, ids.strides[1], batch};
  }
  FAE_PORTABLE Place place_of(int slot) const {
    unsigned const nth_page = page_slots.quotient(slot);
    return {nth_page, slot - nth_page * page_slots.value};
  }
  FAE_PORTABLE bool has(int page) const { return unsigned(page) < unsigned(pages); }
};

// The value of cache_seqlens or seqused_k for a row that only pads the batch. Such a row has no
// keys, nothing is appended to it, and its pages, cache_batch_idx and cache_leftpad may hold
// anything.
inline constexpr int kUnusedRow = -1;

// An entry of sparse attention's lists that stands for no key.
inline constexpr int kNoSlot = -1;

// The value of seqused_k for a sequence whose append failed. The error word already says why.
inline constexpr int kFailedAppend = INT_MIN;

// A batch whose keys lie in a cache. `k.rows` is the number of slots that a sequence has, and its
// keys occupy those from `first_slot` to `k.seqused`.
struct CacheLayout : BatchLayout {
  StridedView<int const> first_slot;  // cache_leftpad
  TableRows table_rows;

  FAE_PORTABLE bool is_valid(int b) const { return look_up(b).is_valid; }
  FAE_PORTABLE fae_index_error fault(int b) const {
    if (BatchLayout::is_valid(b)) {
      return table_rows.exists(b) ? FAE_BAD_CACHE_LEFTPAD : FAE_BAD_CACHE_BATCH_IDX;
    }
    bool const is_reported =
        unused_length == kUnusedRow && k.seqused && k.seqused(b) == kFailedAppend;
    return is_reported ? FAE_INDEX_OK : BatchLayout::fault(b);
  }
  FAE_PORTABLE Sequence sequence(int b) const {
    auto const [sequence, is_valid] = look_up(b);
    return is_valid ? sequence : Sequence{b, {0, 0}, {0, 0}};
  }

 private:
  struct Entry {
    Sequence sequence;
    bool is_valid;
  };

  // No load here depends on another's result, because decode waits for this latency before it can
  // start.
  FAE_PORTABLE Entry look_up(int b) const {
    Span const queries = q.span(b);
    Span const keys = k.span(b);
    int const padding = first_slot ? first_slot(b) : 0;
    bool const is_unused = keys.len == unused_length;
    bool const keys_fit = k.seqused_is_valid(b) & fits(padding, keys.len) & table_rows.exists(b);
    return {{b, queries, {keys.start + padding, is_unused ? 0 : keys.len - padding}},
            bool(q.seqused_is_valid(b) & (is_unused | keys_fit))};
  }
};

}  // namespace fae
