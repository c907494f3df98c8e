// The backward kernel's copying warps: two bring tiles in, and two take the gradients out.
#pragma once

#include "sm90/backward_block.cuh"

namespace fae::sm90 {

template <class Row>
struct BackwardCopy {
  using Block = BackwardBlock<Row>;

  BackwardParams const& params;
  typename Block::Maps const& maps;
  typename Block::Shared& shared;

  // This warp runs furthest ahead, so it claims the items.
  FAE_DEVICE void load_queries() const {
    maps.q.prefetch_descriptor();
    maps.dout.prefetch_descriptor();
    ItemLeader items(shared.feed);
    Cursor q_ring(shared.q_ring);
    Cursor dout_ring(shared.dout_ring);
    while (items.next(params)) {
      Sequence const& sequence = items.current().work.sequence;
      for (BackwardWalk walk = items.current().walk; !walk.done(); walk.advance()) {
        TileRows const rows = {sequence.batch, sequence.q, walk.head(),
                               walk.q_tile() * Row::kTileQ};
        auto const stats =
            RowStats<Row::kTileQ>::fetch(params, sequence, rows.head, rows.first_row);
        int const stage = q_ring.wait_empty();
        maps.q.load(shared.q[stage], q_ring.full(), rows);
        dout_ring.wait_empty();
        maps.dout.load(shared.dout[stage], dout_ring.full(), rows);
        dout_ring.advance();
        shared.stats[stage].store(stats);
        q_ring.publish();
      }
    }
  }

  FAE_DEVICE void load_keys() const {
    maps.k.prefetch_descriptor();
    maps.v.prefetch_descriptor();
    Cursor k_ring(shared.k_ring);
    Cursor v_ring(shared.v_ring);
    for (ItemFollower items(shared.feed); items.next(); items.release_current()) {
      if (items.current().walk.done()) continue;
      Work const& work = items.current().work;
      TileRows const rows = {work.sequence.batch, work.sequence.k, work.head,
                             work.tile * Row::kTileKv};
      // A single buffer comes free only just before it is needed.
      if (Row::kKStages == 1) maps.k.prefetch(rows);
      if (Row::kVStages == 1) maps.v.prefetch(rows);
      auto const load = [&](auto const& map, auto* stages, auto& ring) {
        int const stage = ring.wait_empty();
        map.load(stages[stage], ring.full(), rows, Reuse::EVICT_FIRST);
        ring.advance();
      };
      // In the order in which their buffers come free.
      if (Row::kKStages > Row::kVStages) load(maps.k, shared.k, k_ring);
      load(maps.v, shared.v, v_ring);
      if (Row::kKStages <= Row::kVStages) load(maps.k, shared.k, k_ring);
    }
  }

  // Takes one math group's results to global memory.
  FAE_DEVICE void store_gradients(int group) const {
    Cursor ring(shared.out_ring[group]);
    for (ItemFollower items(shared.feed); items.next(); items.release_current()) {
      Work const& work = items.current().work;
      for (BackwardWalk walk = items.current().walk; !walk.done(); walk.advance()) {
        add_dq(work, walk, group, ring);
      }
      if constexpr (Block::kHasOutbox) {
        if (params.schedule.splits > 1) continue;
        auto const store = [&](auto const& map, auto member, Corner corner) {
          int const stage = ring.wait_full();
          fence_async_proxy();
          map.store(shared.outbox[stage][group].*member,
                    {work.sequence.batch, work.sequence.k, work.head,
                     work.tile * Row::kTileKv + corner.row},
                    corner.col);
          wait_bulk_reads();
          ring.release();
        };
        store(maps.dv, &Block::Outbox::dv, Block::DvShare::of_group(group));
        store(maps.dk, &Block::Outbox::dk, Block::DkShare::of_group(group));
      }
    }
    wait_bulk_writes();
  }

 private:
  FAE_DEVICE void add_dq(Work const& work, BackwardWalk const& walk, int group,
                         Cursor<Block::kOutStages>& ring) const {
    int const first_row = walk.q_tile() * Row::kTileQ;
    int const rows = work.sequence.q.len - first_row;
    int const slab = params.dq_acc.first_slab(work.sequence.batch, work.sequence.q.start) +
                     div_down(first_row, Accumulator::kSlabRows);
    float* const tile = params.dq_acc.slab(walk.head(), slab);
    int* const turns = params.turns_of(walk.head(), slab) + group;
    bool const in_fixed_order = params.dq_order == DqOrder::fixed;
    bool is_first = false;
    if (params.dq_order != DqOrder::any) {
      Mask const mask(params.window, work.sequence);
      int const turn = dq_turn(mask, walk.q_tile(), work.tile, Row::kTileQ, Row::kTileKv);
      is_first = turn == 0;
      if (!is_first) {
        wait_for_turn(turns, in_fixed_order ? turn : 1);
        fence_bulk_copies();
      }
    }

    int const stage = ring.wait_full();
    fence_async_proxy();
#pragma unroll
    for (int nth = 0; nth < kGroupWarps; ++nth) {
      Corner const corner = Block::DqShare::of_warp(group * kGroupWarps + nth);
      // Slabs past the sequence's end belong to the next one.
      if (corner.row < rows && is_elected_lane()) {
        start_bulk_write(is_first ? BulkWrite::store : BulkWrite::add,
                         tile + corner.row * Row::kHeadDim + corner.col * Accumulator::kSlabRows,
                         shared.dq_slab(stage, group, nth), Block::kSlabFloats);
      }
      if (nth % 2 == 1) commit_bulk_copies();
    }
    if constexpr (!Block::kHasOutbox) {
      wait_bulk_reads<1>();
      arrive_as_warp(shared.q_ring.empty[stage]);
    }
    wait_bulk_reads();
    if constexpr (!Block::kHasOutbox) arrive_as_warp(shared.dout_ring.empty[stage]);
    ring.release();

    if (is_first || in_fixed_order) {
      wait_bulk_writes();
      fence_bulk_copies();
      if (is_elected_lane()) end_turn(turns);
    }
    __syncwarp();
  }
};

}  // namespace fae::sm90
