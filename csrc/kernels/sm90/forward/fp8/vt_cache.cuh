// The transposed-V cache: a large call transposes each V tile once, rather than once for each work
// tile that reads it.
//
// The cache lies in the workspace. It is a circular buffer of entries, each of which holds the V of
// one KV head. One warp of each CTA fetches chunks of V, in the order in which the schedule takes
// the heads, transposes them and writes them to the cache. The V warp then loads its tiles from
// there. Each entry has two semaphores:
//
//   a work tile waits until   all chunks of its KV head are written
//   a chunk waits until       all work tiles are done with the head that last used its entry
//
// This cannot deadlock. Chunks and work tiles are both fetched in ascending order, by CTAs that are
// already running, and there are more entries than the schedule interleaves heads. So no CTA waits
// for one that has yet to start.
#pragma once

#include "common/util/launch.cuh"
#include "kernels/sm90/forward/fp8/config.cuh"
#include "kernels/sm90/forward/fp8/transpose_v.cuh"

namespace fae::sm90 {

template <class Cfg>
struct VtCacheProducer {
  using Config = Fp8Config<Cfg>;
  static constexpr int kChunks = Config::kChunks;

  InferenceParams const& params;
  typename Config::Maps const& maps;
  typename Config::SharedStorage& shared;

  // The warp that transposes chunks, until the whole grid has taken them all.
  FAE_DEVICE void fill_cache() const {
    for (uint32_t phase = 0;; phase ^= 1) {
      int const index = fetch_next_work(params.vt_cache.next_chunk, 1);
      if (!start_load(chunk_at(index))) return;
      PipelineState(shared.raw_pipeline, phase).wait_full();
      transpose();
      write(chunk_at(uniform(index)));
    }
  }

  // The V warp, which loads tiles that are already transposed.
  FAE_DEVICE void load_vt() const {
    VtCache const& vt_cache = params.vt_cache;
    maps.vt_tiles.prefetch_descriptor();
    PipelineState pipeline(shared.v_pipeline);
    KvMulticast const pair(params.schedule, shared.peer_empty, Kv::values);
    for (WorkConsumer work_tiles(shared.work_pipeline); work_tiles.next();
         work_tiles.release_current()) {
      auto const& item = work_tiles.current();
      Entry const entry = entry_of(item.work.sequence.batch * params.layout.k.heads + item.kv_head);
      VtCache::Progress& progress = vt_cache.progress[entry.index];
      semaphore_wait(&progress.chunks_written, (entry.phase + 1) * vt_cache.tiles_each * kChunks);
      fence_bulk_copies();
      for (int const tile : item.kv_tiles) {
        fill_stage(maps.vt_tiles, entry.rows(tile), shared.v, pipeline, pair);
        pipeline.advance();
      }
      wait_for_loads(pipeline);
      increment(progress.work_tiles_done);
    }
  }

 private:
  struct Chunk {
    int nth_head;  // among the KV heads of the whole batch
    int tile;
    int channel;
  };

  struct Entry {
    int index;
    int phase;  // how many heads have used the entry before

    // A row of an entry is one channel of one KV tile.
    FAE_DEVICE TileRows rows(int tile, int first_channel = 0) const {
      return {0, {tile * Cfg::kHeadDimV, Cfg::kHeadDimV}, index, first_channel};
    }
  };

  FAE_DEVICE Entry entry_of(int nth_head) const {
    int const phase = floor_div(nth_head, params.vt_cache.count);
    return {nth_head - phase * params.vt_cache.count, phase};
  }

  FAE_DEVICE Chunk chunk_at(int index) const {
    int const tiles_each = params.vt_cache.tiles_each;
    int const nth_tile = floor_div(index, kChunks);
    int const nth_head = floor_div(nth_tile, tiles_each);
    return {nth_head, nth_tile - nth_head * tiles_each,
            (index - nth_tile * kChunks) * Cfg::kChunkCols};
  }

  // Returns false for a chunk past the last.
  FAE_DEVICE bool start_load(Chunk chunk) const {
    SeqlenInfo const& keys = params.layout.k;
    int const batch = floor_div(chunk.nth_head, keys.heads);
    if (batch >= params.layout.batch) return false;
    int const head = chunk.nth_head - batch * keys.heads;
    maps.v_chunks.load(shared.chunks.raw, PipelineState(shared.raw_pipeline).full(),
                       {batch, {0, keys.rows}, head, chunk.tile * Cfg::kTileKv},
                       CacheHint::EVICT_FIRST, chunk.channel / 2);
    return true;
  }

  FAE_DEVICE void transpose() const {
    using Half = Transposer<typename Config::RawChunk, typename Config::VChunk, Cfg::kTileKv / 2>;
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      Half(half).run(shared.chunks.raw, shared.chunks.transposed);
    }
    fence_async_proxy();
    __syncwarp();
  }

  FAE_DEVICE void write(Chunk chunk) const {
    Entry const entry = entry_of(chunk.nth_head);
    VtCache::Progress& progress = params.vt_cache.progress[entry.index];
    semaphore_wait(&progress.work_tiles_done, entry.phase * params.vt_cache.work_tiles_each);
    fence_bulk_copies();
    maps.vt_chunks.store(shared.chunks.transposed, entry.rows(chunk.tile, chunk.channel));
    wait_bulk_writes();
    increment(progress.chunks_written);
  }

  // Waits until the latest load into each stage has landed, after which the entry may be
  // overwritten. `pipeline` stands at the oldest stage.
  static FAE_DEVICE void wait_for_loads(PipelineState<Cfg::kVStages> pipeline) {
    for (int stage = 0; stage < Cfg::kVStages; ++stage, pipeline.advance()) {
      spin_until([&] { return pipeline.full().try_wait(pipeline.phase() ^ 1); });
    }
  }

  // Increments a semaphore once for the warp, after the warp's finished copies.
  static FAE_DEVICE void increment(int& counter) {
    fence_bulk_copies();
    __syncwarp();
    if (lane_index() == 0) semaphore_release(&counter);
    __syncwarp();
  }
};

template <class Cfg>
__global__ void clear_counters(VtCache const vt_cache) {
  pdl_wait_and_launch_dependents();
  if (threadIdx.x == 0) *vt_cache.next_chunk = 0;
  for (int entry = threadIdx.x; entry < vt_cache.count; entry += blockDim.x) {
    vt_cache.progress[entry] = {};
  }
}

template <class Cfg>
cudaError_t prepare_vt_cache(InferenceParams const& params, typename Fp8Config<Cfg>::Maps& maps,
                             cudaStream_t stream) {
  VtCache const& vt_cache = params.vt_cache;
  // TMA sees the cache as a tensor with one head for each entry.
  constexpr int kCols = Fp8Config<Cfg>::VTile::kCols;
  int64_t const entry_words = int64_t(vt_cache.tiles_each) * Cfg::kHeadDimV * kCols;
  TensorView const rows = {vt_cache.tiles, 0, kCols, entry_words, kCols};
  if (cudaError_t const error = maps.v_chunks.init(params.v, params.q)) return error;
  if (cudaError_t const error = maps.vt_chunks.init(rows, rows)) return error;
  if (cudaError_t const error = maps.vt_tiles.init(rows, rows)) return error;
  if (cudaError_t const error = maps.out.init(params.out, params.q)) return error;
  return launch<clear_counters<Cfg>>({.threads = 32, .use_pdl = params.use_pdl}, stream, vt_cache);
}

}  // namespace fae::sm90
