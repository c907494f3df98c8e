// The kernel that runs first when lengths are known only on the device, or items are claimed from a
// queue. Block 0 writes the WorkQueue. The others fill the rows that no main kernel will write.
#include <algorithm>

#include "common/fragment.cuh"
#include "common/launch.cuh"
#include "common/passes.h"
#include "common/sync.cuh"
#include "flashattn_ext.h"

namespace fae {
namespace {

constexpr int kThreads = 512;
constexpr int kMaxFillBlocks = 128;

// The results on one side of the call. Absent ones have no columns.
struct Results {
  Rows tensors[2];
  Strided<float> lse;
};

struct Preparation {
  Geometry geometry;
  Schedule schedule;
  Results of_queries;
  Results of_keys;
  int* error_word;

  FAE_DEVICE void report(fae_index_error error) const {
    if (error_word && blockIdx.x == 0) *error_word = error;
  }
};

// Every block checks for itself, which costs less than waiting for one that did.
__device__ bool rooms_are_valid(Preparation const& p) {
  bool valid = true;
  for (int b = threadIdx.x; b < p.geometry.batch; b += kThreads) {
    bool const q_is_valid = p.geometry.q.room_is_valid(b);
    if (q_is_valid && p.geometry.k.room_is_valid(b)) continue;
    p.report(q_is_valid ? FAE_BAD_CU_SEQLENS_K : FAE_BAD_CU_SEQLENS_Q);
    valid = false;
  }
  return __syncthreads_and(valid);
}

// The sum of `value` over the block's earlier threads. Adds the sum over all of them to `total`.
__device__ int sum_before(int value, int& total) {
  __shared__ int warp_sums[kThreads / 32];
  int through = value;
  for (int distance = 1; distance < 32; distance *= 2) {
    int const earlier = __shfl_up_sync(kWholeWarp, through, distance);
    if (lane_index() >= distance) through += earlier;
  }
  __syncthreads();
  if (lane_index() == 31) warp_sums[threadIdx.x / 32] = through;
  __syncthreads();
  int before = through - value;
  for (int warp = 0; warp < kThreads / 32; ++warp) {
    if (warp < threadIdx.x / 32) before += warp_sums[warp];
    total += warp_sums[warp];
  }
  return before;
}

// A counting sort by the length that a tile walks along, in eighths of an octave, longest first.
// Ties land in any order, which changes no result.
__device__ void sort_sequences(Preparation const& p) {
  __shared__ int places[kThreads];
  auto const bucket_of = [&](Sequence const& s) {
    float const length = 1 + (p.schedule.over_keys ? s.q.len : s.k.len);
    return kThreads - 1 - ((__float_as_int(length) - __float_as_int(1.f)) >> 20);
  };
  places[threadIdx.x] = 0;
  __syncthreads();
  for (int b = threadIdx.x; b < p.geometry.batch; b += kThreads) {
    if (!p.geometry.is_valid(b)) {
      p.report(p.geometry.q.used_is_valid(b) ? FAE_BAD_SEQUSED_K : FAE_BAD_SEQUSED_Q);
    }
    atomicAdd(&places[bucket_of(p.geometry.sequence(b))], 1);
  }
  __syncthreads();
  int sequences = 0;
  places[threadIdx.x] = sum_before(places[threadIdx.x], sequences);
  __syncthreads();
  for (int b = threadIdx.x; b < p.geometry.batch; b += kThreads) {
    Sequence const sequence = p.geometry.sequence(b);
    p.schedule.queued()[atomicAdd(&places[bucket_of(sequence)], 1)].sequence = sequence;
  }
  __syncthreads();
}

// Returns the number of tiles.
__device__ int number_tiles(Preparation const& p) {
  int tiles = 0;
  for (int first = 0; first < p.geometry.batch; first += kThreads) {
    bool const exists = first + threadIdx.x < p.geometry.batch;
    QueuedSequence* entry = p.schedule.queued() + first + threadIdx.x;
    int const earlier = tiles;
    int const before = sum_before(exists ? p.schedule.tiles(entry->sequence) : 0, tiles);
    if (exists) entry->first_tile = earlier + before;
  }
  return tiles;
}

enum class RowKind { used, unused, invalid };

__device__ RowKind kind_of_row(Geometry const& geometry, Side const& side, int batch, int row) {
  if (side.offsets) {
    batch = last_at_most(geometry.batch + 1, row, [&](int b) { return side.offsets(b); });
    if (batch < 0 || batch == geometry.batch) return RowKind::unused;
  }
  if (!geometry.is_valid(batch)) return RowKind::invalid;
  Span const span = side.span(batch);
  return row - span.start < span.len ? RowKind::used : RowKind::unused;
}

// By one warp: all heads of one row.
__device__ void fill_row(Results const& results, int heads, int batch, int row, bool invalid) {
  uint32_t const bits = invalid ? 0x7fff7fff : 0;  // NaN in both 16-bit formats and in fp32
  for (Rows const& tensor : results.tensors) {
    int const chunks = tensor.cols / 8;
    for (int64_t i = lane_index(); i < int64_t(heads) * chunks; i += 32) {
      reinterpret_cast<uint4*>(tensor.at(batch, row, i / chunks))[i % chunks] = {bits, bits, bits,
                                                                                 bits};
    }
  }
  for (int head = lane_index(); results.lse && head < heads; head += 32) {
    results.lse(batch, head, row) = invalid ? __uint_as_float(bits) : -kInfinity;
  }
}

// Each lane judges one row; then the warp fills those that need it.
__device__ void fill_gaps(Geometry const& geometry, Side const& side, Results const& results,
                          bool rooms_valid) {
  if (results.tensors[0].cols == 0) return;
  int64_t const rows = int64_t(side.offsets ? 1 : geometry.batch) * side.rows;
  int const warps = (gridDim.x - 1) * (kThreads / 32);
  int const warp = threadIdx.x / 32 * (gridDim.x - 1) + blockIdx.x - 1;
  // Lanes take rows far apart, so that all warps share a long run of padding.
  for (int64_t first = warp; first < rows; first += int64_t(32) * warps) {
    int64_t const mine = first + int64_t(lane_index()) * warps;
    int const batch = mine / side.rows;
    int const row = mine % side.rows;
    RowKind kind = RowKind::used;
    if (mine < rows)
      kind = rooms_valid ? kind_of_row(geometry, side, batch, row) : RowKind::invalid;
    for (unsigned todo = __ballot_sync(kWholeWarp, kind != RowKind::used); todo; todo &= todo - 1) {
      auto const fetch = [&](int value) { return __shfl_sync(kWholeWarp, value, __ffs(todo) - 1); };
      fill_row(results, side.heads, fetch(batch), fetch(row), fetch(kind == RowKind::invalid));
    }
  }
}

__global__ void __launch_bounds__(kThreads) prepare(__grid_constant__ Preparation const p) {
  wait_for_earlier_kernels();
  bool const rooms_valid = p.schedule.ragged && rooms_are_valid(p);
  if (blockIdx.x > 0) {
    fill_gaps(p.geometry, p.geometry.q, p.of_queries, rooms_valid);
    fill_gaps(p.geometry, p.geometry.k, p.of_keys, rooms_valid);
    return;
  }
  int tiles = 0;
  if (rooms_valid) {
    sort_sequences(p);
    tiles = number_tiles(p);
  }
  if (threadIdx.x == 0) *p.schedule.queue = {0, tiles, rooms_valid, 0};
}

cudaError_t launch_prepare(ForwardParams const& params, Results const& of_queries,
                           Results const& of_keys, cudaStream_t stream) {
  Geometry const& g = params.geometry;
  int64_t const rows = int64_t(g.q.offsets ? 1 : g.batch) * greater(g.q.rows, g.k.rows);
  int const fill_blocks =
      params.schedule.ragged ? std::min<int64_t>((rows + 63) / 64, kMaxFillBlocks) : 0;
  return launch<prepare>(
      {.blocks = dim3(1 + fill_blocks), .threads = kThreads, .overlap = params.overlap_launches},
      stream, Preparation{g, params.schedule, of_queries, of_keys, params.error_word});
}

}  // namespace

cudaError_t launch_prepare(ForwardParams const& params, cudaStream_t stream) {
  return launch_prepare(params, {{params.out}, params.lse}, {}, stream);
}

cudaError_t launch_prepare(BackwardParams const& params, cudaStream_t stream) {
  return launch_prepare(params, {{params.dq}}, {{params.dk, params.dv}}, stream);
}

}  // namespace fae
