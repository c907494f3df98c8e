// An epilogue warp of the one-CTA backward kernel. It moves one consumer's results from the
// epilogue stages to global memory with bulk copies, so that the consumer never waits for global
// memory. What it does with a step's dQ depends on the key tile's place among the writers of that
// dQ tile (schedule/dq_order.h):
//
// - `add_dq` stores it in dq_acc, or adds it there with a bulk reduction.
// - `finish_dq`, for the last writer, fetches dq_acc for the consumer, and stores the finished dq.
#pragma once

#include "common/ptx/memory.cuh"
#include "kernels/sm90/backward/one_cta/config.cuh"

namespace fae::sm90 {

template <class Cfg>
class BackwardEpilogue {
  using Config = BackwardConfig<Cfg>;
  using Loop = typename Config::WorkInfo::Loop;
  using WorkInfo = typename Config::WorkInfo;
  // Unless the last dQ of a work tile is deferred, it follows closely on the one before. The last
  // writer then fetches each tile of dq_acc one step early, if there is a second stage to hold it.
  static constexpr bool kPrefetchesDqAcc = !Config::kDefersLastDq && Cfg::kOutStages > 1;

 public:
  FAE_DEVICE BackwardEpilogue(BackwardParams const& params, typename Config::Maps const& maps,
                              typename Config::SharedStorage& shared, int warpgroup)
      : params_(params), maps_(maps), shared_(shared), warpgroup_(warpgroup) {}

  FAE_DEVICE void run() {
    for (WorkConsumer work_tiles(shared_.work_pipeline); work_tiles.next();
         work_tiles.release_current()) {
      WorkInfo const item = work_tiles.current();  // in registers: this warp has no time to spare
      for (Loop loop = item.loop; !loop.done(); loop.advance()) {
        // A deferred last dQ arrives after dK and dV.
        if (Config::kDefersLastDq && loop.steps_left() == 1) store_dkv(item);
        item.dq_writers.finishes(loop.q_tile()) ? finish_dq(item, loop) : add_dq(item, loop);
      }
      if (!Config::kDefersLastDq || item.loop.done()) store_dkv(item);
    }
    wait_bulk_writes();
  }

 private:
  // Where this consumer's part of a step's dQ lies in dq_acc.
  struct DqAccSlabs {
    float* first;
    int rows;  // slabs past the sequence's end belong to the next one

    // The whole warp calls this. The lanes that take part call `visit(nth, slab)` for every slab
    // that holds a row of the sequence.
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

  FAE_DEVICE DqAccSlabs dq_acc_slabs(WorkInfo const& item, Loop const& step) const {
    TileCoord const coord = Config::dq_coord(warpgroup_);
    return {params_.dq_acc.slab(step.head(), item.first_slab(params_, step.q_tile())) +
                coord.row * Cfg::kHeadDim + coord.col * Accumulator::kSlabRows,
            item.work.sequence.q.len - step.q_tile() * Cfg::kTileQ - coord.row};
  }

  FAE_DEVICE void acquire_semaphore(WorkInfo const& item, Loop const& step) const {
    if (int const count = item.writers_to_await(params_, step); count > 0) {
      semaphore_wait(params_.semaphores_of(step.head(), item.first_slab(params_, step.q_tile())),
                     count);
      fence_bulk_copies();
    }
  }

  FAE_DEVICE void add_dq(WorkInfo const& item, Loop const& step) {
    DqAccSlabs const dq_acc = dq_acc_slabs(item, step);
    acquire_semaphore(item, step);
    auto const& slabs = acquire_stage().dq;
    auto const write = [&](BulkWrite how) {
      dq_acc.for_each_slab(is_elected_lane(), [&](int nth, float* sum) {
        start_bulk_write(how, sum, slabs[nth].sum, Config::kSlabFloats);
      });
    };
    item.dq_writers.stores(step.q_tile()) ? write(BulkWrite::store) : write(BulkWrite::add);
    commit_bulk_copies();
    release_stage();
    if (item.dq_writers.is_awaited(params_.dq_policy(), step.q_tile())) {
      dq_written_pipeline_.wait_empty();
      wait_bulk_writes();
      fence_bulk_copies();
      dq_written_pipeline_.publish();
    }
    __syncwarp();
  }

  // The last writer fetches the other key tiles' sum into the epilogue stage. The consumer adds its
  // own term, and leaves the finished dq in the same stage.
  FAE_DEVICE void finish_dq(WorkInfo const& item, Loop const& step) {
    if (!has_prefetched_) fetch_dq_acc(item, step, epilogue_pipeline_.stage());
    Loop next = step;
    next.advance();
    has_prefetched_ = kPrefetchesDqAcc && !next.done() && item.dq_writers.finishes(next.q_tile());
    if (has_prefetched_)
      fetch_dq_acc(item, next, (epilogue_pipeline_.stage() + 1) % Cfg::kOutStages);

    TileCoord const coord = Config::dq_coord(warpgroup_);
    TileRows rows = item.queries(step, coord.row);
    auto const& slabs = acquire_stage().dq;
#pragma unroll 1
    for (int nth = 0; nth < kWarpgroupWarps; ++nth) {
      maps_.dq.store(slabs[nth].finished, rows, coord.col);
      rows.first_row += Accumulator::kSlabRows;
    }
    if (!item.dq_writers.stores(step.q_tile())) discard(dq_acc_slabs(item, step));
    release_stage();
  }

  FAE_DEVICE void fetch_dq_acc(WorkInfo const& item, Loop const& step, int stage) {
    if (item.dq_writers.stores(step.q_tile())) return;
    acquire_semaphore(item, step);
    auto& slabs = shared_.epilogue_stages[stage][warpgroup_].dq;
    dq_acc_slabs(item, step).for_each_slab(is_elected_lane(), [&](int nth, float const* sum) {
      start_bulk_read(slabs[nth].sum, sum, Config::kSlabFloats, dq_acc_pipeline_.full());
    });
    dq_acc_pipeline_.publish();
  }

  // Nothing reads these sums again, so L2 need not write them back. That gains 1% (H200).
  static FAE_DEVICE void discard(DqAccSlabs const& dq_acc) {
    dq_acc.for_each_slab(true, [](int, float* sum) { discard_lines<Config::kSlabFloats>(sum); });
  }

  FAE_DEVICE void store_dkv(WorkInfo const& item) {
    if (params_.schedule.splits > 1) return;  // the consumer stores its partials itself
    TileRows const rows = item.keys(warpgroup_ * kWarpgroupRows);
    Config::pass_dkv([&]() -> auto& { return acquire_stage(); },
                     [&](auto const& tile) { maps_.dk.store(tile, rows); },
                     [&](auto const& tile) { maps_.dv.store(tile, rows); },
                     [&] { release_stage(); });
  }

  FAE_DEVICE typename Config::EpilogueStage const& acquire_stage() const {
    int const stage = epilogue_pipeline_.wait_full();
    fence_async_proxy();
    return shared_.epilogue_stages[stage][warpgroup_];
  }

  FAE_DEVICE void release_stage() {
    wait_bulk_reads();
    epilogue_pipeline_.release();
  }

  BackwardParams const& params_;
  typename Config::Maps const& maps_;
  typename Config::SharedStorage& shared_;
  int const warpgroup_;
  PipelineState<Cfg::kOutStages> epilogue_pipeline_{shared_.epilogue_pipeline[warpgroup_]};
  PipelineState<Cfg::kOutStages> dq_acc_pipeline_{shared_.dq_acc_pipeline[warpgroup_]};
  PipelineState<Config::kDqWrittenStages> dq_written_pipeline_{shared_.dq_written_pipeline};
  bool has_prefetched_ = false;
};

}  // namespace fae::sm90
