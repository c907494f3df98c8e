// The scheduler pipeline of a persistent CTA. One warp, the WorkProducer, fetches each work tile
// from the global counter and works out what all roles need to know about it. The other warps are
// WorkConsumers and read that from shared memory, which spares their registers and their time.
#pragma once

#include "common/pipeline/pipeline.cuh"
#include "common/pipeline/work_counter.cuh"

namespace fae {

// `WorkInfo` is a kernel's description of a work tile. It has:
//   work          the WorkTile
//   work_at()     the WorkTile with an index
//   describe()    fills the rest from a WorkTile
//   kLanes        optional: this many lanes call describe() together
//   kMaxPerFetch  the most work tiles to fetch at once
//   early_fetch() how many may be fetched early after this one, if kMaxPerFetch > 1
template <class WorkInfo>
struct WorkPipeline {
  // The consumer warpgroups hold two work tiles where they overlap them, and the loads may run two
  // more ahead.
  static constexpr int kStages = WorkInfo::kMaxPerFetch > 1 ? 8 : 4;
  static_assert(WorkInfo::kMaxPerFetch + 3 <= kStages &&
                WorkInfo::kMaxPerFetch <= WorkCounter::kMaxPerFetch);
  static constexpr int kEnd = -1;  // as `work.tile`: no work is left
  static constexpr int kLanes = [] {
    if constexpr (requires { WorkInfo::kLanes; }) return WorkInfo::kLanes;
    return 1;
  }();

  WorkInfo stages[kStages];
  Pipeline<kStages> pipeline;
  int work_left;  // work tiles, as of the last fetch. The producer has no register for this.

  FAE_DEVICE void init(int consumer_warps) {
    pipeline.init(1, consumer_warps);
    work_left = 0;
  }
};

// A warp's position in the WorkPipeline, which is all that producer and consumers have in common.
template <class WorkInfo>
class WorkReader {
 public:
  FAE_DEVICE WorkInfo const& current() const { return work_pipeline_.stages[stage_of(taken_ - 1)]; }
  FAE_DEVICE WorkInfo const& previous() const {
    return work_pipeline_.stages[stage_of(taken_ - 2)];
  }
  FAE_DEVICE uint32_t current_index() const { return taken_ - 1; }  // among this CTA's work tiles

 protected:
  using Storage = WorkPipeline<WorkInfo>;

  FAE_DEVICE explicit WorkReader(Storage& work_pipeline) : work_pipeline_(work_pipeline) {}

  static FAE_DEVICE int stage_of(uint32_t nth) { return nth % Storage::kStages; }
  FAE_DEVICE PipelineState<Storage::kStages> at(uint32_t nth) const {
    return PipelineState(work_pipeline_.pipeline, nth / Storage::kStages % 2, stage_of(nth));
  }
  FAE_DEVICE bool take() {
    ++taken_;
    return uniform(current().work.tile) != Storage::kEnd;
  }

  Storage& work_pipeline_;
  uint32_t taken_ = 0;
};

// Called by a whole warp. Returns the first of `count` indices that no other CTA gets.
FAE_DEVICE int fetch_next_work(int* counter, int count) {
  int first = 0;
  if (lane_index() == 0) first = atomicAdd(counter, count);
  return uniform(first);
}

FAE_DEVICE int fetch_next_work(WorkCounter const& counter, int count) {
  return counter.fetch(count);
}

// The two CTAs of a cluster fetch together. CTA 1 asks by arriving on CTA 0's barrier. CTA 0 then
// fetches for both, and stores the result in CTA 1's shared memory.
struct ClusterFetch {
  Barrier barrier;
  int first;

  FAE_DEVICE void init() { barrier.init(1); }

  // As `fetch_next_work`, but this CTA gets every second index from the result on. `phase` is the
  // parity of the number of earlier fetches.
  template <class Counter>
  FAE_DEVICE int fetch(Counter counter, int count, uint32_t phase) {
    int const rank = cute::block_rank_in_cluster();
    int fetched = 0;
    if (rank == 0) {
      fetched = fetch_next_work(counter, 2 * count);
    } else if (is_elected_lane()) {
      barrier.arrive_and_expect_tx(sizeof(first));
      barrier.arrive(0u);
    }
    spin_until([&] { return barrier.try_wait(phase); });
    if (rank == 1) {
      fetched = first;
    } else if (is_elected_lane()) {
      cute::store_shared_remote(fetched, cute::cast_smem_ptr_to_uint(&first),
                                cute::cast_smem_ptr_to_uint(&barrier), 1);
    }
    __syncwarp();
    return fetched + rank;
  }
};

// Fetches a forward CTA's work tiles, with or without a cluster.
class WorkFetcher {
 public:
  FAE_DEVICE WorkFetcher(Schedule const& schedule, ClusterFetch& cluster)
      : schedule_(schedule), cluster_(cluster) {}

  // The CTAs of a cluster alternate in taking the longer of their two tiles, which gains up to 1%
  // (H200).
  FAE_DEVICE int fetch(int count) {
    WorkCounter const counter(schedule_);
    if (!schedule_.multicast) return fetch_next_work(counter, count);
    uint32_t const phase = fetches_++ % 2;
    return cluster_.fetch(counter, count, phase) ^ phase;
  }

 private:
  Schedule const& schedule_;
  ClusterFetch& cluster_;
  uint32_t fetches_ = 0;
};

// A prefill kernel starts with init_cta, and each warp then calls this. In a varlen call the
// WorkProducer does not wait yet, so that its first fetch overlaps the prepare kernel, which leaves
// the counter alone. That saves 1.5 us (H200).
FAE_DEVICE void start_prefill_warp(Schedule const& schedule, bool is_work_producer) {
  is_work_producer&& schedule.varlen ? see_inputs() : pdl_wait_and_launch_dependents();
}

// That WorkProducer fetches through this.
FAE_DEVICE int fetch_and_wait_for_prepare(WorkFetcher& fetcher, int count) {
  int const first = fetcher.fetch(count);
  pdl_wait();
  return first;
}

template <class WorkInfo>
class WorkProducer : public WorkReader<WorkInfo> {
 public:
  FAE_DEVICE explicit WorkProducer(WorkPipeline<WorkInfo>& work_pipeline)
      : WorkReader<WorkInfo>(work_pipeline) {}

  // Moves on to the next work tile. Returns false if none is left.
  template <class Params>
  FAE_DEVICE bool next(Params const& params) {
    return next(params, [&](int count, bool) {
      return fetch_next_work(WorkCounter(params.schedule), count);
    });
  }

  // The same, with `fetch(count, is_early)` in place of `fetch_next_work`.
  template <class Params, class Fetch>
  FAE_DEVICE bool next(Params const& params, Fetch fetch) {
    Schedule const& schedule = params.schedule;
    int const early = count_to_fetch_early(schedule);
    if (produced_ - this->taken_ <= (early > 0 ? 1 : 0)) produce(params, early, fetch);
    if (this->take()) return true;
    if (schedule.queue) WorkCounter(schedule).retire();
    return false;
  }

 private:
  // A work tile is normally fetched only when the one before is nearly done, since fetching early
  // spoils the load balance. But a fetch takes 3,000 to 6,000 clocks, longer than a short work tile
  // runs. So short work tiles are fetched early and several at once, but fewer as the end nears, as
  // in guided self-scheduling. Returns how many, or 0 for a normal fetch.
  FAE_DEVICE int count_to_fetch_early(Schedule const& schedule) const {
    constexpr int kFewWaves = 4;  // 1 or 2 are no faster (H200)
    // The two CTAs of a cluster must agree. Their counts differ by one, which an even divisor
    // hides.
    int const waves = floor_div(max(this->work_pipeline_.work_left - 1, 0), schedule.ctas);
    if constexpr (WorkInfo::kMaxPerFetch == 1) {
      return 0;
    } else {
      return uniform(waves >= kFewWaves ? min(1 + waves / kFewWaves, this->current().early_fetch())
                                        : 0);
    }
  }

  // Fetches work tiles and publishes them. Each group of kLanes lanes describes one. Without a
  // queue, scheduling is static.
  template <class Params, class Fetch>
  FAE_DEVICE void produce(Params const& params, int early, Fetch fetch) {
    Schedule const& schedule = params.schedule;
    constexpr int kLanes = WorkPipeline<WorkInfo>::kLanes;
    int const count = max(early, 1);
    int const nth = floor_div(lane_index(), kLanes);
    int const index = schedule.queue ? fetch(count, early > 0) + (nth << schedule.multicast)
                                     : blockIdx.x + produced_ * schedule.ctas;
    int const work_left = schedule.work_tiles(params.layout) - index;
    if (lane_index() == 0) this->work_pipeline_.work_left = work_left;
    for (int i = 0; i < count; ++i) this->at(produced_ + i).wait_empty();
    if (nth < count) {
      WorkInfo& info = this->work_pipeline_.stages[this->stage_of(produced_ + nth)];
      if (work_left > 0) {
        info.describe(params, WorkInfo::work_at(params, index));
      } else {
        info.work.tile = WorkPipeline<WorkInfo>::kEnd;
      }
    }
    __syncwarp();
    if (lane_index() < count) this->at(produced_ + lane_index()).full().arrive();
    __syncwarp();
    produced_ += count;
  }

  uint32_t produced_ = 0;
};

template <class WorkInfo>
class WorkConsumer : public WorkReader<WorkInfo> {
 public:
  FAE_DEVICE explicit WorkConsumer(WorkPipeline<WorkInfo>& work_pipeline)
      : WorkReader<WorkInfo>(work_pipeline) {}

  // Waits for the next work tile. Returns false if none is left.
  FAE_DEVICE bool next() {
    this->at(this->taken_).wait_full();
    return this->take();
  }

  FAE_DEVICE void release_current() const { this->at(this->taken_ - 1).release(); }
  FAE_DEVICE void release_previous() const { this->at(this->taken_ - 2).release(); }
};

}  // namespace fae
