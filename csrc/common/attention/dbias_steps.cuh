// The steps of a dbias CTA's main loop: those terms of its tiles in which the masks keep a score.
#pragma once

#include "common/params/backward.h"
#include "common/ptx/workarounds.cuh"

namespace fae::dbias {

// A batch with a bias is dense. Saying so saves each step the tests for cu_seqlens, and without
// seqused all others too.
FAE_DEVICE Sequence sequence_of(BackwardParams const& params, int batch) {
  BatchLayout const& layout = params.layout;
  if (!params.schedule.varlen) return {batch, {0, layout.q.rows}, {0, layout.k.rows}};
  __builtin_assume(!layout.q.cu_seqlens.data && !layout.k.cu_seqlens.data);
  Sequence const sequence = layout.sequence(batch);
  return {batch, {0, sequence.q.len}, {0, sequence.k.len}};
}

struct Step {
  static constexpr int kEnd = -1;

  int tile;  // the tile of dbias that it adds to, or kEnd after the last step
  TileIndex scores;
  bool needs_mask;

  FAE_DEVICE bool exists() const { return tile != kEnd; }
};

// Every warp has a copy. Its lanes classify 32 terms at once, which hides the latency of the loads
// from the mask and passes quickly over empty tiles.
template <int kTileQ, int kTileKv>
class Steps {
 public:
  FAE_DEVICE Steps(BackwardParams const& params, Range tiles, int split)
      : params_(params), first_tile_(tiles.begin) {
    DbiasSchedule const& schedule = params.dbias.schedule;
    int const begin = split * schedule.terms_per_split;
    first_ = begin - 32;
    end_ = tiles.size() * min(begin + schedule.terms_per_split, schedule.terms);
  }

  FAE_DEVICE Step next() {
    while (unvisited_ == 0) {
      first_ += 32;
      if (first_ >= end_) return {.tile = Step::kEnd};
      int const index = first_ + lane_index();
      own_ = at(index);
      Coverage const kept = index < end_ ? coverage(own_.scores) : Coverage{};
      unvisited_ = __ballot_sync(kWholeWarp, kept.any);
      full_ = __ballot_sync(kWholeWarp, kept.all);
    }
    int const lane = count_ones(~unvisited_ & (unvisited_ - 1));
    unvisited_ &= unvisited_ - 1;
    auto const of_lane = [&](int value) { return __shfl_sync(kWholeWarp, value, lane); };
    auto const [batch, head, q_tile, kv_tile] = own_.scores;
    return {of_lane(own_.tile),
            {of_lane(batch), of_lane(head), of_lane(q_tile), of_lane(kv_tile)},
            !(full_ >> lane & 1)};
  }

 private:
  FAE_DEVICE Step at(int index) const {
    DbiasSchedule const& schedule = params_.dbias.schedule;
    int const nth_tile = schedule.tile_terms.quotient(index);
    int const term = index - nth_tile * schedule.tile_terms.value;
    int const tile = first_tile_ + nth_tile;
    return {tile, schedule.term(schedule.tile(tile), term)};
  }

  // Rows past the sequence's end count as hidden, since they would add to the sums.
  FAE_DEVICE Coverage coverage(TileIndex tile) const {
    Sequence const sequence = sequence_of(params_, tile.batch);
    Range const rows = Range{0, kTileQ}.shifted(tile.q_tile * kTileQ).clamped({0, sequence.q.len});
    Range const cols =
        Range{0, kTileKv}.shifted(tile.kv_tile * kTileKv).clamped({0, sequence.k.len});
    if (rows.empty()) return {};
    TileRanges const band = Mask(params_.window, sequence).key_tiles(rows.begin, kTileQ, kTileKv);
    if (!band.visible.contains(tile.kv_tile)) return {};
    Coverage const kept = params_.block_mask.coverage(tile.batch, tile.head, rows, cols);
    return {kept.any, kept.all && !band.needs_mask(tile.kv_tile) && rows.size() == kTileQ};
  }

  BackwardParams const& params_;
  int first_tile_;
  // The terms of the CTA's tiles are numbered consecutively. The words have one bit for each of the
  // 32 terms from `first_` on.
  int first_;
  int end_;
  uint32_t unvisited_ = 0;
  uint32_t full_ = 0;
  Step own_ = {};  // the one of those terms that this lane has classified
};

}  // namespace fae::dbias
