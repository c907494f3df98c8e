// The combine step of the prefill and FP8 kernels' split-KV (schedule/split_kv.h): merges the
// partial results of each row, weighted by their softmax sums, and writes out and lse. The order of
// the sums is fixed, so the results are deterministic.
//
// With PDL this kernel starts while the ones before it still run. Each warp finds its first task,
// and only then waits.
#include <algorithm>

#include "common/attention/softmax_state.cuh"
#include "common/params/auxiliary.h"
#include "common/ptx/sync.cuh"
#include "common/util/launch.cuh"

namespace fae {
namespace {

constexpr int kWarps = 8;
constexpr int kCtasPerSm = 3;

// One of a sequence's CombineTasks.
struct Task {
  QueuedSequence of;
  int nth;
};

FAE_PORTABLE int tasks_per_dense_sequence(InferenceParams const& params) {
  SeqlenInfo const& queries = params.layout.q;
  return CombineTasks(params.split_kv, params.schedule.splits, params.out.cols)
      .count(queries.rows * queries.heads);
}

FAE_DEVICE Task find_task(InferenceParams const& params, int index) {
  Schedule const& schedule = params.schedule;
  if (schedule.varlen) {
    QueuedSequence const* const list = schedule.queued();
    QueuedSequence const entry = list[last_at_most_by_warp(
        params.layout.batch, index, [&](int i) { return list[i].first_combine_task; })];
    return {entry, index - entry.first_combine_task};
  }
  int const each = tasks_per_dense_sequence(params);
  int const batch = floor_div(index, each);
  return {schedule.dense_entry(params.layout, batch), index - batch * each};
}

// Combines every `step`-th split of four columns, from `split` down to 0.
FAE_DEVICE Partial gather(InferenceParams const& params, QueuedSequence const& of, int row, int col,
                          int split, int step) {
  SplitPartials const& partials = params.split_partials;
  int const rows = of.sequence.q.len * params.layout.q.heads;
  Partial total;
#pragma unroll 1
  while (split >= 0) {
    Partial parts[CombineTasks::kLoadsAtOnce];
#pragma unroll
    for (Partial& part : parts) {
      unsigned const at = of.first_partial + split * rows + row;
      if (split >= 0) {
        part = {partials.states[at],
                *reinterpret_cast<float4*>(partials.o_partial + (at * params.out.cols + col))};
      }
      split -= step;
    }
    float const c = params.score.exp_scale_log2;
    if (params.split_kv.is_batch_invariant) {
#pragma unroll
      for (Partial const& part : parts) total = combined({total, part}, c);
    } else {
      total = combined({total, combined(parts, c)}, c);
    }
  }
  return total;
}

// With kOnlyLse, the partial results are those of the lse kernel, and have no O.
template <DType kDType, bool kOnlyLse>
FAE_DEVICE void run_task(InferenceParams const& params, Task const& task) {
  auto const [batch, queries, keys] = task.of.sequence;
  CombineTasks const tasks(params.split_kv, task.of.splits, params.out.cols);
  int const member = lane_index() >> tasks.teams_log2;
  int const chunk = ((task.nth - member) << tasks.teams_log2) + lane_index();
  int const row = chunk >> tasks.chunks_log2;
  int const col = 4 * (chunk - (row << tasks.chunks_log2));
  int const token = floor_div(row, params.layout.q.heads);
  int const head = row - token * params.layout.q.heads;
  bool const exists = token < queries.len && col < params.out.cols;
  float const sink = params.sinks ? params.sinks(head) : -kInfinity;

  pdl_wait();
  Partial total = gather(params, task.of, row, col, exists ? task.of.splits - 1 - member : -1,
                         32 >> tasks.teams_log2);
  if (tasks.teams_log2 < 5)
    total = combined_across_lanes(total, tasks.teams_log2, params.score.exp_scale_log2);
  if (member > 0 || !exists) return;
  uint2 discarded;
  store_result<kDType>(
      total, sink, params.score.exp_scale,
      kOnlyLse ? &discarded
               : reinterpret_cast<uint2*>(params.out.at(batch, queries.start + token, head) + col),
      params.lse && col == 0 ? &params.lse(batch, head, queries.start + token) : nullptr);
}

template <DType kDType, bool kOnlyLse = false>
__global__ void __launch_bounds__(32 * kWarps, kCtasPerSm)
    combine_splits(__grid_constant__ InferenceParams const params) {
  see_inputs();  // and the queue, since a prefill kernel has waited for the prepare kernel
  pdl_launch_dependents();
  int const tasks = params.schedule.varlen ? params.schedule.queue->combine_tasks
                                           : params.layout.batch * tasks_per_dense_sequence(params);
#pragma unroll 1
  for (int index = threadIdx.x / 32 * gridDim.x + blockIdx.x; index < tasks;
       index += gridDim.x * kWarps) {
    run_task<kDType, kOnlyLse>(params, find_task(params, index));
  }
  if (blockIdx.x == 0) pdl_wait();
}

LaunchShape launch_shape_of(InferenceParams const& params) {
  int const most_tasks =
      params.schedule.varlen ? kMaxRows : params.layout.batch * tasks_per_dense_sequence(params);
  int const ctas = std::min(ceil_div(most_tasks, kWarps), kCtasPerSm * params.schedule.ctas);
  return {.grid = dim3(ctas), .threads = 32 * kWarps, .use_pdl = params.use_pdl};
}

}  // namespace

cudaError_t launch_combine_splits(InferenceParams params, cudaStream_t stream) {
  // The FP8 kernel's row max is in powers of two, and another kernel has found the lse.
  if (params.fp8_inputs == Fp8Inputs::qkv) {
    params.score.exp_scale = kLn2;
    params.score.exp_scale_log2 = 1.f;
    params.lse = {};
  }
  LaunchShape const shape = launch_shape_of(params);
  return params.dtype == DType::fp16 ? launch<combine_splits<DType::fp16>>(shape, stream, params)
                                     : launch<combine_splits<DType::bf16>>(shape, stream, params);
}

cudaError_t launch_combine_lse(InferenceParams const& params, cudaStream_t stream) {
  return launch<combine_splits<DType::bf16, true>>(launch_shape_of(params), stream, params);
}

}  // namespace fae
