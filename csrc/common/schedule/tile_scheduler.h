// The order of a call's work. An item is one tile of one head: of queries in the forward pass, of
// keys in the backward pass. Blocks take items by rising index, each when it is ready for one. So a
// block that starts late, because another stream holds its SM, delays no item.
//
// Heads go in small sets, so that blocks which run together read the same rows from L2, and each
// set's longest tiles go first. The last set is larger, so that the call ends on many short items.
// Ragged batches do this per sequence, longest sequence first. In a paired forward pass, items 2i
// and 2i + 1 take one place in this order.
#pragma once

#include "common/problem/geometry.h"

namespace fae {

struct WorkTile {
  Sequence sequence;
  int head;  // a query head in the forward pass, a KV head in the backward pass
  int tile;  // counted from the sequence's start
  int split;
};

// At the start of the workspace. For a ragged batch the prepare kernel writes it.
struct WorkQueue {
  static constexpr unsigned long long kZeroCount = 0x6a09e667f3bcc908;

  unsigned long long work_counter = kZeroCount;  // forward only: see pipeline/work_counter.cuh
  int next_work;                                 // backward only: backward_preprocess zeroes it
  int tiles;                                     // ragged only: of all sequences, for one head
  int extents_are_valid;                         // ragged only: 0 if cu_seqlens is unusable
  int sms_for_decode;  // ragged only: the last so many leave their SMs to decode (sm_partition.h)
};

// A ragged batch's sequences follow the WorkQueue, longest first.
struct QueuedSequence {
  Sequence sequence;
  int first_tile;
};

struct Schedule {
  static constexpr int kMaxCtas = 1024;

  bool is_backward;  // the backward pass
  bool varlen;       // lengths are known only on the device
  int tile_rows;
  int splits;  // items that share one tile
  int l2_swizzle_heads;
  int merged_work_tiles;  // about this many, at the end, are merged across heads
  int max_work_tiles;     // exact unless ragged
  int ctas;               // of a persistent kernel: at most one per SM
  bool multicast;         // blocks 2i and 2i + 1 form a cluster, and their items read the same keys
  WorkQueue* queue;       // null if every item has a block of its own
  // Forward only. An item has the same rows of 2^packed_heads_log2 heads, all of one KV head.
  int packed_heads_log2;
  // One of these holds in a paired forward pass: the two items are neighbouring tiles, or heads.
  bool cluster_spans_tiles;
  bool cluster_spans_heads;

  FAE_PORTABLE QueuedSequence* queued() const {
    return reinterpret_cast<QueuedSequence*>(queue + 1);
  }

  // These two count as one the heads and the tiles that an item, or a pair, takes together.
  FAE_PORTABLE int heads(BatchLayout const& layout) const {
    return is_backward ? layout.k.heads : layout.q.heads >> heads_log2();
  }

  FAE_PORTABLE int tiles(Sequence const& s) const {
    return ceil_div(is_backward ? s.k.len : s.q.len, tile_rows << cluster_spans_tiles);
  }

  FAE_PORTABLE int work_tiles(BatchLayout const& layout) const {
    return varlen ? queue->tiles * heads(layout) * splits << cluster_spans_heads : max_work_tiles;
  }

  // For 0 <= item < items(g).
  FAE_PORTABLE WorkTile work(BatchLayout const& layout, int item) const {
    int const twins = cluster_spans_tiles || cluster_spans_heads;
    int const second = item & twins;
    WorkTile work = shared_work(layout, item >> twins);
    work.head <<= heads_log2();
    if (cluster_spans_tiles) {
      work.tile = 2 * work.tile + second;
    } else {
      work.head += second << packed_heads_log2;
    }
    return work;
  }

  // How many times the items before this one in its set would fill all blocks. For a dense backward
  // pass without splits.
  FAE_PORTABLE int wave_of(BatchLayout const& layout, WorkTile const& work) const {
    int const head = work.sequence.batch * heads(layout) + work.head;
    HeadSet const set = set_of(head, layout.batch * heads(layout), tiles(work.sequence));
    return floor_div(work.tile * set.heads + head - set.first, ctas);
  }

 private:
  FAE_PORTABLE int heads_log2() const { return packed_heads_log2 + cluster_spans_heads; }

  FAE_PORTABLE WorkTile shared_work(BatchLayout const& layout, int item) const {
    if (varlen) {
      QueuedSequence const* list = queued();
      int const items_per_tile = heads(layout) * splits;
      QueuedSequence const& entry = list[last_at_most(layout.batch, floor_div(item, items_per_tile),
                                                      [&](int i) { return list[i].first_tile; })];
      return place(entry.sequence, heads(layout), item - entry.first_tile * items_per_tile);
    }
    // Equal sequences are ordered as one sequence with all their heads.
    WorkTile work =
        place({0, {0, layout.q.rows}, {0, layout.k.rows}}, layout.batch * heads(layout), item);
    work.sequence.batch = floor_div(work.head, heads(layout));
    work.head -= work.sequence.batch * heads(layout);
    return work;
  }

  struct HeadSet {
    int first;
    int heads;
  };

  FAE_PORTABLE HeadSet set_of(int head, int heads, int items_per_head) const {
    int const last_heads = min(heads, ceil_div(merged_work_tiles, items_per_head));
    int const last_set = floor_div(heads - last_heads, l2_swizzle_heads) * l2_swizzle_heads;
    int const first = min(floor_div(head, l2_swizzle_heads) * l2_swizzle_heads, last_set);
    return {first, first < last_set ? l2_swizzle_heads : heads - last_set};
  }

  FAE_PORTABLE WorkTile place(Sequence const& sequence, int heads, int item) const {
    int const per_head = tiles(sequence) * splits;
    auto const [set, set_heads] = set_of(floor_div(item, per_head), heads, per_head);
    int const within = item - set * per_head;
    int const rank = floor_div(within, set_heads);
    int const head = set + within - rank * set_heads;
    // Under a causal mask, late queries and early keys have the most to do. The deterministic
    // backward pass also relies on key tiles starting in rising order.
    int const nth = floor_div(rank, splits);
    return {sequence, head, is_backward ? nth : tiles(sequence) - 1 - nth, rank - nth * splits};
  }
};

}  // namespace fae
