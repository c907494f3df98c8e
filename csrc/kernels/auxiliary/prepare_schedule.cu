// The kernel that runs first when lengths are known only on the device. Block 0 writes the
// WorkQueue. The others fill the rows that no main kernel will write.
#include "common/params/auxiliary.h"
#include "common/ptx/sync.cuh"
#include "common/schedule/sm_partition.h"
#include "common/util/launch.cuh"
#include "common/util/warp.cuh"
#include "kernels/fill_padding.cuh"

namespace fae {
namespace {

constexpr int kThreads = 512;

// Leaves out of the queue what the decode kernel takes.
struct PrefillGeometry : CacheGeometry {
  DecodeLine line;
  Window window;

  FAE_DEVICE Sequence sequence(int b) const {
    Sequence const sequence = CacheGeometry::sequence(b);
    return line.takes(sequence) ? Sequence{b, {0, 0}, {0, 0}} : sequence;
  }
};

template <class Sequences>
struct Preparation {
  Sequences geometry;
  Schedule schedule;
  Results of_queries;
  Results of_keys;
  int* error_word;

  FAE_DEVICE void report(fae_index_error error) const {
    if (error != FAE_INDEX_OK && error_word && blockIdx.x == 0) *error_word = error;
  }
};

// A counting sort by the length that a tile walks along, in eighths of an octave, longest first.
// Ties land in any order, which changes no result.
template <class Sequences>
__device__ void sort_sequences(Preparation<Sequences> const& p) {
  __shared__ int places[kThreads];
  auto const bucket_of = [&](Sequence const& s) {
    float const length = 1 + (p.schedule.over_keys ? s.q.len : s.k.len);
    return kThreads - 1 - ((__float_as_int(length) - __float_as_int(1.f)) >> 20);
  };
  places[threadIdx.x] = 0;
  __syncthreads();
  for (int b = threadIdx.x; b < p.geometry.batch; b += kThreads) {
    if (!p.geometry.is_valid(b)) p.report(p.geometry.fault(b));
    atomicAdd(&places[bucket_of(p.geometry.sequence(b))], 1);
  }
  __syncthreads();
  int sequences = 0;
  places[threadIdx.x] = sum_before<kThreads>(places[threadIdx.x], sequences);
  __syncthreads();
  for (int b = threadIdx.x; b < p.geometry.batch; b += kThreads) {
    Sequence const sequence = p.geometry.sequence(b);
    p.schedule.queued()[atomicAdd(&places[bucket_of(sequence)], 1)].sequence = sequence;
  }
  __syncthreads();
}

// Returns the number of tiles.
template <class Sequences>
__device__ int number_tiles(Preparation<Sequences> const& p) {
  int tiles = 0;
  for (int first = 0; first < p.geometry.batch; first += kThreads) {
    bool const exists = first + threadIdx.x < p.geometry.batch;
    QueuedSequence* entry = p.schedule.queued() + first + threadIdx.x;
    int const earlier = tiles;
    int const before = sum_before<kThreads>(exists ? p.schedule.tiles(entry->sequence) : 0, tiles);
    if (exists) entry->first_tile = earlier + before;
  }
  return tiles;
}

__device__ int spared_blocks(Preparation<Geometry> const&, int) { return 0; }

__device__ int spared_blocks(Preparation<PrefillGeometry> const& p, int tiles) {
  PrefillGeometry const& g = p.geometry;
  if (g.line.blocks() == 0) return 0;
  MixedLoad mine, all;
  for (int b = threadIdx.x; b < g.batch; b += kThreads) {
    mine.add(g, g.window, g.line, g.CacheGeometry::sequence(b));
  }
  sum_before<kThreads>(mine.prefill, all.prefill);
  sum_before<kThreads>(mine.decode, all.decode);
  return all.spared_blocks(p.schedule.blocks, tiles * g.q.heads >> p.schedule.abreast_log2);
}

template <class Sequences>
__global__ void __launch_bounds__(kThreads)
    prepare(__grid_constant__ Preparation<Sequences> const p) {
  wait_for_earlier_kernels();
  auto const report = [&](fae_index_error error) { p.report(error); };
  bool const rooms_valid = rooms_are_valid<kThreads>(p.geometry, report);
  if (blockIdx.x > 0) {
    fill_gaps<kThreads>(p.geometry, p.geometry.q, p.of_queries, rooms_valid, 1);
    fill_gaps<kThreads>(p.geometry, p.geometry.k, p.of_keys, rooms_valid, 1);
    return;
  }
  WorkQueue queue = {.rooms_are_valid = rooms_valid};
  if (rooms_valid) {
    sort_sequences(p);
    queue.tiles = number_tiles(p);
    queue.spared_blocks = spared_blocks(p, queue.tiles);
  }
  if (threadIdx.x == 0) *p.schedule.queue = queue;
}

template <class Sequences>
cudaError_t launch_prepare(ForwardParams const& params, Sequences const& g, int rows_each,
                           Results const& of_queries, Results const& of_keys, cudaStream_t stream) {
  int const fill_blocks = blocks_to_fill(g, rows_each);
  return launch<prepare<Sequences>>(
      {.blocks = dim3(1 + fill_blocks), .threads = kThreads, .overlap = params.overlap_launches},
      stream, Preparation<Sequences>{g, params.schedule, of_queries, of_keys, params.error_word});
}

}  // namespace

cudaError_t launch_prepare(InferenceParams const& params, cudaStream_t stream) {
  Geometry const& g = params.geometry;
  Results const results = {{params.out}, params.lse};
  if (!params.is_cache) {
    return launch_prepare(params, g, g.q.rows, results, {}, stream);
  }
  PrefillGeometry const sequences = {params.cache_geometry(), params.line, params.window};
  return launch_prepare(params, sequences, g.q.rows, results, {}, stream);
}

cudaError_t launch_prepare(BackwardParams const& params, cudaStream_t stream) {
  Geometry const& g = params.geometry;
  return launch_prepare(params, g, greater(g.q.rows, g.k.rows), {{params.dq}},
                        {{params.dk, params.dv}}, stream);
}

}  // namespace fae
