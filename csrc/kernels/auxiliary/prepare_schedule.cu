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

constexpr int kThreads = 256;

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

// A sequence, with what the cost model knows of it.
struct Described {
  Sequence sequence;
  bool is_valid;
  SequenceLoad load;  // only if the keys may be split
};

// CTA 0's work. Each instruction here runs once, so it must first be fetched from L2, and the main
// kernel waits meanwhile. A thread therefore describes its first sequence once, and keeps it.
template <class Sequences>
class QueueWriter {
  static constexpr bool kIsPrefill = std::is_same_v<Sequences, PrefillLayout>;

 public:
  // This trusts no index, so it may run before cu_seqlens is checked.
  FAE_DEVICE explicit QueueWriter(Preparation<Sequences> const& p) : p_(p) {
    if (blockIdx.x == 0 && threadIdx.x < p.layout.batch) first_ = describe(threadIdx.x);
  }

  FAE_DEVICE void write(QueueTotals& queue) const {
    int length = SplitKv::kNoSplit;
    if constexpr (kIsPrefill) {
      if (p_.layout.split_kv.is_on()) {
        length = SplitChooser<kThreads>(p_.layout.split_kv, p_.layout.batch).choose([&](int b) {
          return own(b).load;
        });
      }
    }
    if (__builtin_expect(p_.layout.batch <= kThreads, true)) return rank_sequences(queue, length);
    sort_sequences(length);
    add_up(queue, length != SplitKv::kNoSplit);
  }

 private:
  FAE_DEVICE Described describe(int b) const {
    Described described = {p_.layout.sequence(b), p_.layout.is_valid(b)};
    if constexpr (kIsPrefill) {
      PrefillLayout const& layout = p_.layout;
      if (layout.split_kv.is_on())
        described.load =
            layout.split_kv.load_of(layout, layout.window, p_.schedule, described.sequence);
    }
    return described;
  }

  // For b % kThreads == threadIdx.x.
  FAE_DEVICE Described own(int b) const {
    return __builtin_expect(b < kThreads, true) ? first_ : describe(b);
  }

  // Of a work tile's main loop, in rows.
  FAE_DEVICE int loop_length(Sequence const& sequence) const {
    return p_.schedule.is_backward ? sequence.q.len : sequence.k.len;
  }

  FAE_DEVICE void enqueue(int b, bool is_valid, int place, QueuedSequence const& entry) const {
    if (__builtin_expect(!is_valid, false)) p_.report(p_.layout.fault(b));
    p_.schedule.queued()[place] = entry;
  }

  // With a thread for each sequence, each adds up those that precede its own. That needs one
  // barrier, and no round trip through L2 as the sort and the prefix sums do.
  FAE_DEVICE void rank_sequences(QueueTotals& queue, int length) const {
    struct alignas(16) Counts {
      int priority, tiles, partial_rows, combine_tasks;
    };
    __shared__ Counts counts[kThreads];
    int const own = threadIdx.x;
    QueuedSequence entry = entry_of(first_, length);
    int const priority = min(loop_length(entry.sequence), kMaxRows / kThreads) * kThreads - own;
    counts[own] = {priority, entry.first_tile, entry.first_partial, entry.first_combine_task};
    __syncthreads();
    entry = {entry.sequence, entry.splits};
    int place = 0;
#pragma unroll 4
    for (int b = 0; b < p_.layout.batch; ++b) {
      Counts const other = counts[b];
      queue.tiles += other.tiles;
      queue.combine_tasks += other.combine_tasks;
      if (other.priority <= priority) continue;
      ++place;
      entry.first_tile += other.tiles;
      entry.first_partial += other.partial_rows;
      entry.first_combine_task += other.combine_tasks;
    }
    if (own < p_.layout.batch) enqueue(own, first_.is_valid, place, entry);
  }

  FAE_DEVICE void sort_sequences(int length) const {
    sort_longest_first<kThreads>(
        p_.layout.batch, [&](int b) { return 1 + loop_length(own(b).sequence); },
        [&](int b, int place) {
          Described const described = own(b);
          enqueue(b, described.is_valid, place, entry_of(described, length));
        });
  }

  // With the sequence's own counts in the place of those of the sequences before it.
  FAE_DEVICE QueuedSequence entry_of(Described const& described, int length) const {
    QueuedSequence entry = {described.sequence, p_.schedule.splits};
    if constexpr (kIsPrefill) {
      SplitKv const& split_kv = p_.layout.split_kv;
      if (described.load.longest > length)
        entry.splits = split_kv.splits_of(described.load, length);
      if (entry.splits > 1) {
        entry.first_partial = described.load.rows * entry.splits;
        entry.first_combine_task =
            CombineTasks(split_kv, entry.splits, p_.layout.out_cols).count(described.load.rows);
      }
    }
    entry.first_tile = p_.schedule.tiles(entry.sequence) * entry.splits;
    return entry;
  }

  FAE_DEVICE void add_up(QueueTotals& queue, bool has_splits) const {
    queue.tiles = prefix_sum(&QueuedSequence::first_tile);
#pragma unroll 1
    for (int nth = 0; nth < 2 * has_splits; ++nth) {
      queue.combine_tasks = prefix_sum(nth == 0 ? &QueuedSequence::first_partial
                                                : &QueuedSequence::first_combine_task);
    }
  }

  // Returns the total.
  FAE_DEVICE int prefix_sum(int QueuedSequence::* field) const {
    int total = 0;
#pragma unroll 1
    for (int first = 0; first < p_.layout.batch; first += kThreads) {
      bool const exists = first + threadIdx.x < p_.layout.batch;
      QueuedSequence* const entry = p_.schedule.queued() + first + threadIdx.x;
      int const earlier = total;
      int const before = cta_exclusive_sum<kThreads>(exists ? entry->*field : 0, total);
      if (exists) entry->*field = earlier + before;
    }
    return total;
  }

  Preparation<Sequences> const& p_;
  Described first_ = {};
};

__device__ int sms_for_decode(Preparation<BatchLayout> const&, int) { return 0; }

__device__ int sms_for_decode(Preparation<PrefillLayout> const& p, int tiles) {
  PrefillLayout const& layout = p.layout;
  int const work_tiles = tiles * p.schedule.heads(layout) << p.schedule.cluster_spans_heads;
  if (layout.stream_k.ctas() == 0 || work_tiles < PrefillDecodeSplit::kMinWaves * p.schedule.ctas)
    return 0;
  PrefillDecodeSplit mine, all;
  for (int b = threadIdx.x; b < layout.batch; b += kThreads) {
    mine.add(layout, layout.window, layout.stream_k, layout.CacheLayout::sequence(b));
  }
  cta_exclusive_sum<kThreads>(mine.prefill, all.prefill);
  cta_exclusive_sum<kThreads>(mine.decode, all.decode);
  return all.sms_for_decode(p.schedule.ctas, work_tiles);
}

template <class Sequences>
__global__ void __launch_bounds__(kThreads)
    prepare(__grid_constant__ Preparation<Sequences> const p) {
  pdl_wait_and_launch_dependents();
  QueueWriter const writer(p);
  auto const report = [&](fae_index_error error) { p.report(error); };
  bool const extents_valid = extents_are_valid<kThreads>(p.layout, report);
  if (blockIdx.x > 0) {
    fill_padding<kThreads>(p.layout, p.layout.q, p.of_queries, extents_valid, 1);
    fill_padding<kThreads>(p.layout, p.layout.k, p.of_keys, extents_valid, 1);
    return;
  }
  QueueTotals queue = {.extents_are_valid = extents_valid};
  if (extents_valid) {
    writer.write(queue);
    queue.sms_for_decode = sms_for_decode(p, queue.tiles);
  }
  if (threadIdx.x == 0) static_cast<QueueTotals&>(*p.schedule.queue) = queue;
}

template <class Sequences>
cudaError_t launch_prepare(ForwardParams const& params, Sequences const& layout, int rows_each,
                           Results const& of_queries, Results const& of_keys, cudaStream_t stream) {
  int const fill_ctas = 2 * ctas_to_fill(layout, rows_each);  // these CTAs are small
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
