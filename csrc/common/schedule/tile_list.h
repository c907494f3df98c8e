// The tiles that a work tile visits under an attn_mask, where they need not be consecutive.
//
// A kernel before the main one (auxiliary/list_tiles.cu) writes one list for each work tile: of KV
// tiles in the forward pass, and of query tiles in the backward pass. The list has the main
// kernel's tile sizes, and allows for the window and the sequence's lengths. Every role steps
// through it, from the last tile to the first, so producers and consumers cannot disagree.
//
// A work tile has two halves, which different consumers take. A list holds three bits for each
// tile, in groups of 32 tiles, and leaves out the groups in which the work tile sees nothing:
//
//   tile       9 8 7 6 5 4 3 2 1 0
//   seen[0]    . 1 . . 1 1 . . . 1     half 0 computes 8, 5, 4 and 0, and skips 9
//   seen[1]    1 1 . . 1 1 . . . 1
//   partial    1 1 . . . . . . . 1     only these steps read the mask's bits
#pragma once

#include "common/schedule/tile_scheduler.h"

namespace fae {

// The second half has what is left. Of three consumers, that is one.
FAE_PORTABLE constexpr int rows_per_half(int tile_rows) {
  return tile_rows == 192 ? 128 : tile_rows / 2;
}

// 32 consecutive tiles of one head. Bit 0 is the last of them, which is visited first.
struct alignas(16) TileGroup {
  static constexpr int kTiles = 32;
  static constexpr int kHeadBits = 12;

  uint32_t seen[2];  // by each half of the work tile
  uint32_t partial;  // a half that sees the tile does not see all of it
  // Which group of tiles this is, and in the low kHeadBits, of which head in a GQA group. A list
  // ends with a group that has no tile, and that holds the number of groups before it here.
  uint32_t place;

  FAE_PORTABLE uint32_t tiles() const { return seen[0] | seen[1] | partial; }

  template <class Convert>
  FAE_PORTABLE TileGroup with(Convert convert) const {
    TileGroup const words = *this;
    return {{convert(words.seen[0]), convert(words.seen[1])},
            convert(words.partial),
            convert(words.place)};
  }
};

// One step of a main loop.
struct TileStep {
  int tile;
  int head;  // only in the backward pass
  bool is_seen[2];
  bool is_partial;

  FAE_PORTABLE bool is_seen_by(int half) const { return half ? is_seen[1] : is_seen[0]; }
};

// A position in a list. After the last tile it starts again with the next head, which is how the
// heads of a GQA group share one list in the backward pass. The caller counts the steps.
class TileCursor {
 public:
  TileCursor() = default;
  FAE_PORTABLE explicit TileCursor(TileGroup const* list, int first_head = 0)
      : at_(list), first_head_(first_head), left_(*list) {}

  // Whether the next step is a full tile for this half. False after the last tile.
  FAE_PORTABLE bool is_full_for(int half) const {
    return (half ? left_.seen[1] : left_.seen[0]) & ~left_.partial & next_bit();
  }

  FAE_PORTABLE int next_tile() const {
    return (left_.place >> TileGroup::kHeadBits) * TileGroup::kTiles +
           count_leading_zeros(next_bit());
  }

  // These must not be called after the last tile.

  FAE_PORTABLE TileStep peek() const {
    return {.tile = next_tile(),
            .head = int(left_.place % (1 << TileGroup::kHeadBits)) + first_head_,
            .is_seen = {bool(left_.seen[0] & next_bit()), bool(left_.seen[1] & next_bit())},
            .is_partial = bool(left_.partial & next_bit())};
  }

  // If this returns true, the group is used up, and `load_group` must follow.
  FAE_PORTABLE bool pop() {
    uint32_t const rest = ~next_bit();
    left_ = {{left_.seen[0] & rest, left_.seen[1] & rest}, left_.partial & rest, left_.place};
    return left_.tiles() == 0;
  }

  // `convert` is applied to each word.
  template <class Convert>
  FAE_PORTABLE void load_group(Convert convert) {
    left_ = (++at_)->with(convert);
  }

  // The load of a new group starts here and is first needed at the next call, so a step hides its
  // latency.
  FAE_PORTABLE TileStep next() {
    TileStep const step = peek();
    if (pop()) left_ = *++at_;
    return step;
  }

  // The same position, after `convert` has been applied to each word.
  template <class Convert>
  FAE_PORTABLE TileCursor with(Convert convert) const {
    auto const address = reinterpret_cast<uint64_t>(at_);
    TileCursor converted = *this;
    converted.at_ = reinterpret_cast<TileGroup const*>(uint64_t(convert(address >> 32)) << 32 |
                                                       convert(uint32_t(address)));
    converted.left_ = left_.with(convert);
    return converted;
  }

  FAE_PORTABLE TileStep next_of_any_head() {
    if (left_.tiles() == 0) {
      at_ -= left_.place;
      left_ = *at_;
      ++first_head_;
    }
    return next();
  }

  // Passes over this many steps, which must leave at least one.
  FAE_PORTABLE void skip(int steps) {
    while (steps > 0) {
      int const in_group = count_ones(left_.tiles());
      if (0 < in_group && in_group <= steps) {
        left_ = *++at_;
        steps -= in_group;
      } else {
        next_of_any_head();
        --steps;
      }
    }
  }

 private:
  FAE_PORTABLE uint32_t next_bit() const { return left_.tiles() & -left_.tiles(); }

  TileGroup const* at_;
  int first_head_;  // of this pass through the list
  TileGroup left_;  // *at_, without the tiles that have been visited
};

// For the deterministic backward pass: which of 32 key tiles write one tile of dQ.
struct alignas(8) WriterGroup {
  uint32_t writers;  // bit 0 is the first of the key tiles
  int earlier;       // the number of writers in the groups before
};

// All lists of a call, in the workspace. Sequences and heads with the same mask share theirs.
struct TileLists {
  TileGroup* groups;     // null if the kernel takes no lists
  int* steps;            // of each list
  WriterGroup* writers;  // null unless the backward pass is deterministic, and has a mask
  // The work tiles from `*first_sorted` on run longest first, so that the CTAs end together. The
  // earlier ones keep the order of the Schedule, which suits L2. Null if all of them do.
  int* first_sorted;
  int* sorted;

  int tile_q, tile_kv;
  int batches;       // 1, or the batch
  int heads;         // 1, or those of the Schedule
  int tiles;         // work tiles of one head
  int other_tiles;   // of one head, along the axis of the main loop
  int listed_heads;  // in one list: 1, or in the backward pass under a mask per head, a GQA group
  // The work tiles take all sequences of one head together, so that L2 serves a bias that they
  // share.
  bool batch_innermost;

  FAE_PORTABLE int count() const { return batches * heads * tiles; }
  FAE_PORTABLE int groups_per_head() const { return ceil_div(other_tiles, TileGroup::kTiles); }
  FAE_PORTABLE int capacity() const { return listed_heads * groups_per_head() + 1; }

  FAE_PORTABLE int index_of(WorkTile const& work) const {
    return (min(work.sequence.batch, batches - 1) * heads + min(work.head, heads - 1)) * tiles +
           work.tile;
  }
  FAE_PORTABLE TileGroup* list(int index) const { return groups + int64_t(index) * capacity(); }

  // In place of Schedule::work.
  FAE_PORTABLE WorkTile work(Schedule const& schedule, BatchLayout const& layout, int index) const {
    if (sorted && index >= *first_sorted) index = sorted[index - *first_sorted];
    return unsorted_work(schedule, layout, index);
  }

  FAE_PORTABLE WorkTile unsorted_work(Schedule const& schedule, BatchLayout const& layout,
                                      int index) const {
    WorkTile work = schedule.work(layout, index);
    if (batch_innermost) {
      int const nth = work.sequence.batch * schedule.heads(layout) + work.head;
      work.head = floor_div(nth, layout.batch);
      work.sequence.batch = nth - work.head * layout.batch;
    }
    return work;
  }

  // The writers of a dQ tile form one row of `writers`. `head` is a query head.
  FAE_PORTABLE int writer_rows() const { return batches * heads * listed_heads * other_tiles; }
  FAE_PORTABLE int groups_per_writer_row() const { return ceil_div(tiles, TileGroup::kTiles); }
  FAE_PORTABLE WriterGroup* writers_of(int batch, int head, int q_tile) const {
    int const planes = heads * listed_heads;
    int const plane = min(batch, batches - 1) * planes + min(head, planes - 1);
    return writers + int64_t(plane * other_tiles + q_tile) * groups_per_writer_row();
  }

  // How many of the writers come before this key tile. See dq_order.h.
  FAE_PORTABLE int dq_rank(int batch, int head, int q_tile, int kv_tile) const {
    WriterGroup const group = writers_of(batch, head, q_tile)[floor_div(kv_tile, 32)];
    return group.earlier + count_ones(group.writers & ((1u << kv_tile % 32) - 1));
  }
};

// The KV tiles of a forward work tile, with the interface of BandTiles (problem/tile_iterator.h).
class ListedTiles {
 public:
  class Iterator {
   public:
    FAE_PORTABLE Iterator(TileCursor cursor, int steps) : cursor_(cursor), index_(steps) {}

    FAE_PORTABLE int operator*() const { return step_.tile; }
    FAE_PORTABLE TileStep const& step() const { return step_; }
    FAE_PORTABLE int index() const { return index_; }
    FAE_PORTABLE Iterator& operator++() {
      --index_;
      step_ = cursor_.next();
      return *this;
    }

    FAE_PORTABLE bool has_next() const { return index_ > 0; }
    FAE_PORTABLE int next_tile() const { return cursor_.next_tile(); }

   private:
    TileCursor cursor_;
    TileStep step_;
    int index_;
  };

  FAE_PORTABLE ListedTiles(TileLists const& lists, WorkTile const& work)
      : start_(TileCursor(lists.list(lists.index_of(work))), lists.steps[lists.index_of(work)]) {}

  FAE_PORTABLE bool empty() const { return false; }
  FAE_PORTABLE int first() const { return start_.next_tile(); }
  FAE_PORTABLE int last_index() const { return 0; }
  FAE_PORTABLE Iterator before_begin() const { return start_; }

 private:
  Iterator start_;
};

}  // namespace fae
