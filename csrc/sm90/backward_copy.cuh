// The backward kernel's copying warps: two bring tiles in, and two take dQ out.
#pragma once

#include "sm90/backward_block.cuh"

namespace fae::sm90 {

template <class Row>
struct BackwardCopy {
  using Block = BackwardBlock<Row>;

  BackwardParams const& params;
  typename Block::Loaders const& loaders;
  typename Block::Shared& shared;

  // This warp runs furthest ahead, so it claims the items.
  FAE_DEVICE void load_queries() const {
    loaders.q.prefetch_descriptor();
    loaders.dout.prefetch_descriptor();
    ItemLeader items(shared.feed);
    Cursor ring(shared.q_ring);
    while (items.next(params)) {
      Sequence const& sequence = items.current().work.sequence;
      for (BackwardWalk walk = items.current().walk; !walk.done(); walk.advance()) {
        RowsToLoad const rows = {sequence.batch, sequence.q, walk.head(),
                                 walk.q_tile() * Row::kTileQ};
        auto const stats =
            RowStats<Row::kTileQ>::fetch(params, sequence, rows.head, rows.first_row);
        int const stage = ring.wait_empty();
        loaders.q.load(shared.q[stage], ring.full(), rows);
        loaders.dout.load(shared.dout[stage], ring.full(), rows);
        shared.stats[stage].store(stats);
        ring.publish();
      }
    }
  }

  FAE_DEVICE void load_keys() const {
    loaders.k.prefetch_descriptor();
    loaders.v.prefetch_descriptor();
    Cursor k_ring(shared.k_ring);
    Cursor v_ring(shared.v_ring);
    for (ItemFollower items(shared.feed); items.next(); items.release_current()) {
      if (items.current().walk.done()) continue;
      Work const& work = items.current().work;
      RowsToLoad const rows = {work.sequence.batch, work.sequence.k, work.head,
                               work.tile * Row::kTileKv};
      // A single buffer comes free only just before it is needed.
      if (Row::kKStages == 1) loaders.k.prefetch(rows);
      if (Row::kVStages == 1) loaders.v.prefetch(rows);
      auto const load = [&](auto const& loader, auto* stages, auto& ring) {
        int const stage = ring.wait_empty();
        loader.load(stages[stage], ring.full(), rows, Reuse::EVICT_FIRST);
        ring.advance();
      };
      // In the order in which their buffers come free.
      if (Row::kKStages > Row::kVStages) load(loaders.k, shared.k, k_ring);
      load(loaders.v, shared.v, v_ring);
      if (Row::kKStages <= Row::kVStages) load(loaders.k, shared.k, k_ring);
    }
  }

  // Adds one math group's share of each step's dQ to the accumulator.
  FAE_DEVICE void add_dq(int group) const {
    Cursor ring(shared.dq_ring[group]);
    for (ItemFollower items(shared.feed); items.next(); items.release_current()) {
      Work const& work = items.current().work;
      for (BackwardWalk walk = items.current().walk; !walk.done(); walk.advance()) {
        int const first_row = walk.q_tile() * Row::kTileQ;
        int const slab = params.dq_acc.first_slab(work.sequence.batch, work.sequence.q.start) +
                         div_down(first_row, Accumulator::kSlabRows);
        int* const turns = params.dq_turns ? params.turns_of(walk.head(), slab) + group : nullptr;
        if (turns) {
          Mask const mask(params.window, work.sequence);
          wait_for_turn(turns, dq_turn(mask, walk.q_tile(), work.tile, Row::kTileQ, Row::kTileKv));
          fence_bulk_copies();
        }
        int const stage = ring.wait_full();
        if (is_elected_lane()) {
          start_adding(group, stage, params.dq_acc.slab(walk.head(), slab),
                       work.sequence.q.len - first_row);
        }
        wait_bulk_reads();
        ring.release();
        if constexpr (Block::kDqOverwrites) arrive_as_warp(shared.q_ring.empty[stage]);
        if (turns) {
          wait_bulk_writes();
          fence_bulk_copies();
          if (is_elected_lane()) end_turn(turns);
        }
        __syncwarp();
      }
    }
    wait_bulk_writes();
  }

 private:
  // Slabs past the sequence's `rows` belong to the next one.
  FAE_DEVICE void start_adding(int group, int stage, float* tile, int rows) const {
#pragma unroll
    for (int i = 0; i < kGroupWarps; ++i) {
      int const warp = group * kGroupWarps + i;
      Corner const corner = Block::DqShare::of_warp(warp);
      if (corner.row >= rows) break;
      start_bulk_add(tile + corner.row * Row::kHeadDim + corner.col * Accumulator::kSlabRows,
                     shared.dq_slab(warp, stage), Block::kSlabFloats);
    }
  }
};

}  // namespace fae::sm90
