// Stream-K scheduling for split-KV decode: the KV tiles of all (sequence, head) pairs are
// concatenated and divided evenly among the CTAs, whatever the sequences' lengths.
//
// A work tile is one KV head of one sequence, with the rows of all the query heads that read it
// (GQA packing). It costs one iteration per KV tile, plus a fixed overhead. The iterations of all
// work tiles are numbered through, and each CTA takes an equal range of them:
//
//   work tiles   |  a0  |  a1  |b0|b1|         c0          |         c1          |
//   CTA ranges   |     0     |     1     |     2     |     3     |     4     |  5 |
//
// A split is the part of a work tile that lies in one range. Only a range's first and last split
// can be less than the whole work tile. So each CTA has two partial results in the workspace, which
// the combine kernel (kernels/decode/combine.cu) finishes.
//
// Neighbouring heads of a key usually lie side by side, and memory is faster if they are read at
// the same time. So the iterations stand for a "head cluster" of neighbouring KV heads, and a range
// has one CTA for each head. These CTAs do not form a hardware cluster.
#pragma once

#include "common/problem/mask.h"
#include "common/schedule/kernel_cost.h"
#include "common/schedule/tile_scheduler.h"

namespace fae {

// The query rows of a work tile. Row r of a sequence is query r / group in head r % group of the
// group. A sequence with more rows than a tile holds has several work tiles for each KV head.
struct PackedRows {
  Sequence sequence;
  int kv_head;
  Range rows;

  // `row` counts from the work tile's first row.
  FAE_PORTABLE Query query(int row, FastDivmod group) const {
    int const token = group.quotient(rows.begin + row);
    return {token, (kv_head - token) * group.value + rows.begin + row};
  }
};

// One CTA's part of one work tile.
struct KvSplit {
  PackedRows work;
  Range keys;        // that any query of the work tile sees
  Range kv_tiles;    // of this split
  bool is_first;     // of its work tile's splits
  bool is_whole;     // the work tile has no other split
  Range iterations;  // of the whole work tile
  // A very long split is visited in segments, between which its sums are promoted (see
  // attention/promotion.cuh). If either flag is set, `kv_tiles` is only one segment.
  bool follows_segment;
  bool precedes_segment;
};

// One sequence's work tiles, which all take the same number of iterations.
struct SequenceWork {
  // Starting and ending a work tile takes about as long as this many KV tiles.
  static constexpr int kOverheadTiles = 1;

  Sequence sequence;
  int row_tiles;
  int work_tiles;
  Range keys;
  Range kv_tiles;

  FAE_PORTABLE int iterations_each() const { return kOverheadTiles + kv_tiles.size(); }
  FAE_PORTABLE int iterations() const { return work_tiles * iterations_each(); }
};

// The iterations, divided into `count` ranges whose sizes differ by at most 1. With fewer
// iterations than ranges, the last ranges are empty.
struct CtaRanges {
  FastDivmod count;
  int iterations;

  FAE_PORTABLE Range operator[](int range) const { return {begin(range), begin(range + 1)}; }

  // The indices of the ranges that hold any of these iterations.
  FAE_PORTABLE Range overlapping(Range part) const {
    return {at(part.begin), at(part.end - 1) + 1};
  }

 private:
  FAE_PORTABLE int begin(int range) const {
    int const each = count.quotient(iterations);
    if (each == 0) return min(range, iterations);
    return range * each + count.quotient(range * (iterations - each * count.value));
  }

  FAE_PORTABLE int at(int iteration) const {
    return iterations < count.value ? iteration
                                    : (uint64_t(iteration + 1) * count.value - 1) / iterations;
  }
};

// Planning makes sure that there are at most kMaxRows iterations.
struct StreamKSchedule {
  FastDivmod ranges;      // 0: the call has no decode kernel
  int head_cluster_log2;  // a head cluster has 2 to this power heads
  FastDivmod group;       // query heads per KV head
  int max_splits;         // of a work tile, not counting splits without keys
  int tile_rows;
  int tile_keys;
  int combine_ctas;  // for each CTA of the decode kernel
  // In a mixed batch, a sequence goes to the kernel that costs less.
  bool takes_all;
  int max_queries;  // of a sequence that decodes in a mixed batch
  KernelCost decode_cost, prefill_cost;

  FAE_PORTABLE int ctas() const { return ranges.value << head_cluster_log2; }
  FAE_PORTABLE int range_of(int cta) const { return cta >> head_cluster_log2; }
  FAE_PORTABLE int head_in_cluster(int cta) const { return cta & ((1 << head_cluster_log2) - 1); }

  // The index in SplitPartials for a split that is not whole. If a range has two such splits, only
  // the later one begins its work tile, so `is_first` tells them apart.
  FAE_PORTABLE int partial_of(int range, int member, bool is_first) const {
    return 2 * ((range << head_cluster_log2) + member) + is_first;
  }

  FAE_PORTABLE bool takes(Sequence const& sequence) const {
    if (__builtin_expect(takes_all, true)) return true;
    auto const [batch, queries, keys] = sequence;
    return queries.len <= max_queries && decode_cost.time(queries.len, group.value, keys.len) <=
                                             prefill_cost.time(queries.len, group.value, keys.len);
  }

  FAE_PORTABLE SequenceWork sequence_work(BatchLayout const& layout, Window window,
                                          Sequence const& sequence) const {
    int const row_tiles = takes(sequence) ? ceil_div(sequence.q.len * layout.group, tile_rows) : 0;
    Range const keys = Mask(window, sequence).visible_keys(0, sequence.q.len);
    Range const kv_tiles = {floor_div(keys.begin, tile_keys), ceil_div(keys.end, tile_keys)};
    return {sequence, row_tiles, row_tiles * (layout.k.heads >> head_cluster_log2), keys, kv_tiles};
  }

  // Calls `visit` with each split that `range` has of a sequence whose iterations start at
  // `offset`. A split of more than kSegment tiles is visited once for each segment. A loop over
  // segments inside `visit` would make the compiler hoist much work ahead of the first load.
  template <int kSegment = kMaxRows, class Visit>
  FAE_PORTABLE void for_each_split(SequenceWork const& sequence_work, int offset, Range range,
                                   int member, Visit visit) const {
    Sequence const& sequence = sequence_work.sequence;
    int const length = sequence_work.iterations_each();
    int index = range.begin >= offset + length ? floor_div(range.begin - offset, length) : 0;
    for (int tiles_done = 0; index < sequence_work.work_tiles; index += tiles_done == 0) {
      Range const own = Range{0, length}.shifted(offset + index * length);
      if (own.begin >= range.end) return;
      int head_cluster = index;
      if (__builtin_expect(sequence_work.row_tiles > 1, false))
        head_cluster = floor_div(index, sequence_work.row_tiles);
      int const first_row = (index - head_cluster * sequence_work.row_tiles) * tile_rows;
      Range const rows = {first_row, min(first_row + tile_rows, sequence.q.len * group.value)};
      Range const tiles = kv_tiles_in(sequence_work.kv_tiles, range.shifted(-own.begin));
      bool const goes_on = kSegment < kMaxRows && tiles.size() - tiles_done > kSegment;
      int const first_tile = tiles.begin + tiles_done;
      visit(KvSplit{.work = {sequence, (head_cluster << head_cluster_log2) + member, rows},
                    .keys = sequence_work.keys,
                    .kv_tiles = {first_tile, goes_on ? first_tile + kSegment : tiles.end},
                    .is_first = own.begin >= range.begin,
                    .is_whole = own.begin >= range.begin && own.end <= range.end,
                    .iterations = own,
                    .follows_segment = tiles_done > 0,
                    .precedes_segment = goes_on});
      tiles_done = goes_on ? tiles_done + kSegment : 0;
    }
  }

 private:
  // The KV tiles of a work tile that lie in `range`, which counts from the work tile's first
  // iteration. To respect `max_splits`, both ends move to the nearest multiple of a step.
  FAE_PORTABLE Range kv_tiles_in(Range kv_tiles, Range range) const {
    int const tiles = kv_tiles.size();
    Range taken = range.shifted(-SequenceWork::kOverheadTiles).clamped({0, tiles});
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
