// The warp of the backward kernel that takes one math group's dQ, dK and dV to global memory.
#pragma once

#include "common/ptx/memory.cuh"
#include "kernels/sm90/backward/one_cta/config.cuh"

namespace fae::sm90 {

template <class Row>
class BackwardOutbox {
  using Block = BackwardBlock<Row>;
  using Item = typename Block::Item;
  // If an item's last two dQ come close together, each sum is fetched a step early.
  static constexpr bool kLooksAhead = !Block::kDqCrossesItems && Row::kOutStages > 1;

 public:
  FAE_DEVICE BackwardOutbox(BackwardParams const& params, typename Block::Maps const& maps,
                            typename Block::Shared& shared, int group)
      : params_(params), maps_(maps), shared_(shared), group_(group) {}

  FAE_DEVICE void run() {
    for (ItemFollower items(shared_.feed); items.next(); items.release_current()) {
      Item const item = items.current();  // in registers: this warp has no time to spare
      for (BackwardWalk walk = item.walk; !walk.done(); walk.advance()) {
        if (Block::kDqCrossesItems && walk.steps_left() == 1) store_key_sums(item);
        item.dq_ends.finishes(walk.q_tile()) ? finish_dq(item, walk) : add_dq(item, walk);
      }
      if (!Block::kDqCrossesItems || item.walk.done()) store_key_sums(item);
    }
    wait_bulk_writes();
  }

 private:
  // A group's share of a step's dQ, in dq_acc.
  struct Sums {
    float* first;
    int rows;  // slabs past the sequence's end belong to the next one

    // The whole warp calls this, and the lanes that take part visit.
    template <class Visit>
    FAE_DEVICE void for_each_slab(bool takes_part, Visit visit) const {
      if (takes_part) {
#pragma unroll
        for (int nth = 0; nth < kGroupWarps; ++nth) {
          int const row = nth * Accumulator::kSlabRows;
          if (row < rows) visit(nth, first + row * Row::kHeadDim);
        }
      }
      __syncwarp();
    }
  };

  FAE_DEVICE Sums sums_of(Item const& item, BackwardWalk const& step) const {
    Corner const corner = Block::dq_corner(group_);
    return {params_.dq_acc.slab(step.head(), item.first_slab(params_, step.q_tile())) +
                corner.row * Row::kHeadDim + corner.col * Accumulator::kSlabRows,
            item.work.sequence.q.len - step.q_tile() * Row::kTileQ - corner.row};
  }

  FAE_DEVICE void await_turn(Item const& item, BackwardWalk const& step) const {
    if (int const before = item.turns_before(params_, step.q_tile()); before > 0) {
      wait_for_turn(params_.turns_of(step.head(), item.first_slab(params_, step.q_tile())), before);
      fence_bulk_copies();
    }
  }

  FAE_DEVICE void add_dq(Item const& item, BackwardWalk const& step) {
    Sums const sums = sums_of(item, step);
    await_turn(item, step);
    auto const& slabs = take_outbox().dq;
    auto const write = [&](BulkWrite how) {
      sums.for_each_slab(is_elected_lane(), [&](int nth, float* sum) {
        start_bulk_write(how, sum, slabs[nth].sum, Block::kSlabFloats);
      });
    };
    item.dq_ends.stores(step.q_tile()) ? write(BulkWrite::store) : write(BulkWrite::add);
    commit_bulk_copies();
    return_outbox();
    if (item.dq_ends.is_awaited(params_, step.q_tile())) {
      added_ring_.wait_empty();
      wait_bulk_writes();
      fence_bulk_copies();
      added_ring_.publish();
    }
    __syncwarp();
  }

  // The last turn has the math group add the other key tiles' sum to its own term.
  FAE_DEVICE void finish_dq(Item const& item, BackwardWalk const& step) {
    if (!has_looked_ahead_) fetch_sums(item, step, out_ring_.stage());
    BackwardWalk next = step;
    next.advance();
    has_looked_ahead_ = kLooksAhead && !next.done() && item.dq_ends.finishes(next.q_tile());
    if (has_looked_ahead_) fetch_sums(item, next, (out_ring_.stage() + 1) % Row::kOutStages);

    Corner const corner = Block::dq_corner(group_);
    TileRows rows = item.queries(step, corner.row);
    auto const& slabs = take_outbox().dq;
#pragma unroll 1
    for (int nth = 0; nth < kGroupWarps; ++nth) {
      maps_.dq.store(slabs[nth].finished, rows, corner.col);
      rows.first_row += Accumulator::kSlabRows;
    }
    if (!item.dq_ends.stores(step.q_tile())) discard(sums_of(item, step));
    return_outbox();
  }

  FAE_DEVICE void fetch_sums(Item const& item, BackwardWalk const& step, int stage) {
    if (item.dq_ends.stores(step.q_tile())) return;
    await_turn(item, step);
    auto& slabs = shared_.outbox[stage][group_].dq;
    sums_of(item, step).for_each_slab(is_elected_lane(), [&](int nth, float const* sum) {
      start_bulk_read(slabs[nth].sum, sum, Block::kSlabFloats, sum_ring_.full());
    });
    sum_ring_.publish();
  }

  // L2 need not write them back, which gains 1% (H200).
  static FAE_DEVICE void discard(Sums const& sums) {
    sums.for_each_slab(true, [](int, float* sum) { discard_lines<Block::kSlabFloats>(sum); });
  }

  FAE_DEVICE void store_key_sums(Item const& item) {
    if (params_.schedule.splits > 1) return;  // the math group stores its parts itself
    TileRows const rows = item.keys(group_ * kGroupRows);
    Block::pass_key_sums([&]() -> auto& { return take_outbox(); },
                         [&](auto const& tile) { maps_.dk.store(tile, rows); },
                         [&](auto const& tile) { maps_.dv.store(tile, rows); },
                         [&] { return_outbox(); });
  }

  FAE_DEVICE typename Block::Outbox const& take_outbox() const {
    int const stage = out_ring_.wait_full();
    fence_async_proxy();
    return shared_.outbox[stage][group_];
  }

  FAE_DEVICE void return_outbox() {
    wait_bulk_reads();
    out_ring_.release();
  }

  BackwardParams const& params_;
  typename Block::Maps const& maps_;
  typename Block::Shared& shared_;
  int const group_;
  Cursor<Row::kOutStages> out_ring_{shared_.out_ring[group_]};
  Cursor<Row::kOutStages> sum_ring_{shared_.sum_ring[group_]};
  Cursor<Block::kAddedStages> added_ring_{shared_.added_ring};
  bool has_looked_ahead_ = false;
};

}  // namespace fae::sm90
