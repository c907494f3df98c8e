// Split-KV in the prefill and FP8 kernels: a sequence whose work tiles are too few or too long to
// balance the GPU has each of them cut along the keys. Every split is a work tile of its own, and
// leaves a partial result in the workspace. auxiliary/combine_splits.cu then combines those.
//
//   whole   SM 0 | a0                              |     split   SM 0 | a0.0     | b0 |
//           SM 1 | a1                              |             SM 1 | a0.1     | b1 |
//           SM 2 | b0 |                                          SM 2 | a0.2     |
//           SM 3 | b1 |                                          ...
//
// One number, the split length, decides for the whole batch: a sequence whose main loops have more
// steps than that is split. It is chosen by a cost model, from a few candidates. The host does that
// for a dense batch, and the prepare kernel for a varlen one, whose lengths only it can see.
#pragma once

#include <bit>
#include <cmath>

#include "common/problem/mask.h"
#include "common/schedule/tile_scheduler.h"

namespace fae {

// A prefill kernel restarts its online softmax at fixed KV tiles, and combines the results of these
// segments as those of splits are combined (attention/split_rows.cuh). Usually a segment is as long
// as accuracy allows (attention/promotion.cuh).
//
// Under batch_invariant the segments are short, and are the only splits. A row then has the same
// bits whether its keys were split or not. The length doubles after every eight, so that a long
// sequence neither restarts often nor has many partial results.
class KeySegments {
 public:
  static constexpr int kShortestKeys = 1024;
  static constexpr int kLongestKeys = 16384;

  KeySegments() = default;
  FAE_PORTABLE KeySegments(int tile_keys, bool are_short)
      : max_log2_(floor_log2(kLongestKeys / tile_keys)),
        min_log2_(are_short ? floor_log2(kShortestKeys / tile_keys) : max_log2_) {}

  // These three are of the segment that holds this KV tile.
  FAE_PORTABLE int length_at(int tile) const { return 1 << length_log2(tile); }
  FAE_PORTABLE int begin_at(int tile) const { return tile & -length_at(tile); }
  FAE_PORTABLE int index_at(int tile) const {
    return (tile >> length_log2(tile)) + kPerLength * (length_log2(tile) - min_log2_);
  }

  FAE_PORTABLE Range tiles_of(int index) const { return {begin_of(index), begin_of(index + 1)}; }

 private:
  static constexpr int kPerLength = 8;

  FAE_PORTABLE int length_log2(int tile) const {
    return clamp(floor_log2(floor_div(tile, kPerLength) | 1), min_log2_, max_log2_);
  }
  FAE_PORTABLE int begin_of(int index) const {
    int const doublings = clamp(floor_div(index, kPerLength) - 1, 0, max_log2_ - min_log2_);
    return (index - kPerLength * doublings) << (min_log2_ + doublings);
  }

  int max_log2_;
  int min_log2_;
};

// What the cost model knows of a sequence. Lengths are in steps of the main loop.
struct SequenceLoad {
  float work_tiles;  // before splitting
  int rows;          // queries times heads
  int longest;       // of its work tiles
  int mean;
  int segments;        // that hold its keys
  int segment_length;  // of the last of those
};

// The work tiles of a batch, with some choice of splits. Times are in steps of the main loop.
struct BatchLoad {
  float work_tiles = 0.f;
  float added_work_tiles = 0.f;  // by splitting
  float partial_rows = 0.f;
  float total_time = 0.f;
  float longest_time = 0.f;

  FAE_PORTABLE void add(BatchLoad const& other, float copies = 1.f) {
    work_tiles += copies * other.work_tiles;
    added_work_tiles += copies * other.added_work_tiles;
    partial_rows += copies * other.partial_rows;
    total_time += copies * other.total_time;
    longest_time = fmaxf(longest_time, copies > 0.f ? other.longest_time : 0.f);
  }
};

struct SplitKv {
  static constexpr int kNoSplit = kMaxRows;  // as a split length
  static constexpr int kCandidates = 32;     // the first of which is kNoSplit
  static constexpr int kMinLength = 2;

  bool is_batch_invariant;
  FastDivmod tile_keys;
  KeySegments segments;
  int concurrent_ctas;   // on the whole GPU
  float work_tile_time;  // to start and end one, in steps
  // Bounds, which the grid and the workspace were planned for.
  int max_splits;  // of a work tile. Below 2 there is no splitting.
  int max_added_work_tiles;
  int max_partial_rows;

  FAE_PORTABLE bool is_on() const { return max_splits > 1; }

  FAE_PORTABLE SequenceLoad load_of(BatchLayout const& layout, Window window,
                                    Schedule const& schedule, Sequence const& sequence) const {
    if (sequence.q.len == 0) return {};
    Mask const mask(window, sequence);
    auto const steps_of = [&](int query) {
      return max(tiles_before(mask.keys_of(query).size()), 1);
    };
    int const mean = steps_of(sequence.q.len / 2);
    SequenceLoad load = {.work_tiles = float(schedule.tiles(sequence)) *
                                       (schedule.heads(layout) << schedule.cluster_log2()),
                         .rows = int(fminf(float(sequence.q.len) * layout.q.heads, kMaxRows)),
                         .longest = max(mean, steps_of(sequence.q.len - 1)),
                         .mean = mean};
    if (is_batch_invariant) {
      Range const tiles = all_tiles(mask, sequence);
      load.segments = segments.index_at(tiles.end - 1) + 1 - segments.index_at(tiles.begin);
      load.segment_length = segments.length_at(tiles.end - 1);
    }
    return load;
  }

  FAE_PORTABLE int splits_of(SequenceLoad const& sequence, int length) const {
    int const splits = is_batch_invariant
                           ? sequence.segments
                           : min(rough_ceil_div(sequence.longest, length), max_splits);
    return sequence.longest <= length ? 1 : splits;
  }

  // The KV tiles of a split, out of the `tiles` of its whole work tile. There may be none.
  FAE_PORTABLE Range tiles_of(Mask const& mask, SplitWorkTile const& work, Range tiles) const {
    if (work.splits == 1) return tiles;
    if (is_batch_invariant) {
      int const first = segments.index_at(all_tiles(mask, work.sequence).begin);
      return segments.tiles_of(first + work.split).clamped(tiles);
    }
    int const each = floor_div(tiles.size(), work.splits);
    int const longer = tiles.size() - each * work.splits;
    auto const begin_of = [&](int split) { return split * each + min(split, longer); };
    return Range{begin_of(work.split), begin_of(work.split + 1)}.shifted(tiles.begin);
  }

  // The cost model.

  FAE_PORTABLE BatchLoad load_with(SequenceLoad const& sequence, int length) const {
    int const splits = splits_of(sequence, length);
    int const steps = splits > 1 && is_batch_invariant
                          ? min(sequence.longest, sequence.segment_length)
                          : rough_ceil_div(sequence.longest, splits);
    float const overhead = work_tile_time + (splits > 1 ? kPartialTime : 0.f);
    return {.work_tiles = sequence.work_tiles * splits,
            .added_work_tiles = sequence.work_tiles * (splits - 1),
            .partial_rows = splits > 1 ? float(sequence.rows) * splits : 0.f,
            .total_time = sequence.work_tiles * (sequence.mean + splits * overhead),
            .longest_time = steps + overhead};
  }

  // Infinite if the batch exceeds the bounds.
  FAE_PORTABLE float time_of(BatchLoad const& batch) const {
    if (batch.added_work_tiles > max_added_work_tiles || batch.partial_rows > max_partial_rows)
      return kInfinity;
    float const mean = batch.total_time / fmaxf(batch.work_tiles, 1.f);
    float const waves = batch.work_tiles / concurrent_ctas;
    // Equal work tiles run in whole waves. Unequal ones run longest first, and end close together.
    bool const are_equal = batch.longest_time <= 1.2f * mean;
    float const busy = mean * (are_equal ? ceilf(waves - 1e-4f) : waves + 0.25f);
    float const combine = kCombineTime + kCombineTimePerRow * batch.partial_rows;
    return fmaxf(busy, batch.longest_time) + (batch.partial_rows > 0.f ? combine : 0.f);
  }

  // Whether it is worth trying the candidates on a batch of whole work tiles.
  FAE_PORTABLE bool may_pay(BatchLoad const& whole) const {
    float const ideal = fmaxf(whole.total_time / concurrent_ctas, kMinLength) + kCombineTime;
    return is_on() && ideal < kWorthwhile * time_of(whole);
  }

  // The lengths that just fill one to four waves, and each of those a little longer.
  FAE_PORTABLE int candidate(int nth, BatchLoad const& whole) const {
    int const waves = 1 + nth / 8, slack = 7 - nth % 8;
    float const filling = fmaxf(whole.total_time / (concurrent_ctas * waves), kMinLength);
    float const length = ceilf(filling * (1.f + slack * slack / 48.f));
    return nth == 0 || length >= kNoSplit ? kNoSplit : int(length);
  }

  // The candidate with the lowest score wins, or the first of several.
  FAE_PORTABLE float score(BatchLoad const& batch) const {
    return time_of(batch) * (batch.partial_rows > 0.f ? 1.f : kWorthwhile);
  }

 private:
  // A step takes about 1.5 us at head sizes 128 and 256 (H200).
  static constexpr float kPartialTime = 0.5f;  // to store a partial result
  static constexpr float kCombineTime = 2.5f;
  static constexpr float kCombineTimePerRow = 1.f / 7000;
  static constexpr float kWorthwhile = 0.95f;  // splitting must beat this part of the time

  // The GPU divides floats in a tenth of the time, and an estimate needs no more.
  static FAE_PORTABLE int rough_ceil_div(int x, int y) { return int((x - 0.5f) / y) + 1; }

  FAE_PORTABLE int tiles_before(int key) const {
    return tile_keys.quotient(key + tile_keys.value - 1);
  }

  FAE_PORTABLE Range all_tiles(Mask const& mask, Sequence const& sequence) const {
    Range const keys = mask.visible_keys(0, sequence.q.len);
    int const begin = tile_keys.quotient(keys.begin);
    return {begin, max(tiles_before(keys.end), begin + 1)};
  }
};

// How the combine kernel divides a sequence's rows into tasks, each for one warp. A team of lanes
// takes four columns of a row, and its members read different splits.
struct CombineTasks {
  static constexpr int kLoadsAtOnce = 8;  // of each lane, whose time goes to waiting for L2

  int chunks_log2;  // a row counts as 2 to this power chunks of four columns
  int teams_log2;   // in a warp

  // Batch invariance fixes the order of the sums, so a team then has one member. Otherwise a warp
  // has at least two teams, so that it reads whole 32-byte sectors.
  FAE_PORTABLE CombineTasks(SplitKv const& split_kv, int splits, int cols)
      : chunks_log2(ceil_log2(cols / 4)),
        teams_log2(split_kv.is_batch_invariant
                       ? 5
                       : max(5 - ceil_log2(ceil_div(splits, kLoadsAtOnce)), 1)) {}

  FAE_PORTABLE int count(int rows) const { return ceil_div(rows << chunks_log2, 1 << teams_log2); }
};

}  // namespace fae
