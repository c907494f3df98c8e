// How the CTAs of a backward kernel for wide heads go through the rounds (schedule/rounds.h).
//
// The work tiles of all phases are numbered through, and persistent CTAs fetch them in order. A
// phase may start only when all earlier ones have finished: it reads the slots that the one before
// it wrote, or overwrites those that it read. So a semaphore counts the finished work tiles:
//
//   a CTA   fetch 3 | work | fetch 7 | work | fetch 9 | count 2 | wait for 8 | work | fetch ...
//           ----- a phase of work tiles 0 to 7 -----            ----- the next phase -----
//
// A CTA waits only for work tiles that running CTAs have fetched. Unlike a grid-wide barrier, this
// cannot hang when another stream keeps some CTAs from starting.
#pragma once

#include "common/attention/promotion.cuh"
#include "common/params/backward.h"
#include "common/ptx/sync.cuh"

namespace fae::wide_backward {

static_assert(kMaxTerms <= kSegmentTiles<kTileRows>, "the end of a round promotes the sums");

// Whether the masks keep any and all of a tile's scores. Both phases ask this, so no gradient reads
// a slot that was skipped. Queries past the sequence's end need no mask, since their P is 0.
FAE_DEVICE Coverage coverage_of(BackwardParams const& params, ScoreTile const& tile) {
  Sequence const& sequence = tile.sequence;
  auto const rows_of = [](int nth, Span span) {
    return Range{0, kTileRows}.shifted(nth * kTileRows).clamped({0, span.len});
  };
  Range const queries = rows_of(tile.q_tile, sequence.q), keys = rows_of(tile.kv_tile, sequence.k);
  if (queries.empty()) return {};
  TileRanges const band =
      Mask(params.window, sequence).key_tiles(queries.begin, kTileRows, kTileRows);
  if (!band.visible.contains(tile.kv_tile)) return {};
  Coverage const kept = params.block_mask.exact_coverage(sequence.batch, tile.head, queries, keys);
  return {kept.any, kept.all && !band.needs_mask(tile.kv_tile)};
}

// Those terms of a tile of a gradient that the masks keep, as a queue.
class VisibleTerms {
 public:
  // Called by a whole warp, whose lanes classify 32 terms at once.
  FAE_DEVICE VisibleTerms(BackwardParams const& params, GradientTile const& tile) {
    static_assert(kMaxTerms <= 8 * sizeof(bits_));
#pragma unroll 1
    for (int first = 0; first < tile.terms; first += 32) {
      int const nth = first + lane_index();
      bool const is_visible = nth < tile.terms && coverage_of(params, tile.term(nth)).any;
      bits_ |= uint64_t(__ballot_sync(kWholeWarp, is_visible)) << first;
    }
  }

  FAE_DEVICE bool empty() const { return bits_ == 0; }
  FAE_DEVICE int size() const { return __popcll(bits_); }
  FAE_DEVICE int front() const { return __popcll(~bits_ & (bits_ - 1)); }
  FAE_DEVICE void pop() { bits_ &= bits_ - 1; }

 private:
  uint64_t bits_ = 0;
};

// Called by whole warps. `Cta` has these members, which all of those warps call together:
//
//   fetch(counter)                 increments the counter once, and returns its old value
//   wait(counter, count)           waits on the semaphore, before the CTA's next loads
//   release(counter, count)        adds to it, after all that the CTA has been given to do
//   compute(tile, needs_mask)      a ScoreTile
//   compute(tile, visible_terms)   a GradientTile
template <class Cta>
class RoundLoop {
 public:
  FAE_DEVICE RoundLoop(BackwardParams const& params, Cta& cta)
      : params_(params), counters_(*params.rounds.counters), cta_(cta) {}

  FAE_DEVICE void run() {
    Rounds const rounds(params_.layout, params_.window, params_.schedule, params_.rounds.limits,
                        params_.q.cols, params_.v.cols);
    index_ = cta_.fetch(&counters_.fetched);
    rounds.for_each([&](Round const& round) {
      run_phase(round.slots(), [&](int nth) {
        ScoreTile const tile = rounds.score_tile(round, nth);
        if (Coverage const kept = coverage_of(params_, tile); kept.any)
          cta_.compute(tile, !kept.all);
      });
      run_phase(rounds.gradient_tiles(round), [&](int nth) {
        GradientTile const tile = rounds.gradient_tile(round, nth);
        if (VisibleTerms const terms(params_, tile); !terms.empty()) cta_.compute(tile, terms);
      });
    });
  }

 private:
  template <class Compute>
  FAE_DEVICE void run_phase(int work_tiles, Compute compute) {
    LongCount const begin = phase_end_;
    phase_end_ += work_tiles;
    if (index_ >= phase_end_) return;
    cta_.wait(&counters_.finished, begin);
    int taken = 0;
#pragma unroll 1
    for (; index_ < phase_end_; index_ = cta_.fetch(&counters_.fetched), ++taken) {
      compute(int(index_ - begin));
    }
    cta_.release(&counters_.finished, taken);
  }

  BackwardParams const& params_;
  RoundCounters& counters_;
  Cta& cta_;
  LongCount index_;  // of the work tile that was fetched last
  LongCount phase_end_ = 0;
};

// Must precede the kernel.
inline cudaError_t clear_sums(BackwardParams const& params, cudaStream_t stream) {
  return cudaMemsetAsync(params.rounds.counters, 0, params.rounds.cleared_bytes, stream);
}

}  // namespace fae::wide_backward
