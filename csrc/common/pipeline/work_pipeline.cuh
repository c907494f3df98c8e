// A persistent block's items. One warp claims each and works out what all roles need to know of it.
// The others read that from shared memory, which spares their registers and their time.
#pragma once

#include "common/pipeline/pipeline.cuh"
#include "common/pipeline/work_counter.cuh"

namespace fae {

// `Item::describe` fills an item from a Work, which it keeps as `work`. If there is an
// `Item::kLanes`, that many lanes call it together. Up to `Item::kMaxPerFetch` are claimed at once;
// if that is more than one, `Item::is_short` says of which.
template <class WorkInfo>
struct WorkPipeline {
  // The math warps hold two items where they overlap, and the loads may run two more ahead.
  static constexpr int kStages = WorkInfo::kMaxPerFetch > 1 ? 8 : 4;
  static_assert(WorkInfo::kMaxPerFetch + 3 <= kStages &&
                WorkInfo::kMaxPerFetch <= WorkCounter::kMaxPerFetch);
  static constexpr int kEnd = -1;  // as `work.tile`
  static constexpr int kLanes = [] {
    if constexpr (requires { WorkInfo::kLanes; }) return WorkInfo::kLanes;
    return 1;
  }();

  WorkInfo stages[kStages];
  Pipeline<kStages> pipeline;
  int items_left;  // in the schedule, at the last claim. The leader has no register for it.

  FAE_DEVICE void init(int following_warps) {
    pipeline.init(1, following_warps);
    items_left = 0;
  }
};

template <class WorkInfo>
class WorkReader {
 public:
  FAE_DEVICE WorkInfo const& current() const { return work_pipeline_.stages[stage_of(taken_ - 1)]; }
  FAE_DEVICE WorkInfo const& previous() const {
    return work_pipeline_.stages[stage_of(taken_ - 2)];
  }
  FAE_DEVICE uint32_t current_index() const { return taken_ - 1; }  // how many items

 protected:
  using Feed = WorkPipeline<WorkInfo>;

  FAE_DEVICE explicit WorkReader(Feed& work_pipeline) : work_pipeline_(work_pipeline) {}

  static FAE_DEVICE int stage_of(uint32_t nth) { return nth % Feed::kStages; }
  FAE_DEVICE PipelineState<Feed::kStages> at(uint32_t nth) const {
    return PipelineState(work_pipeline_.pipeline, nth / Feed::kStages % 2, stage_of(nth));
  }
  FAE_DEVICE bool take() {
    ++taken_;
    return uniform(current().work.tile) != Feed::kEnd;
  }

  Feed& work_pipeline_;
  uint32_t taken_ = 0;
};

// By a whole warp. Returns the first of `count` numbers that no other block gets.
FAE_DEVICE int fetch_next_work(int* counter, int count) {
  int first = 0;
  if (lane_index() == 0) first = atomicAdd(counter, count);
  return uniform(first);
}

FAE_DEVICE int fetch_next_work(WorkCounter const& counter, int count) {
  return counter.fetch(count);
}

// Two paired blocks draw together: block 0 does it for both, once block 1 has asked.
struct ClusterFetch {
  Barrier heard;
  int first;

  FAE_DEVICE void init() { heard.init(1); }

  // As `fetch_next_work`, with every second item for this block. `phase` is the parity of the
  // number of earlier draws.
  template <class Counter>
  FAE_DEVICE int fetch(Counter counter, int count, uint32_t phase) {
    int const rank = cute::block_rank_in_cluster();
    int drawn = 0;
    if (rank == 0) {
      drawn = fetch_next_work(counter, 2 * count);
    } else if (is_elected_lane()) {
      heard.arrive_and_expect_tx(sizeof(first));
      heard.arrive(0u);
    }
    spin_until([&] { return heard.try_wait(phase); });
    if (rank == 1) {
      drawn = first;
    } else if (is_elected_lane()) {
      cute::store_shared_remote(drawn, cute::cast_smem_ptr_to_uint(&first),
                                cute::cast_smem_ptr_to_uint(&heard), 1);
    }
    __syncwarp();
    return drawn + rank;
  }
};

// A forward block's draws, whether it is paired or not.
class WorkFetcher {
 public:
  FAE_DEVICE WorkFetcher(Schedule const& schedule, ClusterFetch& multicast)
      : schedule_(schedule), paired_(multicast) {}

  // The blocks of a pair take turns at the longer of their two tiles, which gains up to 1% (H200).
  FAE_DEVICE int fetch(int count) {
    WorkCounter const counter(schedule_);
    if (!schedule_.multicast) return fetch_next_work(counter, count);
    uint32_t const phase = draws_++ % 2;
    return paired_.fetch(counter, count, phase) ^ phase;
  }

 private:
  Schedule const& schedule_;
  ClusterFetch& paired_;
  uint32_t draws_ = 0;
};

template <class WorkInfo>
class WorkProducer : public WorkReader<WorkInfo> {
 public:
  FAE_DEVICE explicit WorkProducer(WorkPipeline<WorkInfo>& work_pipeline)
      : WorkReader<WorkInfo>(work_pipeline) {}

  // False at the end.
  template <class Params>
  FAE_DEVICE bool next(Params const& params) {
    return next(params, [&](int count, bool) {
      return fetch_next_work(WorkCounter(params.schedule), count);
    });
  }

  // `draw(count, is_early)` stands for `fetch_next_work`.
  template <class Params, class Draw>
  FAE_DEVICE bool next(Params const& params, Draw draw) {
    Schedule const& schedule = params.schedule;
    int const early = items_to_claim_early(schedule);
    if (claimed_ - this->taken_ <= (early > 0 ? 1 : 0)) claim(params, early, draw);
    if (this->take()) return true;
    if (schedule.queue) WorkCounter(schedule).retire();
    return false;
  }

 private:
  // An item is claimed only when the one before is nearly done, since claiming early spoils the
  // balance. But that takes 3,000 to 6,000 clocks, longer than a short item runs. So short items
  // are claimed early and several at once, but fewer as the end nears, as in guided
  // self-scheduling.
  FAE_DEVICE int items_to_claim_early(Schedule const& schedule) const {
    constexpr int kFewWaves = 4;  // 1 or 2 are no faster (H200)
    // The two blocks of a pair differ by one item, which an even divisor hides.
    int const waves = floor_div(max(this->work_pipeline_.items_left - 1, 0), schedule.ctas);
    bool const pays = waves >= kFewWaves && WorkInfo::is_short(this->current().work);
    return uniform(pays ? min(1 + waves / kFewWaves, WorkInfo::kMaxPerFetch) : 0);
  }

  template <class Params, class Draw>
  FAE_DEVICE void claim(Params const& params, int early, Draw draw) {
    Schedule const& schedule = params.schedule;
    constexpr int kLanes = WorkPipeline<WorkInfo>::kLanes;
    int const count = max(early, 1);
    int const nth = floor_div(lane_index(), kLanes);
    int const index = schedule.queue ? draw(count, early > 0) + (nth << schedule.multicast)
                                     : blockIdx.x + claimed_ * schedule.ctas;
    int const items_left = schedule.work_tiles(params.layout) - index;
    if (lane_index() == 0) this->work_pipeline_.items_left = items_left;
    for (int i = 0; i < count; ++i) this->at(claimed_ + i).wait_empty();
    if (nth < count) {
      WorkInfo& slot = this->work_pipeline_.stages[this->stage_of(claimed_ + nth)];
      if (items_left > 0) {
        slot.describe(params, schedule.work(params.layout, index));
      } else {
        slot.work.tile = WorkPipeline<WorkInfo>::kEnd;
      }
    }
    __syncwarp();
    if (lane_index() < count) this->at(claimed_ + lane_index()).full().arrive();
    __syncwarp();
    claimed_ += count;
  }

  uint32_t claimed_ = 0;
};

template <class WorkInfo>
class WorkConsumer : public WorkReader<WorkInfo> {
 public:
  FAE_DEVICE explicit WorkConsumer(WorkPipeline<WorkInfo>& work_pipeline)
      : WorkReader<WorkInfo>(work_pipeline) {}

  // False at the end.
  FAE_DEVICE bool next() {
    this->at(this->taken_).wait_full();
    return this->take();
  }

  FAE_DEVICE void release_current() const { this->at(this->taken_ - 1).release(); }
  FAE_DEVICE void release_previous() const { this->at(this->taken_ - 2).release(); }
};

}  // namespace fae
