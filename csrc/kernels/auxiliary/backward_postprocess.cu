// The postprocess kernels, which run after a backward kernel if the call needs them:
//
// - `fold_partials` sums many partials of an accumulator into a few, for `convert` to finish.
// - `convert` scales the fp32 accumulators and rounds them to 16-bit gradients: dq, unless the main
//   kernel has finished it, and dk and dv if their main loop was split or went in rounds.
// - `zero_fully_masked_dq` zeroes the dq of fully masked rows, if `convert` does not run for dq.
// - `sum_dsinks` and `finish_dsinks` compute the gradient of the attention sinks.
#include <algorithm>

#include "common/params/auxiliary.h"
#include "common/ptx/memory.cuh"
#include "common/ptx/sync.cuh"
#include "common/schedule/dq_order.h"
#include "common/util/fragment.cuh"
#include "common/util/launch.cuh"

namespace fae {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;

// One gradient to convert.
struct Conversion {
  Accumulator from;
  TensorView to;
  float scale;
  bool of_keys;

  // Only small calls have several partials. More warps per slab then keep enough loads in flight.
  FAE_PORTABLE int warps_per_slab() const { return from.parts > 1 ? 4 : 1; }
  FAE_PORTABLE int64_t warps() const { return int64_t(from.slabs) * from.heads * warps_per_slab(); }
};

// blockIdx.y chooses the gradient.
struct Conversions {
  BatchLayout layout;
  Window window;
  WorkQueue const* varlen_queue;  // null if no prepare kernel has run
  Conversion each[3];
};

// Many partials mean a small gradient, and so few warps of `convert`, each with a long chain of
// loads. Partial p is therefore first added to partial p % kFoldedParts, by many more threads.
constexpr int kFoldedParts = 4;

bool needs_folding(Accumulator const& acc) { return acc.parts > Accumulator::kMaxUnfoldedParts; }

// blockIdx.y chooses the gradient, and blockIdx.z the partial that takes the sum.
__global__ void __launch_bounds__(kThreads) fold_partials(__grid_constant__ Conversions const all) {
  Accumulator const& acc = all.each[blockIdx.y].from;
  int64_t const index = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  pdl_wait_and_launch_dependents();
  if (4 * index >= acc.floats_per_part()) return;
  auto const vector_of = [&](int part) {
    return reinterpret_cast<float4*>(acc.slab(0, 0, part)) + index;
  };
  float4 sum = {};
#pragma unroll 8
  for (int part = blockIdx.z; part < acc.parts; part += kFoldedParts) {
    float4 const term = *vector_of(part);
    sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
  }
  *vector_of(blockIdx.z) = sum;
}

// Adds rows g and g + 8 of one block of 8 columns to `rows`, summed over the partials in order.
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

// What a lane converts: rows `row` and `row + 8` of a sequence, from block `first_block` of the
// columns on.
struct LaneRows {
  Sequence sequence;
  Span span;
  int head;
  int slab;
  int row;
  int first_block;
};

// A warp converts one slab of one head, or with four warps per slab, every fourth run of 32 columns
// of it. Returns false if the lane has no row.
FAE_DEVICE bool find_lane_rows(BatchLayout const& layout, Conversion const& job, unsigned warp,
                               LaneRows& lane_rows) {
  Accumulator const& from = job.from;
  lane_rows.first_block = warp % job.warps_per_slab() * 4 + lane_index() % 4;
  lane_rows.slab = warp / job.warps_per_slab() / from.heads;
  lane_rows.head = warp / job.warps_per_slab() % from.heads;

  SeqlenInfo const& seqlens = job.of_keys ? layout.k : layout.q;
  auto const first_slab = [&](int b) { return from.first_slab(b, seqlens.extent(b).start); };
  int const batch = seqlens.cu_seqlens ? last_at_most(layout.batch, lane_rows.slab, first_slab)
                                       : lane_rows.slab / from.slabs_each;
  if (batch < 0 || !seqlens.extent_is_valid(batch)) return false;
  lane_rows.sequence = layout.sequence(batch);
  lane_rows.span = job.of_keys ? lane_rows.sequence.k : lane_rows.sequence.q;
  lane_rows.row = (lane_rows.slab - first_slab(batch)) * Accumulator::kSlabRows + lane_index() / 4;
  return lane_rows.row < lane_rows.span.len;
}

template <DType kDType>
FAE_DEVICE uint4 pack_row(float const (&row)[8], float scale) {
  auto const word = [&](int i) {
    return pack_pair<kDType>(row[2 * i] * scale, row[2 * i + 1] * scale);
  };
  return {word(0), word(1), word(2), word(3)};
}

template <DType kDType>
FAE_DEVICE void convert_rows(Window window, Conversion const& job, LaneRows const& lane_rows) {
  auto const& [sequence, span, head, slab, row, first_block] = lane_rows;
  // The dq_acc of a fully masked row may never have been written.
  FullyMaskedRows const masked_rows(Mask(window, sequence));

  bool const fully_masked[] = {!job.of_keys && masked_rows.contains(row),
                               !job.of_keys && masked_rows.contains(min(row + 8, span.len - 1))};

  for (int block = first_block; 8 * block < job.to.cols; block += 4 * job.warps_per_slab()) {
    float rows[2][8] = {};
    // Skip the loads if both rows are fully masked.
    if (!fully_masked[1] || (!masked_rows.come_first() && !fully_masked[0]))
      load_row_pair(job.from, head, slab, block, lane_index() / 4, rows);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (row + 8 * half >= span.len) break;
      uint16_t* const to = job.to.at(sequence.batch, span.start + row + 8 * half, head);
      reinterpret_cast<uint4*>(to)[block] =
          fully_masked[half] ? uint4{} : pack_row<kDType>(rows[half], job.scale);
    }
  }
}

// Tells L2 not to write back the sums that have been read. A small call's sums then never leave L2,
// which gains 1.5% (H200).
FAE_DEVICE void discard_rows(Conversion const& job, LaneRows const& lane_rows) {
  int const first = lane_index() / 4 * kLineFloats;
  if (first >= Accumulator::kBlockFloats) return;
  for (int part = 0; part < job.from.parts; ++part) {
    float* const slab = job.from.slab(lane_rows.head, lane_rows.slab, part);
    for (int block = lane_rows.first_block; 8 * block < job.to.cols;
         block += 4 * job.warps_per_slab()) {
      discard_line(slab + block * Accumulator::kBlockFloats + first);
    }
  }
}

template <DType kDType>
__global__ void __launch_bounds__(kThreads) convert(__grid_constant__ Conversions const all) {
  Conversion const& job = all.each[blockIdx.y];
  int64_t const warp = int64_t(blockIdx.x) * kWarps + threadIdx.x / 32;
  pdl_wait_and_launch_dependents();
  if (warp >= job.warps() || (all.varlen_queue && !all.varlen_queue->extents_are_valid)) return;
  // The last sequences go first: they were written last, and may still be in L2.
  LaneRows lane_rows;
  if (find_lane_rows(all.layout, job, job.warps() - 1 - warp, lane_rows))
    convert_rows<kDType>(all.window, job, lane_rows);
  __syncwarp();
  discard_rows(job, lane_rows);
}

// A main kernel that writes dq itself may leave out fully masked rows. The CTAs of one column of
// the grid share those of one sequence, and a warp zeroes one head of one row at a time.
__global__ void __launch_bounds__(kThreads)
    zero_fully_masked_dq(__grid_constant__ BackwardParams const p) {
  pdl_wait_and_launch_dependents();
  if (p.schedule.varlen && !p.schedule.queue->extents_are_valid) return;
  Sequence const sequence = p.layout.sequence(blockIdx.x);
  FullyMaskedRows const masked_rows(Mask(p.window, sequence));
  int const heads = p.layout.q.heads;
  for (int64_t nth = blockIdx.y * kWarps + threadIdx.x / 32;; nth += gridDim.y * kWarps) {
    int const row = nth / heads;
    if (row >= sequence.q.len) return;
    if (!masked_rows.contains(row)) {
      if (masked_rows.come_first()) return;
      continue;
    }
    uint16_t* const to = p.dq.at(sequence.batch, sequence.q.start + row, nth % heads);
#pragma unroll 1
    for (int i = lane_index(); 8 * i < p.dq.cols; i += 32) reinterpret_cast<uint4*>(to)[i] = {};
  }
}

// The sum over the CTA's threads, in a fixed order. Only thread 0 gets it.
FAE_DEVICE float cta_sum(float value) {
  __shared__ float warp_sums[kWarps];
  for (int distance = 1; distance < 32; distance *= 2) {
    value += __shfl_xor_sync(kWholeWarp, value, distance);
  }
  if (lane_index() == 0) warp_sums[threadIdx.x / 32] = value;
  __syncthreads();
  for (int warp = 1; warp < kWarps; ++warp) value += warp_sums[warp];
  return value;
}

// A sink is a key whose value is 0, so its dS is -P * delta, and dsinks is the sum of that over all
// rows. The CTAs of one column of the grid share the rows of one head. No sum uses atomics, so the
// result is deterministic.
__global__ void __launch_bounds__(kThreads) sum_dsinks(__grid_constant__ BackwardParams const p) {
  pdl_wait_and_launch_dependents();
  int const head = blockIdx.x;
  SeqlenInfo const& queries = p.layout.q;
  float const sink = p.sinks(head);
  float sum = 0.f;
  int64_t const rows = int64_t(queries.cu_seqlens ? 1 : p.layout.batch) * queries.rows;
  for (int64_t i = blockIdx.y * kThreads + threadIdx.x; i < rows; i += gridDim.y * kThreads) {
    int const batch = i / queries.rows;
    int const row = i % queries.rows;
    float const lse = p.lse(batch, head, row);
    float const delta = p.delta(batch, head, row);
    sum -= lse == -kInfinity ? 0.f : expf(sink - lse) * delta;
  }
  sum = cta_sum(sum);
  if (threadIdx.x > 0) return;
  (gridDim.y > 1 ? p.dsinks_partials[head * gridDim.y + blockIdx.y] : p.dsinks(head)) = sum;
}

__global__ void __launch_bounds__(kThreads)
    finish_dsinks(__grid_constant__ BackwardParams const p) {
  pdl_wait_and_launch_dependents();
  int const head = blockIdx.x;
  float sum = 0.f;
  for (int cta = threadIdx.x; cta < p.dsinks_ctas; cta += kThreads) {
    sum += p.dsinks_partials[head * p.dsinks_ctas + cta];
  }
  sum = cta_sum(sum);
  if (threadIdx.x == 0) p.dsinks(head) = sum;
}

bool may_have_fully_masked_rows(BackwardParams const& p) {
  Sequence const dense = {0, {0, p.layout.q.rows}, {0, p.layout.k.rows}};
  FullyMaskedRows const masked_rows(Mask(p.window, dense));
  return p.schedule.varlen || !masked_rows.come_first() || masked_rows.contains(0);
}

cudaError_t launch_zero_fully_masked_dq(BackwardParams const& p, cudaStream_t stream) {
  if (!p.last_writer_finishes || p.dq_acc.floats() == 0 || p.layout.batch == 0 ||
      !may_have_fully_masked_rows(p))
    return cudaSuccess;
  constexpr int kCtas = 512;  // enough to keep the memory busy
  return launch<zero_fully_masked_dq>(
      {.grid = dim3(p.layout.batch, ceil_div(kCtas, p.layout.batch)),
       .threads = kThreads,
       .use_pdl = p.use_pdl},
      stream, p);
}

// Leaves `all` with the number of partials that remain.
cudaError_t launch_fold_partials(Conversions& all, bool use_pdl, cudaStream_t stream) {
  Conversions folded = {};
  int count = 0;
  int64_t vectors = 0;
  for (Conversion& job : all.each) {
    if (!needs_folding(job.from)) continue;
    folded.each[count++] = job;
    vectors = std::max(vectors, job.from.floats_per_part() / 4);
    job.from.parts = kFoldedParts;
  }
  if (vectors == 0) return cudaSuccess;
  return launch<fold_partials>(
      {.grid = dim3((vectors + kThreads - 1) / kThreads, count, kFoldedParts),
       .threads = kThreads,
       .use_pdl = use_pdl},
      stream, folded);
}

cudaError_t launch_convert(BackwardParams const& p, cudaStream_t stream) {
  Conversions all = {p.layout, p.window, p.schedule.varlen ? p.schedule.queue : nullptr, {}};
  int count = 0;
  if (!p.last_writer_finishes) all.each[count++] = {p.dq_acc, p.dq, p.score.scale, false};
  if (p.dk_acc.data) {
    all.each[count++] = {p.dk_acc, p.dk, p.score.scale, true};
    all.each[count++] = {p.dv_acc, p.dv, p.dropout.keep_scale, true};
  }
  if (cudaError_t const error = launch_fold_partials(all, p.use_pdl, stream)) return error;
  int64_t warps = 0;
  for (int i = 0; i < count; ++i) warps = std::max(warps, all.each[i].warps());
  if (warps == 0) return cudaSuccess;
  LaunchShape const shape = {.grid = dim3((warps + kWarps - 1) / kWarps, count),
                             .threads = kThreads,
                             .use_pdl = p.use_pdl};
  return p.dtype == DType::fp16 ? launch<convert<DType::fp16>>(shape, stream, all)
                                : launch<convert<DType::bf16>>(shape, stream, all);
}

cudaError_t launch_dsinks(BackwardParams const& p, cudaStream_t stream) {
  if (!p.dsinks || p.layout.q.heads == 0) return cudaSuccess;
  LaunchShape shape = {
      .grid = dim3(p.layout.q.heads, p.dsinks_ctas), .threads = kThreads, .use_pdl = p.use_pdl};
  if (cudaError_t const error = launch<sum_dsinks>(shape, stream, p)) return error;
  shape.grid.y = 1;
  return p.dsinks_ctas > 1 ? launch<finish_dsinks>(shape, stream, p) : cudaSuccess;
}

}  // namespace

cudaError_t launch_backward_postprocess(BackwardParams const& params, cudaStream_t stream) {
  if (cudaError_t const error = launch_convert(params, stream)) return error;
  if (cudaError_t const error = launch_zero_fully_masked_dq(params, stream)) return error;
  return launch_dsinks(params, stream);
}

cudaError_t launch_short_postprocess(BackwardParams const& params, cudaStream_t stream) {
  if (cudaError_t const error = launch_convert(params, stream)) return error;
  if (params.schedule.varlen) {
    if (cudaError_t const error = launch_check_and_fill(params, stream)) return error;
  }
  return launch_dsinks(params, stream);
}

}  // namespace fae
