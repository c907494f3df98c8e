// How the decode kernel's blocks share out the keys, whatever the lengths.
//
// An item is one KV head of one sequence, with the rows of all the query heads that read it. All
// items lie in a line, each as long as it takes, and the line is cut into equal shares:
//
//   items    |  a0  |  a1  |b0|b1|         c0          |         c1          |
//   shares   |     0     |     1     |     2     |     3     |     4     |  5 |
//
// A piece is what a share has of an item. Only its first and last piece can be less than the whole
// item. Those go to two slots of the workspace, and the join kernel finishes them.
//
// Neighbouring heads of a key usually lie side by side, and memory is faster if they are read at
// the same time. So the line stands for a gang of heads, and a share has one block for each.
#pragma once

#include "common/problem/mask.h"

namespace fae {

// The queries of an item. Row r of a sequence is query r / group in head r % group of the group,
// and more rows than a tile holds make more items.
struct PackedRows {
  Sequence sequence;
  int kv_head;
  Range rows;

  struct Query {
    int token;
    int head;
  };

  // `row` counts from the item's first.
  FAE_PORTABLE Query query(int row, FastDivmod group) const {
    int const token = group.quotient(rows.begin + row);
    return {token, (kv_head - token) * group.value + rows.begin + row};
  }
};

struct KvSplit {
  PackedRows item;
  Range keys;      // that any of the item's queries sees
  Range kv_tiles;  // of this piece
  bool opens_item;
  bool is_whole;
  Range place;  // of the item in the line
  // With either of these, `kv_tiles` are one segment of the piece.
  bool follows_segment;
  bool precedes_segment;
};

// One sequence's items, which are all equally long.
struct SequenceWork {
  // Starting and ending an item takes about as long as this many key tiles.
  static constexpr int kOverheadTiles = 1;

  Sequence sequence;
  int row_tiles;
  int items;
  Range keys;
  Range kv_tiles;

  FAE_PORTABLE int item_length() const { return kOverheadTiles + kv_tiles.size(); }
  FAE_PORTABLE int length() const { return items * item_length(); }
};

// The line, cut into shares that differ by at most 1. If it is too short, the last are empty.
struct CtaRanges {
  FastDivmod count;
  int length;  // of the line

  FAE_PORTABLE Range operator[](int share) const { return {begin(share), begin(share + 1)}; }

  // Those that meet this part of the line.
  FAE_PORTABLE Range meeting(Range place) const { return {at(place.begin), at(place.end - 1) + 1}; }

 private:
  FAE_PORTABLE int begin(int share) const {
    int const each = count.quotient(length);
    if (each == 0) return min(share, length);
    return share * each + count.quotient(share * (length - each * count.value));
  }

  FAE_PORTABLE int at(int place) const {
    return length < count.value ? place : (uint64_t(place + 1) * count.value - 1) / length;
  }
};

// The host makes sure that the line is no longer than kMaxRows.
struct StreamKSchedule {
  FastDivmod ranges;      // 0: the call has no decode kernel
  int head_cluster_log2;  // a gang has 2 to this power heads
  FastDivmod group;
  int max_queries;  // sequences with more are left to the prefill kernel
  int max_splits;   // of an item, not counting those without keys
  int tile_rows;
  int tile_keys;

  FAE_PORTABLE int ctas() const { return ranges.value << head_cluster_log2; }
  FAE_PORTABLE int range_of(int block) const { return block >> head_cluster_log2; }
  FAE_PORTABLE int member_of(int block) const { return block & ((1 << head_cluster_log2) - 1); }

  // Of the workspace, for a piece that is not whole.
  FAE_PORTABLE int slot_of(int share, int member, bool opens_item) const {
    return 2 * ((share << head_cluster_log2) + member) + opens_item;
  }

  FAE_PORTABLE bool takes(Sequence const& sequence) const { return sequence.q.len <= max_queries; }

  FAE_PORTABLE SequenceWork sequence_work(BatchLayout const& layout, Window window,
                                          Sequence const& sequence) const {
    int const row_tiles = takes(sequence) ? ceil_div(sequence.q.len * layout.group, tile_rows) : 0;
    Range const keys = Mask(window, sequence).keys_of_any(0, sequence.q.len);
    Range const kv_tiles = {floor_div(keys.begin, tile_keys), ceil_div(keys.end, tile_keys)};
    return {sequence, row_tiles, row_tiles * (layout.k.heads >> head_cluster_log2), keys, kv_tiles};
  }

  // Calls `visit` with each piece that `share` has of a stretch which lies at `offset` in the line.
  // A piece of more than kSegment tiles is visited once for each segment. As a loop inside `visit`,
  // that would make the compiler hoist much work ahead of a piece's first load.
  template <int kSegment = kMaxRows, class Visit>
  FAE_PORTABLE void for_each_split(SequenceWork const& sequence_work, int offset, Range share,
                                   int member, Visit visit) const {
    Sequence const& sequence = sequence_work.sequence;
    int const length = sequence_work.item_length();
    int index = share.begin >= offset + length ? floor_div(share.begin - offset, length) : 0;
    for (int tiles_done = 0; index < sequence_work.items; index += tiles_done == 0) {
      Range const place = Range{0, length}.shifted(offset + index * length);
      if (place.begin >= share.end) return;
      int head_cluster = index;
      if (__builtin_expect(sequence_work.row_tiles > 1, false))
        head_cluster = floor_div(index, sequence_work.row_tiles);
      int const first_row = (index - head_cluster * sequence_work.row_tiles) * tile_rows;
      Range const rows = {first_row, min(first_row + tile_rows, sequence.q.len * group.value)};
      Range const tiles = cut(sequence_work.kv_tiles, share.shifted(-place.begin));
      bool const goes_on = kSegment < kMaxRows && tiles.size() - tiles_done > kSegment;
      int const first_tile = tiles.begin + tiles_done;
      visit(KvSplit{.item = {sequence, (head_cluster << head_cluster_log2) + member, rows},
                    .keys = sequence_work.keys,
                    .kv_tiles = {first_tile, goes_on ? first_tile + kSegment : tiles.end},
                    .opens_item = place.begin >= share.begin,
                    .is_whole = place.begin >= share.begin && place.end <= share.end,
                    .place = place,
                    .follows_segment = tiles_done > 0,
                    .precedes_segment = goes_on});
      tiles_done = goes_on ? tiles_done + kSegment : 0;
    }
  }

 private:
  // The item's tiles that lie in a share, which is counted from the item's start.
  FAE_PORTABLE Range cut(Range kv_tiles, Range share) const {
    int const tiles = kv_tiles.size();
    Range taken = share.shifted(-SequenceWork::kOverheadTiles).clamped({0, tiles});
    if (__builtin_expect(max_splits < tiles, false)) {
      int const step = ceil_div(tiles, max_splits);
      auto const rounded = [&](int tile) {
        return tile == tiles ? tiles : min(floor_div(tile + step / 2, step) * step, tiles);
      };
      taken = {rounded(taken.begin), rounded(taken.end)};
    }
    return taken.shifted(kv_tiles.begin);
  }
};

}  // namespace fae
