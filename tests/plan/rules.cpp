// Checks the kernels' index arithmetic on the host, against brute force, on seeded random cases.
// Usage: rules <property>. Prints the number of checks made.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <random>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "common/attention/speculation.h"
#include "common/params/backward.h"
#include "common/problem/cache_mask.h"
#include "common/schedule/backward_loop.h"
#include "common/schedule/backward_work.h"
#include "common/schedule/dq_order.h"
#include "common/schedule/rounds.h"
#include "common/schedule/sm_partition.h"
#include "common/schedule/split_kv.h"
#include "common/schedule/stream_k.h"

namespace {

using namespace fae;

std::mt19937 generator(0);
int trial = 0;
long checks = 0;

#define CHECK(condition)                                                   \
  do {                                                                     \
    ++checks;                                                              \
    if (!(condition)) {                                                    \
      std::printf("trial %d, line %d: %s\n", trial, __LINE__, #condition); \
      std::exit(1);                                                        \
    }                                                                      \
  } while (false)

int draw(int low, int high) { return std::uniform_int_distribution(low, high)(generator); }

struct MaskCase {
  static int bound() { return draw(0, 2) == 0 ? Window::kUnbounded : draw(0, 1) * draw(0, 50); }

  Window window = {bound(), bound(), draw(0, 1) * draw(0, 30)};
  Sequence sequence = {0, {0, draw(0, 45)}, {0, draw(0, 45)}};
  Mask mask = {window, sequence};
  int tile_q = draw(1, 9);
  int tile_kv = draw(1, 9);
  int q_tiles = ceil_div(sequence.q.len, tile_q);
  int kv_tiles = ceil_div(sequence.k.len, tile_kv);

  // The definition.
  bool sees(int query, int key) const {
    long const p = query + sequence.k.len - sequence.q.len;
    return query < sequence.q.len && key < sequence.k.len && p - window.left <= key &&
           key <= p + window.right &&
           (window.chunk == 0 || (p >= 0 && p / window.chunk == key / window.chunk));
  }

  int visible_scores(int q_tile, int kv_tile) const {
    int count = 0;
    for (int i = 0; i < tile_q; ++i) {
      for (int j = 0; j < tile_kv; ++j) count += sees(q_tile * tile_q + i, kv_tile * tile_kv + j);
    }
    return count;
  }
};

void rows_match_the_definition() {
  MaskCase const c;
  for (int query = 0; query < c.sequence.q.len; ++query) {
    for (int key = 0; key < c.sequence.k.len + 9; ++key) {
      CHECK(c.mask.keys_of(query).contains(key) == c.sees(query, key));
      CHECK(c.mask.queries_of(key).contains(query) == c.sees(query, key));
    }
  }
}

void tiles_are_skipped_and_masked_exactly() {
  MaskCase const c;
  for (int i = 0; i < c.q_tiles; ++i) {
    for (int j = 0; j < c.kv_tiles; ++j) {
      TileRanges const forward = c.mask.key_tiles(i * c.tile_q, c.tile_q, c.tile_kv);
      TileRanges const backward = c.mask.query_tiles(j * c.tile_kv, c.tile_kv, c.tile_q);
      int const visible = c.visible_scores(i, j);
      int const real_queries = std::min(c.tile_q, c.sequence.q.len - i * c.tile_q);
      CHECK(forward.visible.contains(j) == (visible > 0));
      CHECK(backward.visible.contains(i) == (visible > 0));
      CHECK(forward.full_tiles.contains(j) == (visible == real_queries * c.tile_kv));
      CHECK(backward.full_tiles.contains(i) == (visible == c.tile_q * c.tile_kv));
    }
  }
}

void cache_masks_match_the_definition() {
  MaskCase const c;
  int const queries = c.sequence.q.len, keys = c.sequence.k.len, side = draw(0, 1) * draw(30, 64);
  std::vector<int> ranges(2 * queries + 1);
  for (int i = 0; i < 2 * queries; ++i)
    ranges[i] = i < 2 || draw(0, 5) == 0 ? draw(-9, 60) : ranges[i - 2];
  std::vector<uint8_t> tree(side * side);
  for (uint8_t& flag : tree) flag = draw(0, 1);
  CacheMaskParams const params = {{ranges.data(), {0, 2, 1}}, {tree.data(), {0, side, 1}}, side};
  CacheMask const mask(params, c.window, c.sequence);
  MaskCase unbounded = c;
  unbounded.window.right = Window::kUnbounded;
  for (int query = 0; query < queries; ++query) {
    int const first = query / c.tile_q * c.tile_q;
    TileRanges const tiles =
        mask.key_tiles(first, c.tile_q, c.tile_kv, mask.bounds_of({first, first + c.tile_q}));
    for (int key = 0; key < keys + 9; ++key) {
      int const column = key - keys + queries;
      bool const in_range = ranges[2 * query] <= key && key < ranges[2 * query + 1];
      bool const sees = (in_range ? unbounded : c).sees(query, key) &&
                        (queries > side || column < 0 || tree[query * side + column]);
      CHECK(sees == ((mask.keys_of(query).contains(key) || mask.range_of(query).contains(key)) &&
                     !mask.tree_hides(query, key)));
      CHECK(sees ? tiles.visible.contains(key / c.tile_kv) : tiles.needs_mask(key / c.tile_kv));
    }
  }
}

void longest_sequences_do_not_overflow() {
  Sequence const sequence = {0, {0, draw(0, 1) ? kMaxRows : 1}, {0, draw(0, 1) ? kMaxRows : 1}};
  int const chunk = draw(0, 1) * Window::kUnbounded;
  Mask const mask({Window::kUnbounded, Window::kUnbounded, chunk}, sequence);
  CHECK(mask.keys_of(sequence.q.len - 1).size() == sequence.k.len);
  CHECK(mask.keys_of(sequence.q.len + 255).end == sequence.k.len);
  CHECK(mask.queries_of(0).contains(sequence.q.len - 1));
  CHECK(mask.key_tiles(0, 128, 128).visible.begin == 0);
}

void backward_steps_come_once_and_know_their_mask() {
  MaskCase const c;
  int const group = draw(1, 4);
  int const splits = draw(1, 7);
  std::map<std::pair<int, int>, int> split_of_dq_tile;
  for (int j = 0; j < c.kv_tiles; ++j) {
    bool const ascending = draw(0, 1);
    int const keys = draw(1, c.tile_kv);
    int const first_key = j * c.tile_kv + draw(0, c.tile_kv - keys);
    StepMask const step_mask(c.mask, first_key, keys, c.tile_q);
    std::set<std::pair<int, int>> steps;
    for (int split = 0; split < splits; ++split) {
      WorkTile const work = {c.sequence, 2, j, split};
      BackwardLoop loop(c.mask, work, group, LoopSplits::of(group, splits), c.tile_q, c.tile_kv,
                        trial % 2, ascending);
      for (; !loop.done(); loop.advance()) {
        CHECK(loop.head() / group == work.head);
        CHECK(c.visible_scores(loop.q_tile(), j) > 0);
        CHECK(steps.insert({loop.head(), loop.q_tile()}).second);
        CHECK(split_of_dq_tile.insert({{loop.head(), loop.q_tile()}, split}).first->second ==
              split);
        int visible = 0;
        for (int i = 0; i < c.tile_q * keys; ++i) {
          visible += c.sees(loop.q_tile() * c.tile_q + i / keys, first_key + i % keys);
        }
        CHECK(step_mask.is_visible(loop) || visible == 0);
        CHECK(step_mask.needs_mask(loop) == (visible < c.tile_q * keys));
      }
    }
    size_t expected = 0;
    for (int i = 0; i < c.q_tiles; ++i) expected += group * (c.visible_scores(i, j) > 0);
    CHECK(steps.size() == expected);
  }
}

// A dense backward call of two sequences, with any policy that a plan may choose.
BackwardParams draw_backward_call(MaskCase const& c) {
  int const group = draw(1, 3), kv_heads = draw(1, 2), splits = draw(1, 3);
  BackwardParams p = {};
  p.window = c.window;
  p.layout = {2, group, {c.sequence.q.len, kv_heads * group}, {c.sequence.k.len, kv_heads}};
  p.schedule = {.is_backward = true,
                .tile_rows = c.tile_kv,
                .splits = splits,
                .l2_swizzle_heads = draw(1, 4),
                .merged_work_tiles = draw(1, 60),
                .max_work_tiles = p.layout.batch * kv_heads * c.kv_tiles * splits,
                .ctas = draw(1, 7)};
  p.work_list.tile_q = c.tile_q;
  p.loop_splits = LoopSplits::of(group, splits);
  p.loops_alternate = draw(0, 1);
  p.dq_order =
      std::array{DqOrder::atomic, DqOrder::first_stores, DqOrder::deterministic}[draw(0, 2)];
  p.first_writer_stores =
      p.dq_order == DqOrder::first_stores || (p.dq_order == DqOrder::deterministic && draw(0, 1));
  p.last_writer_finishes = p.first_writer_stores && draw(0, 1);
  if (p.dq_order == DqOrder::deterministic && !p.first_writer_stores) p.dq_parts_log2 = draw(0, 2);
  return p;
}

// Runs the work tiles one at a time, in the schedule's order. A writer that would have to wait here
// would wait for ever on a GPU with one SM.
void dq_writers_rank_in_the_order_of_the_work_tiles() {
  MaskCase const c;
  BackwardParams const p = draw_backward_call(c);
  DqPolicy const policy = p.dq_policy();
  DqRanks const ranks(c.mask, c.tile_q, c.tile_kv);
  struct DqTile {
    std::vector<DqRank> writers;
    int semaphores[4] = {};  // by partial
    int added[4] = {};
  };
  std::map<std::array<int, 3>, DqTile> dq_tiles;  // by sequence, head and query tile
  for (int index = 0; index < p.schedule.max_work_tiles; ++index) {
    BackwardWork<false> item;
    item.describe(p, index);
    for (BackwardLoop loop = item.loop; !loop.done(); loop.advance()) {
      int const q_tile = loop.q_tile();
      DqTile& dq = dq_tiles[{item.work.sequence.batch, loop.head(), q_tile}];
      DqRank const place = ranks.at(q_tile, item.work.tile);
      dq.writers.push_back(place);
      bool const finishes = item.dq_writers.finishes(q_tile);
      CHECK(item.dq_writers.stores(q_tile) == (policy.first_writer_stores && place.is_first));
      CHECK(finishes == (policy.last_writer_finishes && place.is_last));

      int const awaited = item.dq_writers.writers_to_await(policy, ranks, q_tile, item.work.tile);
      int const part = item.work.tile % (1 << policy.parts_log2);
      int const earlier = dq.added[part]++;
      CHECK(awaited <= dq.semaphores[part]);
      if (policy.order == DqOrder::deterministic || finishes) CHECK(awaited == earlier);
      if (policy.first_writer_stores) CHECK((awaited == 0) == place.is_first);
      dq.semaphores[part] += item.dq_writers.is_awaited(policy, q_tile);
      if (policy.order == DqOrder::atomic) CHECK(dq.semaphores[part] == 0);
    }
  }

  for (int i = 0; i < c.q_tiles; ++i) {
    int count = 0;
    for (int j = 0; j < c.kv_tiles; ++j) count += c.visible_scores(i, j) > 0;
    for (int nth = 0; nth < p.layout.batch * p.layout.q.heads; ++nth) {
      auto const& writers = dq_tiles[{nth / p.layout.q.heads, nth % p.layout.q.heads, i}].writers;
      CHECK(int(writers.size()) == count);
      for (int rank = 0; rank < count; ++rank) {
        CHECK(writers[rank].rank == rank);
        CHECK(writers[rank].is_first == (rank == 0));
        CHECK(writers[rank].is_last == (rank == count - 1));
      }
    }
  }
}

void fully_masked_rows_see_no_key() {
  MaskCase const c;
  FullyMaskedRows const rows(c.mask);
  for (int row = 0; row < c.sequence.q.len; ++row) {
    bool sees_a_key = false;
    for (int key = 0; key < c.sequence.k.len; ++key) sees_a_key |= c.sees(row, key);
    CHECK(rows.contains(row) == !sees_a_key);
    if (rows.come_first() && row > 0 && !sees_a_key) CHECK(rows.contains(row - 1));
  }
}

void schedules_hold_each_work_tile_once() {
  int const heads = draw(1, 9);
  BatchLayout const layout = {draw(1, 5), 1, {draw(1, 40), heads}, {draw(1, 40), heads}};
  struct {
    WorkQueue header = {};
    QueuedSequence list[5];
  } queue;
  Schedule schedule = {.is_backward = bool(draw(0, 1)),
                       .varlen = bool(draw(0, 1)),
                       .tile_rows = draw(1, 9),
                       .splits = draw(1, 3),
                       .l2_swizzle_heads = draw(1, 12),
                       .merged_work_tiles = draw(1, 60),
                       .queue = &queue.header};
  for (int b = 0; b < layout.batch; ++b) {
    Sequence const varlen = {b, {0, draw(0, 1) * draw(0, 40)}, {0, draw(0, 1) * draw(0, 40)}};
    queue.list[b] = {schedule.varlen ? varlen : layout.sequence(b),
                     schedule.varlen ? draw(1, 3) : schedule.splits, queue.header.tiles};
    queue.header.tiles += schedule.tiles(queue.list[b].sequence) * queue.list[b].splits;
  }
  int const work_tiles = queue.header.tiles * heads;
  schedule.max_work_tiles = work_tiles + schedule.varlen * 100;
  CHECK(schedule.work_tiles(layout) == work_tiles);

  // A head's work tiles come one after the other, longest first.
  std::map<std::pair<int, int>, int> ranks;
  for (int item = 0; item < work_tiles; ++item) {
    WorkTile const work = schedule.work(layout, item);
    CHECK((Range{0, layout.batch}.contains(work.sequence.batch)));
    CHECK((Range{0, heads}.contains(work.head)));
    int const tiles = schedule.tiles(queue.list[work.sequence.batch].sequence);
    CHECK((Range{0, tiles}.contains(work.tile)));
    int const nth = schedule.is_backward ? work.tile : tiles - 1 - work.tile;
    int& rank = ranks[{work.sequence.batch, work.head}];
    CHECK(rank++ == nth * queue.list[work.sequence.batch].splits + work.split);
  }
}

void waves_count_from_the_start_of_a_set() {
  BatchLayout const layout = {draw(1, 5), 1, {1, 1}, {draw(1, 40), draw(1, 9)}};
  Schedule const schedule = {.is_backward = true,
                             .tile_rows = draw(1, 9),
                             .splits = draw(1, 3),
                             .l2_swizzle_heads = draw(1, 12),
                             .merged_work_tiles = draw(1, 60),
                             .ctas = draw(1, 7)};
  int const tiles = schedule.tiles(layout.sequence(0));
  int in_set = 0, last_tile = 0;
  int const work_tiles = layout.batch * layout.k.heads * tiles * schedule.splits;
  for (int item = 0; tiles > 1 && item < work_tiles; ++item) {
    WorkTile const work = schedule.work(layout, item);
    if (work.tile < std::exchange(last_tile, work.tile)) in_set = 0;
    CHECK(schedule.wave_of(layout, work) == in_set++ / schedule.ctas);
  }
}

void clusters_read_the_same_keys() {
  bool const cluster_spans_tiles = draw(0, 1);
  int const packed_heads_log2 = draw(0, 2);
  int const group = draw(1, 3) << (packed_heads_log2 + !cluster_spans_tiles);
  int const kv_heads = draw(1, 3);
  int const tiles = draw(1, 5) << cluster_spans_tiles;
  BatchLayout const layout = {
      draw(1, 3), group, {8 * tiles - draw(0, 7), kv_heads * group}, {9, kv_heads}};
  Schedule const schedule = {.tile_rows = 8,
                             .splits = 1,
                             .l2_swizzle_heads = 1,
                             .merged_work_tiles = draw(0, 20),
                             .multicast = true,
                             .packed_heads_log2 = packed_heads_log2,
                             .cluster_spans_tiles = cluster_spans_tiles,
                             .cluster_spans_heads = !cluster_spans_tiles};
  int const work_tiles = layout.batch * tiles * layout.q.heads >> packed_heads_log2;
  std::set<std::array<int, 3>> taken;
  for (int item = 0; item < work_tiles; ++item) {
    WorkTile const work = schedule.work(layout, item);
    WorkTile const other = schedule.work(layout, item ^ 1);
    CHECK(work.sequence.batch == other.sequence.batch && work.sequence.batch < layout.batch);
    CHECK(work.tile == (other.tile ^ cluster_spans_tiles) && work.tile < tiles);
    for (int head = work.head; head < work.head + (1 << packed_heads_log2); ++head) {
      CHECK(head / group == other.head / group && head < layout.q.heads);
      CHECK(taken.insert({work.sequence.batch, head, work.tile}).second);
    }
  }
}

void varlen_sequences_share_no_slab() {
  Accumulator const accumulator = {.slabs_each = 1};
  int start = draw(0, 40);
  for (int b = 0; b < 20; ++b) {
    int const len = draw(0, 1) * draw(0, 50);
    CHECK(accumulator.first_slab(b, start) + ceil_div(len, Accumulator::kSlabRows) <=
          accumulator.first_slab(b + 1, start + len));
    start += len;
  }
}

void divisors_divide() {
  int const value = draw(1, 1 << draw(0, 30));
  FastDivmod const divisor = FastDivmod::of(value);
  int const multiple = draw(1, INT32_MAX / value) * value;
  for (int x : {0, value - 1, value, multiple - 1, multiple, draw(0, INT32_MAX), INT32_MAX}) {
    CHECK(divisor.quotient(x) == x / value);
  }
}

void decode_splits_hold_each_visible_score_once() {
  MaskCase const first;
  int const group = draw(1, 5);
  int const head_cluster_log2 = draw(0, 1);
  int const kv_heads = draw(1, 3) << head_cluster_log2;
  BatchLayout const layout = {draw(1, 4), group, {0, kv_heads * group}, {0, kv_heads}};
  StreamKSchedule const stream_k = {.ranges = FastDivmod::of(draw(1, 40)),
                                    .head_cluster_log2 = head_cluster_log2,
                                    .group = FastDivmod::of(group),
                                    .max_splits = draw(1, 12),
                                    .tile_rows = draw(8, 64),
                                    .tile_keys = first.tile_kv,
                                    .max_queries = draw(1, 50)};
  std::vector<SequenceWork> sequence_works;
  int iterations = 0;
  for (int b = 0; b < layout.batch; ++b) {
    Sequence const sequence = {b, {0, draw(0, 1) * draw(0, 20)}, {0, draw(0, 45)}};
    sequence_works.push_back(stream_k.sequence_work(layout, first.window, sequence));
    iterations += sequence_works.back().iterations();
  }

  using Query = std::tuple<int, int, int>;  // sequence, head and query
  std::map<Query, std::vector<std::pair<int, KvSplit>>> splits;
  std::set<int> partials;
  CtaRanges const ranges = {stream_k.ranges, iterations};
  for (int cta = 0; cta < stream_k.ctas(); ++cta) {
    int const range = stream_k.range_of(cta);
    int const member = stream_k.head_in_cluster(cta);
    if (ranges[range].empty()) continue;
    int offset = 0;
    int tiles = 0;
    for (SequenceWork const& sequence_work : sequence_works) {
      // The segments of a split must join up to it.
      std::vector<Range> joined;
      bool is_open = false;
      stream_k.for_each_split<2>(
          sequence_work, offset, ranges[range], member, [&](KvSplit segment) {
            CHECK(segment.kv_tiles.size() <= 2 && segment.follows_segment == is_open);
            if (!is_open) joined.push_back({segment.kv_tiles.begin, segment.kv_tiles.begin});
            CHECK(joined.back().end == segment.kv_tiles.begin);
            joined.back().end = segment.kv_tiles.end;
            is_open = segment.precedes_segment;
          });
      CHECK(!is_open);
      size_t nth = 0;
      stream_k.for_each_split(sequence_work, offset, ranges[range], member, [&](KvSplit split) {
        Range const whole = joined.at(nth++);
        CHECK(whole.begin == split.kv_tiles.begin && whole.end == split.kv_tiles.end);
        CHECK(split.is_whole == (ranges.overlapping(split.iterations).size() == 1));
        CHECK(split.is_first == (range == ranges.overlapping(split.iterations).begin));
        CHECK(split.is_whole ||
              partials.insert(stream_k.partial_of(range, member, split.is_first)).second);
        tiles += split.kv_tiles.size();
        for (int row = 0; row < split.work.rows.size(); ++row) {
          auto const [token, head] = split.work.query(row, stream_k.group);
          CHECK(head / group == split.work.kv_head);
          splits[{split.work.sequence.batch, head, token}].emplace_back(range, split);
        }
      });
      offset += sequence_work.iterations();
    }
    CHECK(tiles <= ceil_div(iterations, stream_k.ranges.value) ||
          stream_k.max_splits < 45 / stream_k.tile_keys + 1);
  }

  size_t rows = 0;
  for (SequenceWork const& sequence_work : sequence_works) {
    if (stream_k.takes(sequence_work.sequence))
      rows += sequence_work.sequence.q.len * layout.q.heads;
  }
  CHECK(splits.size() == rows);
  for (auto const& [query, parts] : splits) {
    auto const [batch, head, token] = query;
    Range const keys = Mask(first.window, sequence_works[batch].sequence).keys_of(token);
    Range const overlapping = ranges.overlapping(parts[0].second.iterations);
    int next_range = overlapping.begin;
    int seen = 0;
    int used = 0;
    int next_tile = sequence_works[batch].kv_tiles.begin;
    for (auto const& [range, split] : parts) {
      CHECK(range == next_range++ && overlapping.size() == int(parts.size()));
      CHECK(split.kv_tiles.begin == std::exchange(next_tile, split.kv_tiles.end));
      seen +=
          keys.clamped({split.kv_tiles.begin * stream_k.tile_keys, next_tile * stream_k.tile_keys})
              .size();
      used += !split.kv_tiles.empty();
    }
    CHECK(seen == keys.size());
    CHECK(used <= stream_k.max_splits);
  }
}

void segments_cover_the_keys_in_order() {
  KeySegments const segments(16 * draw(1, 8), draw(0, 1));
  int const tile = draw(0, 1 << draw(0, 22));
  Range const tiles = segments.tiles_of(segments.index_at(tile));
  CHECK(tiles.contains(tile) && tiles.begin == segments.begin_at(tile));
  CHECK(tiles.size() == segments.length_at(tile));
  CHECK(segments.index_at(tiles.end) == segments.index_at(tile) + 1);
}

// With any length that the cost model may choose, and with or without interleaved heads.
void prefill_splits_hold_each_visible_tile_once() {
  int const group = draw(1, 9), queries = draw(1, 300);
  Sequence const sequence = {0, {0, queries}, {0, draw(0, 1 << draw(8, 17))}};
  Window const window = {draw(0, 1) ? Window::kUnbounded : draw(0, 9000),
                         draw(0, 1) ? Window::kUnbounded : draw(0, 50), draw(0, 3) ? 0 : 3000};
  BatchLayout const layout = {1, group, {queries, group}, {sequence.k.len, 1}};
  Schedule const schedule = {.tile_rows = 64,
                             .interleaved_heads = FastDivmod::of(draw(0, 1) ? group : 1)};
  bool const is_batch_invariant = draw(0, 1);
  int const tile_keys = 16 * draw(2, 8);
  SplitKv const split_kv = {.is_batch_invariant = is_batch_invariant,
                            .tile_keys = FastDivmod::of(tile_keys),
                            .segments = KeySegments(tile_keys, is_batch_invariant),
                            .concurrent_ctas = draw(1, 200),
                            .max_splits = draw(2, 99)};
  SequenceLoad const load = split_kv.load_of(layout, window, schedule, sequence);
  BatchLoad const whole = split_kv.load_with(load, SplitKv::kNoSplit);
  int const length = split_kv.candidate(draw(0, SplitKv::kCandidates - 1), whole);
  SplitWorkTile work = {{sequence, 0, draw(0, schedule.tiles(sequence) - 1)},
                        split_kv.splits_of(load, length)};
  CHECK(work.splits >= 1 && (split_kv.is_batch_invariant || work.splits <= split_kv.max_splits));

  Mask const mask(window, sequence);
  Range const rows = schedule.queries_in(work.tile * schedule.tile_rows, schedule.tile_rows);
  Range const visible = mask.key_tiles(rows.begin, rows.size(), tile_keys).visible;
  int next = visible.begin;
  for (work.split = 0; work.split < work.splits; ++work.split) {
    Range const tiles = split_kv.tiles_of(mask, work, visible);
    if (tiles.empty()) continue;
    CHECK(std::exchange(next, tiles.end) == tiles.begin);
    bool const is_one_segment = split_kv.segments.begin_at(tiles.end - 1) <= tiles.begin;
    CHECK(is_one_segment || !split_kv.is_batch_invariant || work.splits == 1);
  }
  CHECK(next == visible.begin + visible.size());
}

void a_mixed_batch_leaves_whole_clusters_and_most_sms_to_prefill() {
  auto const time = [] { return draw(0, 3) ? std::ldexp(float(draw(1, 9)), draw(0, 80)) : 0.f; };
  PrefillDecodeSplit const times = {time(), time()};
  int const ctas = draw(1, 200);
  int const for_decode = times.sms_for_decode(ctas, draw(0, 3000));
  CHECK(0 <= for_decode && for_decode % 2 == 0 && 3 * for_decode <= ctas);
  CHECK(times.decode > 0.f || for_decode == 0);
}

// Runs through work tiles of random lengths, with a score far above the row max every `period` KV
// tiles. Returns how many of the last 100 tiles searched for the row max.
int searches_with_a_miss_every(int period) {
  Speculation speculation;
  int searches = 0;
  for (int step = 0, tile = 0; step < 300; ++step) {
    if (tile == 0) {
      tile = draw(1, 50);
      speculation.start_work_tile(0, tile - 1);
    }
    --tile;
    searches += step >= 200 && speculation.searches(tile);
    if (step % period == 0) speculation.note_miss(tile);
  }
  return searches;
}

void only_frequent_misses_end_speculation() {
  CHECK(searches_with_a_miss_every(draw(1, 8)) == 100);
  CHECK(searches_with_a_miss_every(draw(17, 200)) == 0);

  Speculation behind_sinks;
  for (int item = 0; item < 5; ++item) {
    int const tiles = draw(2, 50);
    behind_sinks.start_work_tile(0, tiles - 1);
    CHECK(!behind_sinks.searches(draw(1, tiles - 1)) && behind_sinks.searches(0) == (item > 0));
    behind_sinks.note_miss_or_sink(0);
  }
}

// A list with random tiles, and the steps that it stands for when `passes` heads share it.
struct ListCase {
  int listed_heads = draw(1, 3);
  int passes = listed_heads > 1 ? 1 : draw(1, 3);
  std::vector<TileGroup> groups;
  std::vector<std::array<int, 5>> steps;  // head, tile, seen by each half, partial

  ListCase() {
    int const one_in = draw(1, 60);
    for (int head = 0; head < listed_heads; ++head) {
      for (int nth = draw(0, 3); nth >= 0; --nth) {
        TileGroup group = {.place = uint32_t(nth << TileGroup::kHeadBits | head)};
        for (int bit = 0; bit < TileGroup::kTiles; ++bit) {
          if (draw(1, one_in) > 1) continue;
          uint32_t const halves = draw(1, 3), partial = draw(0, 1);
          group.seen[0] |= halves % 2 << bit;
          group.seen[1] |= halves / 2 << bit;
          group.partial |= partial << bit;
          steps.push_back(
              {head, 32 * nth + 31 - bit, int(halves % 2), int(halves / 2), int(partial)});
        }
        if (group.tiles()) groups.push_back(group);
      }
    }
    groups.push_back({.place = uint32_t(groups.size())});
    for (size_t nth = 0, each = steps.size(); nth < (passes - 1) * each; ++nth) {
      auto step = steps[nth];
      ++step[0];
      steps.push_back(step);
    }
  }
};

void the_splits_of_a_listed_loop_take_each_step_once() {
  ListCase c;
  int steps_per_pass = c.steps.size() / c.passes;
  TileLists const lists = {.groups = c.groups.data(),
                           .steps = &steps_per_pass,
                           .batches = 1,
                           .heads = 1,
                           .tiles = 1,
                           .listed_heads = c.listed_heads};
  int const group = c.listed_heads * c.passes, kv_head = draw(0, 2), splits = draw(1, 5);
  std::vector<std::array<int, 5>> visited;
  for (int split = 0; split < splits; ++split) {
    for (ListedLoop at(lists, {{}, kv_head, 0, split}, group, splits); !at.done(); at.advance()) {
      TileStep const step = at.step();
      visited.push_back({at.head() - kv_head * group, at.q_tile(), step.is_seen[0], step.is_seen[1],
                         step.is_partial});
    }
  }
  CHECK(visited == c.steps);
}

// A batch for the backward pass of wide heads, with rounds small enough that it takes several.
struct RoundsCase {
  static constexpr int kTile = wide_backward::kTileRows;
  static int length() { return draw(0, 1) ? draw(0, 2 * kTile) : draw(0, 7 * kTile); }
  static int bound() { return draw(0, 1) ? Window::kUnbounded : draw(0, 3 * kTile); }

  Window window = {bound(), bound(), draw(0, 3) == 0 ? draw(1, 3 * kTile) : 0};
  BatchLayout layout = {draw(0, 4), draw(0, 3), {length()}, {length(), draw(1, 3)}};
  struct {
    WorkQueue queue = {{.extents_are_valid = 1}};
    QueuedSequence entries[4];
  } memory;
  Schedule schedule = {.varlen = draw(0, 1) == 1, .queue = &memory.queue};
  wide_backward::RoundLimits limits = {draw(1, 6), draw(1, 6)};
  int head_dims[2] = {draw(1, 512), draw(1, 512)};

  RoundsCase() {
    limits.slots = limits.q_tiles * limits.kv_tiles * draw(1, 4);
    for (int b = 0; b < layout.batch; ++b) {
      memory.entries[b].sequence = {b,
                                    {0, schedule.varlen ? length() : layout.q.rows},
                                    {0, schedule.varlen ? length() : layout.k.rows}};
    }
  }

  using Place = std::array<int, 4>;
  static Place place_of(wide_backward::ScoreTile const& tile) {
    return {tile.sequence.batch, tile.head, tile.q_tile, tile.kv_tile};
  }
};

// Each slot is a term of every column of the three gradients, and no two work tiles share a sum.
void check_gradient_tiles(RoundsCase const& c, wide_backward::Rounds const& rounds,
                          wide_backward::Round const& round) {
  using namespace wide_backward;
  std::set<std::array<int, 5>> sums;
  std::vector<std::array<int, 3>> cols(round.slots());
  for (int index = 0; index < rounds.gradient_tiles(round); ++index) {
    GradientTile const tile = rounds.gradient_tile(round, index);
    auto const sum_of = [&](ScoreTile const& term) -> std::array<int, 5> {
      bool const is_dq = tile.of == Gradient::dq;
      return {int(tile.of), tile.first_col, term.sequence.batch, is_dq ? term.head : term.kv_head,
              is_dq ? term.q_tile : term.kv_tile};
    };
    CHECK(tile.terms <= kMaxTerms && sums.insert(sum_of(tile.first_term)).second);
    for (int nth = 0; nth < tile.terms; ++nth) {
      ScoreTile const term = tile.term(nth);
      CHECK(c.place_of(term) == c.place_of(rounds.score_tile(round, term.slot)));
      CHECK(sum_of(term) == sum_of(tile.first_term) && term.kv_head == term.head / c.layout.group);
      cols.at(term.slot)[int(tile.of)] +=
          min(c.head_dims[tile.of == Gradient::dv] - tile.first_col, kGradientCols);
    }
  }
  for (auto const [dq, dk, dv] : cols) {
    CHECK(dq == c.head_dims[0] && dk == c.head_dims[0] && dv == c.head_dims[1]);
  }
}

void rounds_hold_each_visible_tile_once() {
  RoundsCase const c;
  wide_backward::Rounds const rounds(c.layout, c.window, c.schedule, c.limits, c.head_dims[0],
                                     c.head_dims[1]);
  std::set<RoundsCase::Place> held;
  rounds.for_each([&](wide_backward::Round const& round) {
    CHECK(0 < round.slots() && round.slots() <= c.limits.slots);
    for (int slot = 0; slot < round.slots(); ++slot) {
      CHECK(held.insert(c.place_of(rounds.score_tile(round, slot))).second);
    }
    check_gradient_tiles(c, rounds, round);
  });
  for (int b = 0; b < c.layout.batch && c.layout.group > 0; ++b) {
    Sequence const& sequence = c.memory.entries[b].sequence;
    for (int query = 0; query < sequence.q.len; ++query) {
      Range const keys = Mask(c.window, sequence).keys_of(query);
      int const head = draw(0, c.layout.group * c.layout.k.heads - 1);
      if (keys.empty()) continue;
      for (int key : {keys.begin, draw(keys.begin, keys.end - 1), keys.end - 1}) {
        CHECK(held.contains({b, head, query / c.kTile, key / c.kTile}));
      }
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
#define PROPERTY(name) {#name, name}
  std::map<std::string, void (*)()> const properties = {
      PROPERTY(rows_match_the_definition),
      PROPERTY(tiles_are_skipped_and_masked_exactly),
      PROPERTY(cache_masks_match_the_definition),
      PROPERTY(longest_sequences_do_not_overflow),
      PROPERTY(backward_steps_come_once_and_know_their_mask),
      PROPERTY(the_splits_of_a_listed_loop_take_each_step_once),
      PROPERTY(dq_writers_rank_in_the_order_of_the_work_tiles),
      PROPERTY(fully_masked_rows_see_no_key),
      PROPERTY(schedules_hold_each_work_tile_once),
      PROPERTY(waves_count_from_the_start_of_a_set),
      PROPERTY(clusters_read_the_same_keys),
      PROPERTY(varlen_sequences_share_no_slab),
      PROPERTY(rounds_hold_each_visible_tile_once),
      PROPERTY(divisors_divide),
      PROPERTY(segments_cover_the_keys_in_order),
      PROPERTY(prefill_splits_hold_each_visible_tile_once),
      PROPERTY(only_frequent_misses_end_speculation),
      PROPERTY(a_mixed_batch_leaves_whole_clusters_and_most_sms_to_prefill),
      PROPERTY(decode_splits_hold_each_visible_score_once)};
  for (trial = 0; trial < 2000; ++trial) properties.at(argc > 1 ? argv[1] : "")();
  std::printf("%ld\n", checks);
}
