// The warp of the backward kernel that takes one math group's dQ and dK to global memory.
#pragma once

#include "sm90/backward_block.cuh"

namespace fae::sm90 {

template <class Row>
struct BackwardOutbox {
  using Block = BackwardBlock<Row>;
  using Item = typename Block::Item;
  using OutRing = Cursor<Row::kOutStages>;

  BackwardParams const& params;
  typename Block::Maps const& maps;
  typename Block::Shared& shared;
  int group;

  FAE_DEVICE void run() const {
    OutRing ring(shared.out_ring[group]);
    Cursor added(shared.added_ring);
    for (ItemFollower items(shared.feed); items.next(); items.release_current()) {
      Item const item = items.current();  // in registers: this warp has no time to spare
      for (BackwardWalk walk = item.walk; !walk.done(); walk.advance()) {
        deliver_dq(item, walk, ring, added);
      }
      if (params.schedule.splits > 1) continue;
      TileRows const rows = item.keys(group * kGroupRows);
      int const stage = ring.wait_full();
      fence_async_proxy();
      maps.dk.store(shared.outbox[stage][group].dk, rows);
      wait_bulk_reads();
      ring.release();
    }
    wait_bulk_writes();
  }

 private:
  // A group's share of a step's dQ, in dq_acc.
  struct Sums {
    float* first;
    int rows;  // slabs past the sequence's end belong to the next one

    template <class Visit>
    FAE_DEVICE void for_each_slab(Visit visit) const {
      if (is_elected_lane()) {
#pragma unroll
        for (int nth = 0; nth < kGroupWarps; ++nth) {
          int const row = nth * Accumulator::kSlabRows;
          if (row < rows) visit(nth, first + row * Row::kHeadDim);
        }
      }
      __syncwarp();
    }
  };

  FAE_DEVICE void deliver_dq(Item const& item, BackwardWalk const& walk, OutRing& ring,
                             Cursor<Block::kAddedStages>& added) const {
    Corner const corner = Block::dq_corner(group);
    int const q_tile = walk.q_tile();
    int const slab = item.first_slab(params, q_tile);
    Sums const sums = {params.dq_acc.slab(walk.head(), slab) + corner.row * Row::kHeadDim +
                           corner.col * Accumulator::kSlabRows,
                       item.work.sequence.q.len - q_tile * Row::kTileQ - corner.row};
    bool const stores = item.dq_ends.stores(q_tile);
    if (int const before = item.turns_before(params, q_tile); before > 0) {
      wait_for_turn(params.turns_of(walk.head(), slab), before);
      fence_bulk_copies();
    }
    if (item.dq_ends.finishes(q_tile)) {
      if (!stores) fetch_sums(sums, ring.stage());
      store_finished(item.queries(walk, corner.row), ring);
      return;
    }
    add_to_sums(sums, stores, ring);
    if (item.dq_ends.is_awaited(params, q_tile)) {
      added.wait_empty();
      wait_bulk_writes();
      fence_bulk_copies();
      added.publish();
    }
    __syncwarp();
  }

  FAE_DEVICE void add_to_sums(Sums const& sums, bool stores, OutRing& ring) const {
    auto const& slabs = shared.outbox[ring.wait_full()][group].dq;
    fence_async_proxy();
    auto const write = [&](BulkWrite how) {
      sums.for_each_slab([&](int nth, float* sum) {
        start_bulk_write(how, sum, slabs[nth].sum, Block::kSlabFloats);
      });
    };
    stores ? write(BulkWrite::store) : write(BulkWrite::add);
    commit_bulk_copies();
    wait_bulk_reads();
    ring.release();
  }

  FAE_DEVICE void fetch_sums(Sums const& sums, int stage) const {
    Barrier& fetched = shared.sum_ring[group].full[0];
    sums.for_each_slab([&](int nth, float const* sum) {
      start_bulk_read(shared.outbox[stage][group].dq[nth].sum, sum, Block::kSlabFloats, fetched);
    });
    arrive_as_warp(fetched);
  }

  FAE_DEVICE void store_finished(TileRows rows, OutRing& ring) const {
    auto const& slabs = shared.outbox[ring.wait_full()][group].dq;
    fence_async_proxy();
#pragma unroll 1
    for (int nth = 0; nth < kGroupWarps; ++nth) {
      maps.dq.store(slabs[nth].finished, rows, Block::dq_corner(group).col);
      rows.first_row += Accumulator::kSlabRows;
    }
    wait_bulk_reads();
    ring.release();
  }
};

}  // namespace fae::sm90
