// How the decode kernel's blocks share out the keys, whatever the lengths.
//
// An item is one KV head of one sequence, with the rows of all the query heads that read it. All
// items lie in a line, each as long as it takes, and the line is cut into one equal share per
// block:
//
//   items    |  a0  |  a1  |b0|b1|         c0          |         c1          |
//   blocks   |     0     |     1     |     2     |     3     |     4     |  5 |
//
// A piece is what a block has of an item. Only a block's first and last piece can be less than the
// whole item. Those go to two slots of the workspace, and the join kernel finishes them.
#pragma once

#include "common/mask.h"

namespace fae {

// The queries of an item. Row r of a sequence is query r / group in head r % group of the group,
// and more rows than a tile holds make more items.
struct PackedRows {
  int batch;
  Span queries;
  int kv_head;
  Range rows;

  struct Query {
    int token;
    int head;
  };

  // `row` counts from the item's first.
  FAE_PORTABLE Query query(int row, int group) const {
    int const token = div_down(rows.begin + row, group);
    return {token, kv_head * group + (rows.begin + row - token * group)};
  }
};

struct Piece {
  PackedRows item;
  Range blocks;  // that have a piece of this item
  Range kv_tiles;

  FAE_PORTABLE bool is_whole() const { return blocks.size() == 1; }

  // Of the workspace, for the piece that `block` has of this item.
  FAE_PORTABLE int slot_of(int block) const { return 2 * block + (block == blocks.begin); }
};

// One sequence's items, which are all equally long.
struct Stretch {
  // Starting and ending an item takes about as long as this many key tiles.
  static constexpr int kOverheadTiles = 1;

  Sequence sequence;
  int row_tiles;
  int items;
  Range kv_tiles;

  FAE_PORTABLE int item_length() const { return kOverheadTiles + kv_tiles.size(); }
  FAE_PORTABLE int length() const { return items * item_length(); }
};

// The host makes sure that the line is no longer than kMaxRows.
struct DecodeLine {
  int blocks;        // 0: the call has no decode kernel
  int most_queries;  // sequences with more are left to the prefill kernel
  int most_pieces;   // of an item, not counting those without keys
  int tile_rows;
  int tile_keys;

  FAE_PORTABLE bool takes(Sequence const& sequence) const { return sequence.q.len <= most_queries; }

  FAE_PORTABLE Stretch stretch(Geometry const& g, Window window, Sequence const& sequence) const {
    int const row_tiles = takes(sequence) ? div_up(sequence.q.len * g.group, tile_rows) : 0;
    Range const keys = Mask(window, sequence).keys_of_any(0, sequence.q.len);
    Range const kv_tiles = {div_down(keys.begin, tile_keys), div_up(keys.end, tile_keys)};
    return {sequence, row_tiles, row_tiles * g.k.heads, kv_tiles};
  }

  FAE_PORTABLE int share(int line_length) const { return div_up(line_length, blocks); }

  // Calls `visit` with each piece that `block` has of a stretch which lies at `offset` in the line.
  template <class Visit>
  FAE_PORTABLE void for_each_piece(Stretch const& stretch, int group, int offset, int block,
                                   int share, Visit visit) const {
    Sequence const& sequence = stretch.sequence;
    int const length = stretch.item_length();
    int const begin = block * share;
    int index = begin > offset ? div_down(begin - offset, length) : 0;
    for (; index < stretch.items; ++index) {
      int const start = offset + index * length;
      if (start >= begin + share) return;
      int const kv_head = div_down(index, stretch.row_tiles);
      int const first_row = (index - kv_head * stretch.row_tiles) * tile_rows;
      Range const rows = {first_row, lesser(first_row + tile_rows, sequence.q.len * group)};
      visit(Piece{.item = {sequence.batch, sequence.q, kv_head, rows},
                  .blocks = {div_down(start, share), div_up(start + length, share)},
                  .kv_tiles = {cut(stretch.kv_tiles, begin - start),
                               cut(stretch.kv_tiles, begin + share - start)}});
    }
  }

 private:
  // The tile at which an item is cut, by a share that ends `along` after the item's start.
  FAE_PORTABLE int cut(Range kv_tiles, int along) const {
    int const tiles = kv_tiles.size();
    along -= Stretch::kOverheadTiles;
    if (along <= 0) return kv_tiles.begin;
    if (along >= tiles) return kv_tiles.begin + tiles;
    if (most_pieces >= tiles) return kv_tiles.begin + along;
    int const step = div_up(tiles, most_pieces);
    return kv_tiles.begin + lesser(div_down(along + step / 2, step) * step, tiles);
  }
};

}  // namespace fae
