// The warp of the backward kernel that takes one math group's dQ, dK and dV to global memory.
#pragma once

#include "common/ptx/memory.cuh"
#include "kernels/sm90/backward/one_cta/config.cuh"

namespace fae::sm90 {

template <class Cfg>
class BackwardEpilogue {
  using Config = BackwardConfig<Cfg>;
  using WorkInfo = typename Config::WorkInfo;
  // If an item's last two dQ come close together, each sum is fetched a step early.
  static constexpr bool kLooksAhead = !Config::kDqCrossesItems && Cfg::kOutStages > 1;

 public:
  FAE_DEVICE BackwardEpilogue(BackwardParams const& params, typename Config::Maps const& maps,
                              typename Config::SharedStorage& shared, int group)
      : params_(params), maps_(maps), shared_(shared), group_(group) {}

  FAE_DEVICE void run() {
    for (WorkConsumer items(shared_.work_pipeline); items.next(); items.release_current()) {
      WorkInfo const item = items.current();  // in registers: this warp has no time to spare
      for (BackwardLoop walk = item.walk; !walk.done(); walk.advance()) {
        if (Config::kDqCrossesItems && walk.steps_left() == 1) store_key_sums(item);
        item.dq_writers.finishes(walk.q_tile()) ? finish_dq(item, walk) : add_dq(item, walk);
      }
      if (!Config::kDqCrossesItems || item.walk.done()) store_key_sums(item);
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
        for (int nth = 0; nth < kWarpgroupWarps; ++nth) {
          int const row = nth * Accumulator::kSlabRows;
          if (row < rows) visit(nth, first + row * Cfg::kHeadDim);
        }
      }
      __syncwarp();
    }
  };

  FAE_DEVICE Sums sums_of(WorkInfo const& item, BackwardLoop const& step) const {
    TileCoord const coord = Config::dq_coord(group_);
    return {params_.dq_acc.slab(step.head(), item.first_slab(params_, step.q_tile())) +
                coord.row * Cfg::kHeadDim + coord.col * Accumulator::kSlabRows,
            item.work.sequence.q.len - step.q_tile() * Cfg::kTileQ - coord.row};
  }

  FAE_DEVICE void await_turn(WorkInfo const& item, BackwardLoop const& step) const {
    if (int const before = item.turns_before(params_, step.q_tile()); before > 0) {
      semaphore_wait(params_.semaphores_of(step.head(), item.first_slab(params_, step.q_tile())),
                     before);
      fence_bulk_copies();
    }
  }

  FAE_DEVICE void add_dq(WorkInfo const& item, BackwardLoop const& step) {
    Sums const sums = sums_of(item, step);
    await_turn(item, step);
    auto const& slabs = take_outbox().dq;
    auto const write = [&](BulkWrite how) {
      sums.for_each_slab(is_elected_lane(), [&](int nth, float* sum) {
        start_bulk_write(how, sum, slabs[nth].sum, Config::kSlabFloats);
      });
    };
    item.dq_writers.stores(step.q_tile()) ? write(BulkWrite::store) : write(BulkWrite::add);
    commit_bulk_copies();
    return_outbox();
    if (item.dq_writers.is_awaited(params_, step.q_tile())) {
      added_pipeline_.wait_empty();
      wait_bulk_writes();
      fence_bulk_copies();
      added_pipeline_.publish();
    }
    __syncwarp();
  }

  // The last turn has the math group add the other key tiles' sum to its own term.
  FAE_DEVICE void finish_dq(WorkInfo const& item, BackwardLoop const& step) {
    if (!has_looked_ahead_) fetch_sums(item, step, out_pipeline_.stage());
    BackwardLoop next = step;
    next.advance();
    has_looked_ahead_ = kLooksAhead && !next.done() && item.dq_writers.finishes(next.q_tile());
    if (has_looked_ahead_) fetch_sums(item, next, (out_pipeline_.stage() + 1) % Cfg::kOutStages);

    TileCoord const coord = Config::dq_coord(group_);
    TileRows rows = item.queries(step, coord.row);
    auto const& slabs = take_outbox().dq;
#pragma unroll 1
    for (int nth = 0; nth < kWarpgroupWarps; ++nth) {
      maps_.dq.store(slabs[nth].finished, rows, coord.col);
      rows.first_row += Accumulator::kSlabRows;
    }
    if (!item.dq_writers.stores(step.q_tile())) discard(sums_of(item, step));
    return_outbox();
  }

  FAE_DEVICE void fetch_sums(WorkInfo const& item, BackwardLoop const& step, int stage) {
    if (item.dq_writers.stores(step.q_tile())) return;
    await_turn(item, step);
    auto& slabs = shared_.outbox[stage][group_].dq;
    sums_of(item, step).for_each_slab(is_elected_lane(), [&](int nth, float const* sum) {
      start_bulk_read(slabs[nth].sum, sum, Config::kSlabFloats, sum_pipeline_.full());
    });
    sum_pipeline_.publish();
  }

  // L2 need not write them back, which gains 1% (H200).
  static FAE_DEVICE void discard(Sums const& sums) {
    sums.for_each_slab(true, [](int, float* sum) { discard_lines<Config::kSlabFloats>(sum); });
  }

  FAE_DEVICE void store_key_sums(WorkInfo const& item) {
    if (params_.schedule.splits > 1) return;  // the math group stores its parts itself
    TileRows const rows = item.keys(group_ * kWarpgroupRows);
    Config::pass_key_sums([&]() -> auto& { return take_outbox(); },
                          [&](auto const& tile) { maps_.dk.store(tile, rows); },
                          [&](auto const& tile) { maps_.dv.store(tile, rows); },
                          [&] { return_outbox(); });
  }

  FAE_DEVICE typename Config::EpilogueStage const& take_outbox() const {
    int const stage = out_pipeline_.wait_full();
    fence_async_proxy();
    return shared_.outbox[stage][group_];
  }

  FAE_DEVICE void return_outbox() {
    wait_bulk_reads();
    out_pipeline_.release();
  }

  BackwardParams const& params_;
  typename Config::Maps const& maps_;
  typename Config::SharedStorage& shared_;
  int const group_;
  PipelineState<Cfg::kOutStages> out_pipeline_{shared_.out_pipeline[group_]};
  PipelineState<Cfg::kOutStages> sum_pipeline_{shared_.sum_pipeline[group_]};
  PipelineState<Config::kAddedStages> added_pipeline_{shared_.added_pipeline};
  bool has_looked_ahead_ = false;
};

}  // namespace fae::sm90
