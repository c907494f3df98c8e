// The producer warp of the Hopper backward kernel for wide heads. It is the `Cta` of RoundLoop: it
// tells the consumers of each work tile, and loads its operands.
#pragma once

#include "common/attention/wide_backward_work.cuh"
#include "kernels/sm90/wide_backward/config.cuh"

namespace fae::sm90::wide_backward {

class Producer {
 public:
  FAE_DEVICE Producer(BackwardParams const& params, Maps const& maps, SharedStorage& shared)
      : params_(params), maps_(maps), shared_(shared) {}

  FAE_DEVICE void run() {
    RoundLoop(params_, *this).run();
    announce({.kind = Work::end});
  }

  FAE_DEVICE LongCount fetch(LongCount* counter) const {
    LongCount index = 0;
    if (lane_index() == 0) index = atomicAdd(counter, 1);
    return __shfl_sync(kWholeWarp, index, 0);
  }

  FAE_DEVICE void wait(LongCount const* counter, LongCount count) const {
    semaphore_wait(counter, count);
    fence_bulk_copies();  // ordinary stores wrote the slots, and TMA reads them
    __syncwarp();
  }

  // The consumers have finished once they have released every stage of the work pipeline.
  FAE_DEVICE void release(LongCount* counter, int count) const {
    PipelineState drained = work_;
    for (int stage = 0; stage < kWorkStages; ++stage, drained.advance()) drained.wait_empty();
    if (lane_index() == 0) semaphore_release(counter, count);
    __syncwarp();
  }

  FAE_DEVICE void compute(ScoreTile const& tile, bool needs_mask) {
    announce({.kind = Work::scores, .score_tile = tile, .needs_mask = needs_mask});
    load_channels(maps_.k, maps_.q, tile);
    load_channels(maps_.v, maps_.dout, tile);
  }

  FAE_DEVICE void compute(GradientTile const& tile, VisibleTerms terms) {
    announce({.kind = Work::gradient,
              .gradient_tile = tile,
              .gradient_steps = terms.size() * kStepsPerTerm});
#pragma unroll 1
    for (; !terms.empty(); terms.pop()) {
      ScoreTile const term = tile.term(terms.front());
#pragma unroll 1
      for (int depth = 0; depth < kTileRows; depth += kStepDepth) {
        tile.of == Gradient::dq ? load_dq_step(tile, term, depth)
                                : load_dkv_step(tile, term, depth);
      }
    }
  }

 private:
  FAE_DEVICE void announce(Work const& work) {
    int const stage = work_.wait_empty();
    if (lane_index() == 0) shared_.work[stage] = work;
    work_.publish();
  }

  // All steps of S' or of dP'.
  FAE_DEVICE void load_channels(TileMap<KMajorTile> const& of_keys,
                                TileMap<KMajorTile> const& of_queries, ScoreTile const& tile) {
#pragma unroll 1
    for (int col = 0; col < of_keys.rows.cols; col += kStepDepth) {
      Stage& stage = shared_.stages[operands_.wait_empty()];
      load(of_keys, stage.a, keys_of(tile), col);
      load(of_queries, stage.b, queries_of(tile), col);
      operands_.advance();
    }
  }

  FAE_DEVICE void load_dq_step(GradientTile const& tile, ScoreTile const& term, int first_key) {
    Stage& stage = shared_.stages[operands_.wait_empty()];
    load(maps_.slots_transposed, stage.a_transposed, slot_of(term, SlotPart::dscores, first_key),
         0);
    load(maps_.k_channels, stage.b_channels, keys_of(term, first_key), tile.first_col);
    operands_.advance();
  }

  FAE_DEVICE void load_dkv_step(GradientTile const& tile, ScoreTile const& term, int first_query) {
    bool const is_dk = tile.of == Gradient::dk;
    Stage& stage = shared_.stages[operands_.wait_empty()];
    load(maps_.slots, stage.a, slot_of(term, is_dk ? SlotPart::dscores : SlotPart::probs),
         first_query);
    load(is_dk ? maps_.q_channels : maps_.dout_channels, stage.b_channels,
         queries_of(term, first_query), tile.first_col);
    operands_.advance();
  }

  template <class Tile>
  FAE_DEVICE void load(TileMap<Tile> const& map, Tile& to, TileRows from, int first_col) const {
    map.load(to, operands_.full(), from, CacheHint::EVICT_NORMAL, first_col);
  }

  // `first` counts from the start of the tile.
  static FAE_DEVICE TileRows keys_of(ScoreTile const& tile, int first = 0) {
    return {tile.sequence.batch, tile.sequence.k, tile.kv_head, tile.kv_tile * kTileRows + first};
  }
  static FAE_DEVICE TileRows queries_of(ScoreTile const& tile, int first = 0) {
    return {tile.sequence.batch, tile.sequence.q, tile.head, tile.q_tile * kTileRows + first};
  }
  static FAE_DEVICE TileRows slot_of(ScoreTile const& tile, SlotPart part, int first = 0) {
    return {tile.slot, {0, kTileRows}, int(part), first};
  }

  BackwardParams const& params_;
  Maps const& maps_;
  SharedStorage& shared_;
  PipelineState<kStages> operands_{shared_.operand_pipeline};
  PipelineState<kWorkStages> work_{shared_.work_pipeline};
};

}  // namespace fae::sm90::wide_backward
