// The tile scheduler of the forward and backward kernels: maps the index of a work tile to its
// sequence, head and tile.
//
// A work tile is one tile of one head: of queries in the forward pass, of keys in the backward
// pass. Scheduling is dynamic. CTAs take work tiles by ascending index, each when it is ready for
// one. So a CTA that starts late, because another stream holds its SM, delays no work tile.
//
// The order has two aims. Heads go in small sets, so that CTAs which run together read the same
// rows from L2 (L2 swizzling). Within a set the longest work tiles go first, which balances the
// load (longest processing time first). With sets of two heads and three causal query tiles:
//
//   index   0  1  2  3  4  5 | 6  7  8  9 10 11 | ...
//   head    0  1  0  1  0  1 | 2  3  2  3  2  3 |
//   tile    2  2  1  1  0  0 | 2  2  1  1  0  0 |
//
// The last set is larger, so that the call ends on many short work tiles. A varlen batch is ordered
// like this within each sequence, longest sequence first. In a forward pass with multicast, work
// tiles 2i and 2i + 1 go to the two CTAs of a cluster, and take one place in this order.
#pragma once

#include "common/problem/geometry.h"

namespace fae {

struct WorkTile {
  Sequence sequence;
  int head;   // a query head in the forward pass, a KV head in the backward pass
  int tile;   // counted from the sequence's start
  int split;  // of its main loop
};

// With what split-KV adds (split_kv.h).
struct SplitWorkTile : WorkTile {
  int splits;         // of each of the sequence's tiles
  int first_partial;  // the sequence's first row in the partial results
};

struct Query {
  int token;
  int head;
};

// What auxiliary/prepare_schedule.cu finds out about a whole varlen batch.
struct QueueTotals {
  int tiles;              // with their splits, for one head
  int extents_are_valid;  // 0 if cu_seqlens is unusable
  int sms_for_decode;     // CTAs that exit at once (sm_partition.h)
  int combine_tasks;      // of all sequences (split_kv.h)
};

// The scheduler's state in global memory, at the start of the workspace.
struct WorkQueue : QueueTotals {
  unsigned long long work_counter;  // forward only: see pipeline/work_counter.cuh
  int next_work;                    // backward only: backward_preprocess zeroes it
};

// A varlen batch's sequences follow the WorkQueue in memory, longest first.
struct QueuedSequence {
  Sequence sequence;
  int splits;
  // What the sequences before this one add up to. Each split counts as a tile.
  int first_tile;
  int first_partial;
  int first_combine_task;
};

struct Schedule {
  static constexpr int kMaxCtas = 1024;

  bool is_backward;  // work tiles are tiles of keys
  bool varlen;       // lengths are known only on the device
  int tile_rows;
  int splits;             // work tiles that share one tile's main loop; see also QueuedSequence
  int l2_swizzle_heads;   // heads in a set
  int merged_work_tiles;  // the last set has at least this many, if the call does
  int max_work_tiles;     // exact, or for varlen an upper bound
  int ctas;               // of a persistent kernel: at most one per SM
  bool multicast;         // CTAs 2i and 2i + 1 form a cluster, and read the same keys
  WorkQueue* queue;       // null if every work tile has a CTA of its own
  // GQA packing, forward only, has two forms. A work tile may have the same rows of
  // 2^packed_heads_log2 query heads, which TMA can load. Or the heads of a whole group are
  // interleaved row by row, which fills the tiles however few the queries are.
  int packed_heads_log2;
  FastDivmod interleaved_heads = FastDivmod::of(1);
  // In a forward pass with multicast, one of these holds: a cluster's two work tiles are
  // neighbouring tiles of one head, or the same tile of neighbouring heads.
  bool cluster_spans_tiles;
  bool cluster_spans_heads;
  // Forward only. K and V may then leave L2 first, rather than push out the kernels' own code, the
  // queue and the page table.
  bool reads_kv_once;

  FAE_PORTABLE QueuedSequence* queued() const {
    return reinterpret_cast<QueuedSequence*>(queue + 1);
  }

  FAE_PORTABLE bool interleaves() const { return interleaved_heads.value > 1; }
  FAE_PORTABLE int cluster_log2() const { return cluster_spans_tiles || cluster_spans_heads; }

  // What a row of a forward work tile stands for. Rows count from the sequence's start.
  FAE_PORTABLE Query query_in(int row, int first_head) const {
    int const token = interleaved_heads.quotient(row);
    return {token, first_head + row - token * interleaved_heads.value};
  }
  FAE_PORTABLE Range queries_in(int first_row, int rows) const {
    return {interleaved_heads.quotient(first_row),
            interleaved_heads.quotient(first_row + rows - 1) + 1};
  }

  // `heads` and `tiles` count as one the heads and the tiles that a work tile, or a cluster, takes
  // together.
  FAE_PORTABLE int heads(BatchLayout const& layout) const {
    return is_backward || interleaves() ? layout.k.heads : layout.q.heads >> heads_log2();
  }

  FAE_PORTABLE int tiles(Sequence const& s) const {
    return ceil_div(is_backward ? s.k.len : s.q.len * interleaved_heads.value,
                    tile_rows << cluster_spans_tiles);
  }

  FAE_PORTABLE int work_tiles(BatchLayout const& layout) const {
    return varlen ? queue->tiles * heads(layout) << cluster_log2() : max_work_tiles;
  }

  // For 0 <= index < work_tiles(layout).
  FAE_PORTABLE SplitWorkTile work(BatchLayout const& layout, int index) const {
    int const cta_rank = index & cluster_log2();
    SplitWorkTile work = cluster_work(layout, index >> cluster_log2());
    work.head = work.head * interleaved_heads.value << heads_log2();
    if (cluster_spans_tiles) {
      work.tile = 2 * work.tile + cta_rank;
    } else {
      work.head += cta_rank << packed_heads_log2;
    }
    return work;
  }

  // The sequence and its splits, as the queue would have them if the batch were not dense.
  FAE_PORTABLE QueuedSequence dense_entry(BatchLayout const& layout, int batch) const {
    return {.sequence = {batch, {0, layout.q.rows}, {0, layout.k.rows}},
            .splits = splits,
            .first_partial = splits > 1 ? batch * splits * layout.q.rows * layout.q.heads : 0};
  }

  // In place of `work`, where no sequence has more than one tile, for 0 <= index < max_work_tiles.
  // The order then hardly matters, and finding it would take a good part of such a work tile's
  // time.
  FAE_PORTABLE WorkTile work_in_plain_order(BatchLayout const& layout, int index) const {
    int const nth = splits > 1 ? floor_div(index, splits) : index;
    int const batch = floor_div(nth, heads(layout));
    return {layout.sequence(batch), nth - batch * heads(layout), 0, index - nth * splits};
  }

  // The wave in which a work tile runs, counted from the start of its set: how many times the
  // earlier work tiles of the set would fill all CTAs. Only for a dense backward pass.
  FAE_PORTABLE int wave_of(BatchLayout const& layout, WorkTile const& work) const {
    int const head = work.sequence.batch * heads(layout) + work.head;
    HeadSet const set = set_of(head, layout.batch * heads(layout), tiles(work.sequence) * splits);
    return floor_div((work.tile * splits + work.split) * set.heads + head - set.first, ctas);
  }

 private:
  FAE_PORTABLE int heads_log2() const { return packed_heads_log2 + cluster_spans_heads; }

  // The work at one place in the order, in the units of `heads` and `tiles`.
  FAE_PORTABLE SplitWorkTile cluster_work(BatchLayout const& layout, int index) const {
    if (varlen) {
      QueuedSequence const* list = queued();
      QueuedSequence const& entry = list[last_at_most(layout.batch, floor_div(index, heads(layout)),
                                                      [&](int i) { return list[i].first_tile; })];
      return work_in_sequence(entry, heads(layout), index - entry.first_tile * heads(layout));
    }
    // A dense batch is ordered as one sequence that has the heads of all.
    SplitWorkTile work =
        work_in_sequence(dense_entry(layout, 0), layout.batch * heads(layout), index);
    work.sequence.batch = floor_div(work.head, heads(layout));
    work.head -= work.sequence.batch * heads(layout);
    work.first_partial = dense_entry(layout, work.sequence.batch).first_partial;
    return work;
  }

  struct HeadSet {
    int first;
    int heads;
  };

  FAE_PORTABLE HeadSet set_of(int head, int heads, int work_per_head) const {
    int const last_heads = min(heads, ceil_div(merged_work_tiles, work_per_head));
    int const last_set = floor_div(heads - last_heads, l2_swizzle_heads) * l2_swizzle_heads;
    int const first = min(floor_div(head, l2_swizzle_heads) * l2_swizzle_heads, last_set);
    return {first, first < last_set ? l2_swizzle_heads : heads - last_set};
  }

  FAE_PORTABLE SplitWorkTile work_in_sequence(QueuedSequence const& entry, int heads,
                                              int index) const {
    Sequence const sequence = entry.sequence;
    int const splits = entry.splits;
    int const per_head = tiles(sequence) * splits;
    auto const [set, set_heads] = set_of(floor_div(index, per_head), heads, per_head);
    int const within = index - set * per_head;
    int const rank = floor_div(within, set_heads);
    int const head = set + within - rank * set_heads;
    // Under a causal mask, late queries and early keys have the most to do. The deterministic
    // backward pass also relies on key tiles starting in ascending order.
    int const nth = floor_div(rank, splits);
    return {{sequence, head, is_backward ? nth : tiles(sequence) - 1 - nth, rank - nth * splits},
            splits,
            entry.first_partial};
  }
};

}  // namespace fae
