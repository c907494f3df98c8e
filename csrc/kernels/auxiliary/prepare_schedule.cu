// The kernel that runs first in a varlen call, whose lengths are known only on the device. CTA 0
// checks the index tensors and writes the tile scheduler's WorkQueue, with the sequences sorted
// longest first and their splits chosen. The other CTAs fill the padding rows, which no main kernel
// will write.
#include "common/params/auxiliary.h"
#include "common/ptx/sync.cuh"
#include "common/schedule/sm_partition.h"
#include "common/util/launch.cuh"
#include "kernels/auxiliary/choose_splits.cuh"
#include "kernels/auxiliary/sort.cuh"
#include "kernels/fill_padding.cuh"

namespace fae {
namespace {

constexpr int kThreads = 512;

// The batch as a forward kernel sees it: the sequences that the decode kernel takes are empty.
struct PrefillLayout : CacheLayout {
  StreamKSchedule stream_k;
  Window window;
  SplitKv split_kv;
  int out_cols;

  FAE_DEVICE Sequence sequence(int b) const {
    Sequence const sequence = CacheLayout::sequence(b);
    return stream_k.takes(sequence) ? Sequence{b, {0, 0}, {0, 0}} : sequence;
  }
};

template <class Sequences>
struct Preparation {
  Sequences layout;
  Schedule schedule;
  Results of_queries;
  Results of_keys;
  int* error_word;

  FAE_DEVICE void report(fae_index_error error) const {
    if (error != FAE_INDEX_OK && error_word && blockIdx.x == 0) *error_word = error;
  }
};

// By the length of a work tile's main loop.
template <class Sequences>
__device__ void sort_sequences(Preparation<Sequences> const& p) {
  sort_longest_first<kThreads>(
      p.layout.batch,
      [&](int b) {
        Sequence const sequence = p.layout.sequence(b);
        return 1 + (p.schedule.is_backward ? sequence.q.len : sequence.k.len);
      },
      [&](int b, int place) {
        if (!p.layout.is_valid(b)) p.report(p.layout.fault(b));
        p.schedule.queued()[place].sequence = p.layout.sequence(b);
      });
}

// Visits the queued sequences, kThreads at a time. A thread past the last one gets a spare entry of
// an empty sequence, since all threads must take part in a prefix sum.
template <class Sequences, class Visit>
__device__ void for_each_entry(Preparation<Sequences> const& p, Visit visit) {
  for (int first = 0; first < p.layout.batch; first += kThreads) {
    bool const exists = first + threadIdx.x < p.layout.batch;
    QueuedSequence* const queued = p.schedule.queued() + first + threadIdx.x;
    QueuedSequence entry = {.sequence = exists ? queued->sequence : Sequence{},
                            .splits = p.schedule.splits};
    visit(entry);
    if (exists) *queued = entry;
  }
}

// Returns the sum of all earlier counts, and adds this round's to `total`.
__device__ int running_sum(int count, int& total) {
  int const earlier = total;
  return earlier + cta_exclusive_sum<kThreads>(count, total);
}

template <class Sequences>
__device__ void number_tiles(Preparation<Sequences> const& p, QueuedSequence& entry,
                             WorkQueue& queue) {
  entry.first_tile = running_sum(p.schedule.tiles(entry.sequence) * entry.splits, queue.tiles);
}

__device__ void queue_sequences(Preparation<BatchLayout> const& p, WorkQueue& queue) {
  sort_sequences(p);
  for_each_entry(p, [&](QueuedSequence& entry) { number_tiles(p, entry, queue); });
}

__device__ void queue_sequences(Preparation<PrefillLayout> const& p, WorkQueue& queue) {
  PrefillLayout const& layout = p.layout;
  SplitKv const& split_kv = layout.split_kv;
  auto const load_of = [&](Sequence const& sequence) {
    return split_kv.load_of(layout, layout.window, p.schedule, sequence);
  };
  int length = SplitKv::kNoSplit;
  if (split_kv.is_on()) {
    length = choose_split_length<kThreads>(split_kv, layout.batch,
                                           [&](int b) { return load_of(layout.sequence(b)); });
  }
  sort_sequences(p);
  int partial_rows = 0;
  for_each_entry(p, [&](QueuedSequence& entry) {
    if (length != SplitKv::kNoSplit) {
      SequenceLoad const load = load_of(entry.sequence);
      entry.splits = split_kv.splits_of(load, length);
      int const rows = entry.splits > 1 ? load.rows : 0;
      int const tasks = CombineTasks(split_kv, entry.splits, layout.out_cols).count(rows);
      entry.first_partial = running_sum(rows * entry.splits, partial_rows);
      entry.first_combine_task = running_sum(tasks, queue.combine_tasks);
    }
    number_tiles(p, entry, queue);
  });
}

__device__ int sms_for_decode(Preparation<BatchLayout> const&, int) { return 0; }

__device__ int sms_for_decode(Preparation<PrefillLayout> const& p, int tiles) {
  PrefillLayout const& layout = p.layout;
  if (layout.stream_k.ctas() == 0) return 0;
  PrefillDecodeSplit mine, all;
  for (int b = threadIdx.x; b < layout.batch; b += kThreads) {
    mine.add(layout, layout.window, layout.stream_k, layout.CacheLayout::sequence(b));
  }
  cta_exclusive_sum<kThreads>(mine.prefill, all.prefill);
  cta_exclusive_sum<kThreads>(mine.decode, all.decode);
  return all.sms_for_decode(p.schedule.ctas, tiles * p.schedule.heads(layout)
                                                 << p.schedule.cluster_spans_heads);
}

template <class Sequences>
__global__ void __launch_bounds__(kThreads)
    prepare(__grid_constant__ Preparation<Sequences> const p) {
  pdl_wait_and_launch_dependents();
  auto const report = [&](fae_index_error error) { p.report(error); };
  bool const extents_valid = extents_are_valid<kThreads>(p.layout, report);
  if (blockIdx.x > 0) {
    fill_padding<kThreads>(p.layout, p.layout.q, p.of_queries, extents_valid, 1);
    fill_padding<kThreads>(p.layout, p.layout.k, p.of_keys, extents_valid, 1);
    return;
  }
  WorkQueue queue = {.extents_are_valid = extents_valid};
  if (extents_valid) {
    queue_sequences(p, queue);
    queue.sms_for_decode = sms_for_decode(p, queue.tiles);
  }
  if (threadIdx.x == 0) *p.schedule.queue = queue;
}

template <class Sequences>
cudaError_t launch_prepare(ForwardParams const& params, Sequences const& layout, int rows_each,
                           Results const& of_queries, Results const& of_keys, cudaStream_t stream) {
  int const fill_ctas = ctas_to_fill(layout, rows_each);
  return launch<prepare<Sequences>>(
      {.grid = dim3(1 + fill_ctas), .threads = kThreads, .use_pdl = params.use_pdl}, stream,
      Preparation<Sequences>{layout, params.schedule, of_queries, of_keys, params.error_word});
}

}  // namespace

cudaError_t launch_prepare(InferenceParams const& params, cudaStream_t stream) {
  BatchLayout const& layout = params.layout;
  Results const results = {{params.out}, params.lse};
  if (!params.is_cache && !params.split_kv.is_on()) {
    return launch_prepare(params, layout, layout.q.rows, results, {}, stream);
  }
  PrefillLayout const sequences = {params.cache_layout(), params.stream_k, params.window,
                                   params.split_kv, params.out.cols};
  return launch_prepare(params, sequences, layout.q.rows, results, {}, stream);
}

cudaError_t launch_prepare(BackwardParams const& params, cudaStream_t stream) {
  BatchLayout const& layout = params.layout;
  return launch_prepare(params, layout, max(layout.q.rows, layout.k.rows), {{params.dq}},
                        {{params.dk, params.dv}}, stream);
}

}  // namespace fae
