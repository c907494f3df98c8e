// The passes after a backward kernel: accumulators become 16-bit gradients, and dsinks is summed.
#include <algorithm>

#include "common/fragment.cuh"
#include "common/launch.cuh"
#include "common/passes.h"
#include "common/sync.cuh"

namespace fae {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;

struct Conversion {
  Accumulator from;
  Rows to;
  float scale;
  bool of_keys;
  bool only_blanks;  // the main kernel has written the other rows

  // Only small calls have parts. More warps there keep enough loads in flight.
  FAE_PORTABLE int warps_per_slab() const { return from.parts > 1 ? 4 : 1; }
  FAE_PORTABLE int64_t warps() const { return int64_t(from.slabs) * from.heads * warps_per_slab(); }
};

// One row of the grid for each gradient.
struct Conversions {
  Geometry geometry;
  Window window;
  WorkQueue const* ragged_queue;  // null for a dense batch
  Conversion each[3];
};

// Rows g and g + 8 of one block of 8 columns, summed over the parts.
FAE_DEVICE void load_row_pair(Accumulator const& from, int head, int slab, int block, int g,
                              float (&rows)[2][8]) {
#pragma unroll 2
  for (int part = 0; part < from.parts; ++part) {
    auto const* floats = reinterpret_cast<float4 const*>(from.slab(head, slab, part) +
                                                         block * Accumulator::kBlockFloats);
    // values[t][r] is value r of lane 4g + t when lane-major, and its transpose when not.
    float values[4][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      reinterpret_cast<float4&>(values[i]) = floats[from.lane_major ? 4 * g + i : 8 * i + g];
    }
#pragma unroll
    for (int t = 0; t < 4; ++t) {
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        rows[half_of(r)][2 * t + col_of(r)] += from.lane_major ? values[t][r] : values[r][t];
      }
    }
  }
}

// A warp converts one slab of one head, or every fourth run of 32 columns of it.
template <DType kDType>
__global__ void __launch_bounds__(kThreads) convert(__grid_constant__ Conversions const all) {
  Conversion const& job = all.each[blockIdx.y];
  Accumulator const& from = job.from;
  int64_t const warp = int64_t(blockIdx.x) * kWarps + threadIdx.x / 32;
  wait_for_earlier_kernels();
  if (warp >= job.warps() || (all.ragged_queue && !all.ragged_queue->rooms_are_valid)) return;
  // The last sequences go first: they were written last, and may still be in L2.
  unsigned const index = job.warps() - 1 - warp;
  int const first_block = index % job.warps_per_slab() * 4 + lane_index() % 4;
  int const slab = index / job.warps_per_slab() / from.heads;
  int const head = index / job.warps_per_slab() % from.heads;

  Side const& side = job.of_keys ? all.geometry.k : all.geometry.q;
  auto const first_slab = [&](int b) { return from.first_slab(b, side.room(b).start); };
  int const batch =
      side.offsets ? last_at_most(all.geometry.batch, slab, first_slab) : slab / from.slabs_each;
  if (batch < 0) return;
  Sequence const sequence = all.geometry.sequence(batch);
  Span const span = job.of_keys ? sequence.k : sequence.q;
  int const g = lane_index() / 4;
  int const row = (slab - first_slab(batch)) * Accumulator::kSlabRows + g;
  if (row >= span.len) return;
  // No key tile may have written a query that sees none. Such queries come first in a sequence.
  Mask const mask(all.window, sequence);
  bool const is_blank[] = {!job.of_keys && mask.keys_of(row).empty(),
                           !job.of_keys && mask.keys_of(lesser(row + 8, span.len - 1)).empty()};

  if (job.only_blanks && !is_blank[0]) return;

  for (int block = first_block; 8 * block < job.to.cols; block += 4 * job.warps_per_slab()) {
    float rows[2][8] = {};
    if (!is_blank[1] && !job.only_blanks) load_row_pair(from, head, slab, block, g, rows);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row + 8 * half >= span.len || (job.only_blanks && !is_blank[half])) break;
      auto const word = [&](int i) {
        return is_blank[half] ? 0
                              : pack_pair<kDType>(rows[half][2 * i] * job.scale,
                                                  rows[half][2 * i + 1] * job.scale);
      };
      reinterpret_cast<uint4*>(job.to.at(batch, span.start + row + 8 * half, head))[block] = {
          word(0), word(1), word(2), word(3)};
    }
  }
}

// A block sums one head, in a fixed order: the sink is a key whose value is 0.
__global__ void __launch_bounds__(kThreads) sum_dsinks(__grid_constant__ BackwardParams const p) {
  __shared__ float warp_sums[kWarps];
  wait_for_earlier_kernels();
  int const head = blockIdx.x;
  Side const& queries = p.geometry.q;
  float const sink = p.sinks(head);
  float sum = 0.f;
  int64_t const rows = int64_t(queries.offsets ? 1 : p.geometry.batch) * queries.rows;
  for (int64_t i = threadIdx.x; i < rows; i += kThreads) {
    int const batch = i / queries.rows;
    int const row = i % queries.rows;
    float const lse = p.lse(batch, head, row);
    if (lse != -kInfinity) sum -= expf(sink - lse) * p.delta(batch, head, row);
  }
  for (int distance = 1; distance < 32; distance *= 2) {
    sum += __shfl_xor_sync(kWholeWarp, sum, distance);
  }
  if (lane_index() == 0) warp_sums[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < kWarps; ++warp) sum += warp_sums[warp];
  p.dsinks(head) = sum;
}

bool may_have_blank_queries(BackwardParams const& p) {
  Sequence const dense = {0, {0, p.geometry.q.rows}, {0, p.geometry.k.rows}};
  return p.schedule.ragged || Mask(p.window, dense).keys_of(0).empty();
}

cudaError_t launch_convert(BackwardParams const& p, cudaStream_t stream) {
  Conversions all = {p.geometry, p.window, p.schedule.ragged ? p.schedule.queue : nullptr, {}};
  int count = 0;
  if (!p.last_turn_finishes || may_have_blank_queries(p)) {
    all.each[count++] = {p.dq_acc, p.dq, p.score.scale, false, p.last_turn_finishes};
  }
  if (p.schedule.splits > 1) {
    all.each[count++] = {p.dk_acc, p.dk, p.score.scale, true, false};
    all.each[count++] = {p.dv_acc, p.dv, p.dropout.keep_scale, true, false};
  }
  int64_t warps = 0;
  for (int i = 0; i < count; ++i) warps = std::max(warps, all.each[i].warps());
  if (warps == 0) return cudaSuccess;
  LaunchShape const shape = {.blocks = dim3((warps + kWarps - 1) / kWarps, count),
                             .threads = kThreads,
                             .overlap = p.overlap_launches};
  return p.dtype == DType::fp16 ? launch<convert<DType::fp16>>(shape, stream, all)
                                : launch<convert<DType::bf16>>(shape, stream, all);
}

}  // namespace

cudaError_t launch_backward_finish(BackwardParams const& params, cudaStream_t stream) {
  if (cudaError_t const error = launch_convert(params, stream)) return error;
  if (!params.dsinks || params.geometry.q.heads == 0) return cudaSuccess;
  return launch<sum_dsinks>({.blocks = dim3(params.geometry.q.heads),
                             .threads = kThreads,
                             .overlap = params.overlap_launches},
                            stream, params);
}

}  // namespace fae
