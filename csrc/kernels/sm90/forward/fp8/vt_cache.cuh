// Transposing V once for all the items that read it, rather than for each.
//
// One warp of each block claims strips of V, in the order in which the schedule takes the heads,
// and writes their transposes to a ring of slots in the workspace. Items load their tiles from
// there.
//
//   an item waits until   all strips of its KV head are written
//   a strip waits until   all items are done with the head that had its slot before
//
// Strips and items are both claimed in rising order, by blocks that already run, and there are more
// slots than the schedule merges heads. So no wait is for a block that has yet to start.
#pragma once

#include "common/util/launch.cuh"
#include "kernels/sm90/forward/fp8/config.cuh"
#include "kernels/sm90/forward/fp8/transpose_v.cuh"

namespace fae::sm90 {

template <class Cfg>
struct Fp8Slots {
  using Config = Fp8Config<Cfg>;
  static constexpr int kStrips = Config::kStrips;

  InferenceParams const& params;
  typename Config::Maps const& maps;
  typename Config::SharedStorage& shared;

  FAE_DEVICE void write_strips() const {
    for (uint32_t phase = 0;; phase ^= 1) {
      int const index = fetch_next_work(params.vt_cache.next_chunk, 1);
      if (!start_load(strip_at(index))) return;
      PipelineState(shared.raw_pipeline, phase).wait_full();
      transpose();
      write(strip_at(uniform(index)));
    }
  }

  FAE_DEVICE void load_values() const {
    VtCache const& slots = params.vt_cache;
    maps.slot_tiles.prefetch_descriptor();
    PipelineState pipeline(shared.v_pipeline);
    KvMulticast const pair(params.schedule, shared.peer_empty, Kv::values);
    for (WorkConsumer items(shared.work_pipeline); items.next(); items.release_current()) {
      auto const& item = items.current();
      Slot const slot = slot_of(item.work.sequence.batch * params.layout.k.heads + item.kv_head);
      VtCache::Progress& progress = slots.progress[slot.index];
      semaphore_wait(&progress.chunks_written, (slot.phase + 1) * slots.tiles_each * kStrips);
      fence_bulk_copies();
      for (int tile = item.kv_tiles.end - 1; tile >= item.kv_tiles.begin;
           --tile, pipeline.advance()) {
        fill_stage(maps.slot_tiles, slot.rows(tile), shared.v, pipeline, pair);
      }
      wait_for_loads(pipeline);
      count(progress.work_tiles_done);
    }
  }

 private:
  struct Strip {
    int nth_head;  // of the whole batch
    int tile;
    int channel;
  };

  struct Slot {
    int index;
    int phase;

    // A row is a channel of one tile.
    FAE_DEVICE TileRows rows(int tile, int first_channel = 0) const {
      return {0, {tile * Cfg::kHeadDimV, Cfg::kHeadDimV}, index, first_channel};
    }
  };

  FAE_DEVICE Slot slot_of(int nth_head) const {
    int const phase = floor_div(nth_head, params.vt_cache.count);
    return {nth_head - phase * params.vt_cache.count, phase};
  }

  FAE_DEVICE Strip strip_at(int index) const {
    int const tiles_each = params.vt_cache.tiles_each;
    int const nth_tile = floor_div(index, kStrips);
    int const nth_head = floor_div(nth_tile, tiles_each);
    return {nth_head, nth_tile - nth_head * tiles_each,
            (index - nth_tile * kStrips) * Cfg::kChunkCols};
  }

  // False for a strip past the last.
  FAE_DEVICE bool start_load(Strip strip) const {
    SeqlenInfo const& keys = params.layout.k;
    int const batch = floor_div(strip.nth_head, keys.heads);
    if (batch >= params.layout.batch) return false;
    int const head = strip.nth_head - batch * keys.heads;
    maps.v_strips.load(shared.strips.raw, PipelineState(shared.raw_pipeline).full(),
                       {batch, {0, keys.rows}, head, strip.tile * Cfg::kTileKv},
                       CacheHint::EVICT_FIRST, strip.channel / 2);
    return true;
  }

  FAE_DEVICE void transpose() const {
    using Half = Transposer<typename Config::RawStrip, typename Config::VStrip, Cfg::kTileKv / 2>;
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      Half(half).run(shared.strips.raw, shared.strips.transposed);
    }
    fence_async_proxy();
    __syncwarp();
  }

  FAE_DEVICE void write(Strip strip) const {
    Slot const slot = slot_of(strip.nth_head);
    VtCache::Progress& progress = params.vt_cache.progress[slot.index];
    semaphore_wait(&progress.work_tiles_done, slot.phase * params.vt_cache.work_tiles_each);
    fence_bulk_copies();
    maps.slot_strips.store(shared.strips.transposed, slot.rows(strip.tile, strip.channel));
    wait_bulk_writes();
    count(progress.chunks_written);
  }

  // Until the latest load into each stage has landed. `pipeline` stands at the oldest.
  static FAE_DEVICE void wait_for_loads(PipelineState<Cfg::kVStages> pipeline) {
    for (int stage = 0; stage < Cfg::kVStages; ++stage, pipeline.advance()) {
      spin_until([&] { return pipeline.full().try_wait(pipeline.phase() ^ 1); });
    }
  }

  // Once for the warp, after its finished copies.
  static FAE_DEVICE void count(int& counter) {
    fence_bulk_copies();
    __syncwarp();
    if (lane_index() == 0) semaphore_release(&counter);
    __syncwarp();
  }
};

template <class Cfg>
__global__ void clear_counters(VtCache const slots) {
  pdl_wait_and_launch_dependents();
  if (threadIdx.x == 0) *slots.next_chunk = 0;
  for (int slot = threadIdx.x; slot < slots.count; slot += blockDim.x) slots.progress[slot] = {};
}

template <class Cfg>
cudaError_t prepare_slots(InferenceParams const& params, typename Fp8Config<Cfg>::Maps& maps,
                          cudaStream_t stream) {
  VtCache const& slots = params.vt_cache;
  // As a tensor, with a head for each slot.
  constexpr int kCols = Fp8Config<Cfg>::VTile::kCols;
  int64_t const slot_words = int64_t(slots.tiles_each) * Cfg::kHeadDimV * kCols;
  TensorView const rows = {slots.tiles, 0, kCols, slot_words, kCols};
  if (cudaError_t const error = maps.v_strips.init(params.v, params.q)) return error;
  if (cudaError_t const error = maps.slot_strips.init(rows, rows)) return error;
  if (cudaError_t const error = maps.slot_tiles.init(rows, rows)) return error;
  if (cudaError_t const error = maps.out.init(params.out, params.q)) return error;
  return launch<clear_counters<Cfg>>({.threads = 32, .use_pdl = params.use_pdl}, stream, slots);
}

}  // namespace fae::sm90
