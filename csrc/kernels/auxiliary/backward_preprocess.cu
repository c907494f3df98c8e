// The preprocess kernel, which runs before every backward kernel. It has three jobs:
//
// - It computes delta = sum(dout * out) - dlse for every row: the D of the FlashAttention papers.
//   This takes no notice of where the sequences lie, since the delta of a padding row is never
//   read.
// - It zeroes what the main kernel adds to: the work counter, the dQ semaphores, and dq_acc unless
//   the first writer of each tile stores (schedule/dq_order.h).
// - For the sm90 kernels, it writes the list of work descriptors (schedule/backward_work.h).
#include "common/params/auxiliary.h"
#include "common/ptx/sync.cuh"
#include "common/schedule/backward_work.h"
#include "common/util/fragment.cuh"
#include "common/util/launch.cuh"

namespace fae {
namespace {

constexpr int kThreads = 256;

// How a CTA reads rows of at most kCols values. A lane loads 16 bytes at a time.
template <int kCols>
struct RowLoads {
  static constexpr int kLanesPerRow = min(kCols / 8, 8);  // at most a whole cache line
  static constexpr int kRowsAtOnce = kThreads / kLanesPerRow;
  static constexpr int kLineCols = 8 * kLanesPerRow;
  static constexpr int kLines = kCols / kLineCols;
  // A row of 64 values gives a lane too few loads to keep the memory busy, so a lane then takes two
  // rows. Narrower rows stay at 64 for each CTA, since their sequences are often that short.
  static constexpr int kRowsPerLane = kCols == 64 ? 2 : 1;
};

template <DType kDType>
FAE_DEVICE float dot(uint4 a, uint4 b) {
  uint32_t const a_words[] = {a.x, a.y, a.z, a.w};
  uint32_t const b_words[] = {b.x, b.y, b.z, b.w};
  float sum = 0.f;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float2 const x = unpack_pair<kDType>(a_words[i]);
    float2 const y = unpack_pair<kDType>(b_words[i]);
    sum = fmaf(x.x, y.x, fmaf(x.y, y.y, sum));
  }
  return sum;
}

// Of `count` values, each CTA zeroes its own `per_cta` consecutive ones.
template <class T>
FAE_DEVICE void zero_cta_range(T* values, int64_t count, int cta, int per_cta) {
  int64_t const begin = int64_t(cta) * per_cta;
  for (int i = threadIdx.x; i < per_cta && begin + i < count; i += kThreads) values[begin + i] = {};
}

// How the jobs are divided among the CTAs.
struct Partition {
  int list_ctas;   // the first CTAs, which run `prepare_work`
  int row_blocks;  // per batch entry and head
  int dq_vectors;  // float4s of dq_acc that each other CTA zeroes
  int semaphores;  // likewise
};

FAE_PORTABLE int64_t semaphore_count(BackwardParams const& p) {
  return p.dq_semaphores ? p.semaphore_count() : 0;
}

// Computes delta for one block of rows of one head, and zeroes the CTA's part of the workspace
// while its loads are in flight.
template <DType kDType, int kCols>
FAE_DEVICE void process_rows(BackwardParams const& p, Partition const& partition, int cta) {
  using Loads = RowLoads<kCols>;
  constexpr int kRows = Loads::kRowsPerLane, kLines = Loads::kLines,
                kLanesPerRow = Loads::kLanesPerRow;
  // Heads are innermost, as they usually are in memory.
  int const head = unsigned(cta) % p.layout.q.heads;
  int const row_block = unsigned(cta) / p.layout.q.heads;
  int const batch = row_block / partition.row_blocks;
  auto const row_of = [&](int nth) {
    return (row_block % partition.row_blocks * kRows + nth) * Loads::kRowsAtOnce +
           int(threadIdx.x) / kLanesPerRow;
  };
  pdl_wait_and_launch_dependents();

  uint4 out[kRows][kLines] = {}, dout[kRows][kLines] = {};
#pragma unroll
  for (int i = 0; i < kRows * kLines; ++i) {
    int const nth = i / kLines, line = i % kLines;
    int const row = row_of(nth);
    int const col = line * Loads::kLineCols + 8 * (threadIdx.x % kLanesPerRow);
    if (row < p.layout.q.rows && col < p.out.cols) {
      out[nth][line] = __ldcs(reinterpret_cast<uint4 const*>(p.out.at(batch, row, head) + col));
      dout[nth][line] = *reinterpret_cast<uint4 const*>(p.dout.at(batch, row, head) + col);
    }
  }

  zero_cta_range(reinterpret_cast<float4*>(p.dq_acc.data), p.dq_acc.floats() / 4, cta,
                 partition.dq_vectors);
  zero_cta_range(p.dq_semaphores, semaphore_count(p), cta, partition.semaphores);

#pragma unroll
  for (int nth = 0; nth < kRows; ++nth) {
    float delta = 0.f;
#pragma unroll
    for (int line = 0; line < kLines; ++line) delta += dot<kDType>(out[nth][line], dout[nth][line]);
    if constexpr (kLanesPerRow == 8) delta += __shfl_xor_sync(kWholeWarp, delta, 4);
    delta = quad_sum(delta);
    int const row = row_of(nth);
    if (row < p.layout.q.rows && threadIdx.x % kLanesPerRow == 0) {
      p.delta(batch, head, row) = p.dlse ? delta - p.dlse(batch, head, row) : delta;
    }
  }
}

template <bool kListsTiles>
FAE_DEVICE void describe_work(BackwardParams const& p, int index) {
  static_cast<BackwardWork<kListsTiles>*>(p.work_list.first)[index].describe(p, index);
}

// Resets the work counter. If the kernel takes a list of work descriptors, each thread writes one.
FAE_DEVICE void prepare_work(BackwardParams const& p) {
  int const index = blockIdx.x * kThreads + threadIdx.x;
  pdl_wait_and_launch_dependents();
  if (index == 0) p.schedule.queue->next_work = 0;
  if (!p.work_list.first || index > p.schedule.max_work_tiles) return;
  p.tile_lists.groups ? describe_work<true>(p, index) : describe_work<false>(p, index);
}

template <DType kDType, int kCols>
__global__ void __launch_bounds__(kThreads)
    backward_preprocess(__grid_constant__ BackwardParams const p, Partition const partition) {
  int const cta = blockIdx.x - partition.list_ctas;
  cta < 0 ? prepare_work(p) : process_rows<kDType, kCols>(p, partition, cta);
}

template <int kCols>
cudaError_t launch_for_cols(BackwardParams const& params, cudaStream_t stream) {
  SeqlenInfo const& queries = params.layout.q;
  // The blocks past the last row only help to zero the partials of dq_acc.
  int const row_blocks =
      params.dq_acc.parts *
      ceil_div(queries.rows, RowLoads<kCols>::kRowsPerLane * RowLoads<kCols>::kRowsAtOnce);
  int64_t const row_ctas =
      int64_t(queries.cu_seqlens ? 1 : params.layout.batch) * row_blocks * queries.heads;
  int const listed = params.work_list.first ? params.schedule.max_work_tiles : 0;
  int const list_ctas = params.schedule.queue ? ceil_div(listed + 1, kThreads) : 0;
  if (list_ctas + row_ctas == 0) return cudaSuccess;
  auto const per_cta = [&](int64_t count) {
    return row_ctas > 0 ? int((count + row_ctas - 1) / row_ctas) : 0;
  };
  // Each CTA zeroes whole cache lines, so that no two write to the same one.
  int const dq_vectors = params.first_writer_stores ? 0 : 8 * per_cta(params.dq_acc.floats() / 32);
  Partition const partition = {list_ctas, row_blocks, dq_vectors, per_cta(semaphore_count(params))};
  LaunchShape const shape = {
      .grid = dim3(list_ctas + row_ctas), .threads = kThreads, .use_pdl = params.use_pdl};
  return params.dtype == DType::fp16
             ? launch<backward_preprocess<DType::fp16, kCols>>(shape, stream, params, partition)
             : launch<backward_preprocess<DType::bf16, kCols>>(shape, stream, params, partition);
}

}  // namespace

cudaError_t launch_backward_preprocess(BackwardParams const& params, cudaStream_t stream) {
  if (params.out.cols <= 32) return launch_for_cols<32>(params, stream);
  if (params.out.cols <= 64) return launch_for_cols<64>(params, stream);
  if (params.out.cols <= 128) return launch_for_cols<128>(params, stream);
  if (params.out.cols <= 256) return launch_for_cols<256>(params, stream);
  return launch_for_cols<kMaxHeadDim>(params, stream);
}

}  // namespace fae
