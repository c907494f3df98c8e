// Which sequences of a call run the split-KV decode kernel, and its stream-K schedule: how many
// CTAs divide the KV tiles among them (see common/schedule/stream_k.h).
#include <algorithm>
#include <bit>
#include <numeric>

#include "plan/plan.h"

namespace fae {
namespace {

// A sequence with at most this many queries decodes whatever its GQA group, and a longer one does
// if its rows fit one tile. The prefill kernel would spend a tile of 128 rows on each head, whereas
// the decode kernel packs the heads but, on mma.sync, is about a third as fast per row.
constexpr int kDecodeQueries = 32;

// A call without a KV cache decodes too, as when a model keeps its own cache in k and v. With fewer
// keys there is little to split, and the forward kernel gets from one work tile to the next sooner.
constexpr int kUncachedDecodeQueries = 16;
constexpr int kUncachedDecodeKeys = 512;

// The prefill kernel does not split keys. So over a long cache, the whole call decodes if its rows
// would give a prefill tile to at most a third of the SMs, which is where the two kernels break
// even.
constexpr int kLongCacheSlots = 4096;
constexpr int kFewRowsPerSm = 128 / 3;

// CTAs that read 8 neighbouring heads together gain 1 to 3% over CTAs that each go their own way
// (H200). Groups of 8 also leave few SMs without a CTA.
constexpr int kMaxHeadClusterLog2 = 3;

// Each CTA's range is fixed, so one CTA that must wait for an SM makes the call 1.3 times as long.
// One SM in so many is therefore left for other streams. That costs an idle GPU about 2% (H200).
constexpr int kSmsPerSpare = 16;

// No decode row of the kernel table puts more CTAs, or more query rows in all, on one SM.
constexpr int kMaxCtasPerSm = 2;
constexpr int kMaxRowsPerSm = 128;

// The size of the L2 prefetch. At 16 x 4096 keys, 64 KB per SM save 3 us and 160 KB save 4 (H200).
constexpr int kPrefetchBytesPerSm = 160 << 10;
constexpr int kMaxRunSlots = 8;

// Waiting for the lengths delays the prefetch by 0.5 us, and fetching 20 MB in vain delays the call
// by 1.5 us (H200). Most sequences have this many keys, so a prefetch of no more ignores the
// lengths.
constexpr int kLikelySlots = 384;

// The decode kernel prefetches the first keys and values of every sequence into L2 as it starts. A
// run is as many rows as lie side by side in memory.
KvPrefetch plan_kv_prefetch(InferenceParams const& p, Device const& device) {
  BatchLayout const& layout = p.layout;
  bool const reads_first_slots =
      !p.first_slot && p.window.left >= layout.k.rows && p.window.chunk == 0;
  if (!reads_first_slots) return {};

  auto const in_both = [&](auto holds) { return holds(p.k) && holds(p.v); };
  bool const heads_adjoin = in_both([](TensorView const& t) { return t.head_stride == t.cols; });
  int const run_heads = heads_adjoin ? layout.k.heads : 1;
  bool const slots_adjoin =
      in_both([&](TensorView const& t) { return t.row_stride == int64_t(run_heads) * t.cols; });

  double const slot_bytes = 2. * (p.k.cols + p.v.cols) * layout.k.heads * layout.batch;
  int const slots = std::min<double>(kPrefetchBytesPerSm / slot_bytes * device.sm_count,
                                     layout.k.rows / KvPrefetch::kParts);
  if (slots == 0) return {};
  int const longest_run = std::bit_floor<unsigned>(std::min(slots, kMaxRunSlots));
  int const run_slots = slots_adjoin ? std::gcd(longest_run, p.k_pages.page_slots.value) : 1;
  int const across = layout.k.heads / run_heads;
  int const along = slots / run_slots;
  return {.runs = layout.batch * along * across,
          .run_heads = run_heads,
          .run_slots = run_slots,
          .runs_across = FastDivmod::of(across),
          .runs_along = FastDivmod::of(along),
          .checks_lengths = layout.k.seqused && slots > kLikelySlots};
}

// Only a CTA's first and last KV split can be partial, so each CTA has room for two partials.
SplitPartials take_partials(WorkspaceAllocator& allocator, size_t ctas, int rows, int cols) {
  return {.states = reinterpret_cast<SoftmaxState*>(allocator.take<float>(2 * ctas * rows * 2)),
          .o_partial = allocator.take<float>(2 * ctas * rows * cols),
          .rows = rows};
}

}  // namespace

bool may_decode(Problem<InferenceParams> const& problem) {
  InferenceParams const& p = problem.params;
  if (p.layout.batch == 0 || !decode_features().covers(problem.features)) return false;
  return p.is_cache || (!problem.has_cu_seqlens && p.fp8_inputs != Fp8Inputs::qkv &&
                        p.layout.k.rows >= kUncachedDecodeKeys);
}

bool plan_decode(Problem<InferenceParams>& problem, Device const& device, Plan& plan,
                 WorkspaceAllocator& allocator) {
  InferenceParams& p = problem.params;
  BatchLayout const& layout = p.layout;
  if (!may_decode(problem) || (!p.is_cache && layout.q.rows > kUncachedDecodeQueries)) return false;
  double const all_rows =
      double(problem.has_cu_seqlens ? 1 : layout.batch) * layout.q.rows * layout.q.heads;
  if (all_rows == 0 || double(layout.q.rows) * layout.q.heads > kMaxRows) return false;
  bool const is_small =
      layout.k.rows >= kLongCacheSlots && all_rows <= kFewRowsPerSm * device.sm_count;

  // In a mixed batch, most of the short sequences have one query.
  int const longest = problem.max_queries;
  int const typical_rows = layout.group * (longest <= kDecodeQueries ? longest : 1);
  Kernel const& kernel =
      choose_kernel(device, plan.family, request_for(problem, Task::decode, typical_rows));
  int const max_queries = std::max(kDecodeQueries, kernel.tile_q / layout.group);
  bool const takes_all = is_small || longest <= max_queries;
  if (!takes_all && !problem.queries_vary) return false;

  int const kv_tiles = ceil_div(layout.k.rows, kernel.tile_kv);
  int const max_tile_length = kv_tiles + SequenceWork::kOverheadTiles;
  double const rows = takes_all
                          ? all_rows
                          : std::min(all_rows, double(layout.batch) * max_queries * layout.q.heads);
  // The stream-K schedule counts the KV tiles of all work tiles in one int.
  if ((double(layout.batch) * layout.k.heads + rows / kernel.tile_q) * max_tile_length > kMaxRows)
    return false;

  int const ctas_per_sm = std::min(
      {kMaxCtasPerSm, kMaxRowsPerSm / kernel.tile_q, smem_kb(device.capability) / kernel.smem_kb});
  double const work_tiles =
      double(layout.batch) * layout.k.heads * ceil_div(typical_rows, kernel.tile_q);
  int const sms = device.sm_count - device.sm_count / kSmsPerSpare;
  int const head_cluster_log2 = std::countr_zero(
      unsigned(layout.k.heads) | 1 << kMaxHeadClusterLog2 | std::bit_floor(unsigned(sms)));
  int const max_ctas = std::min<double>(ctas_per_sm * sms, work_tiles * max_tile_length);
  int const ranges = max_ctas >> head_cluster_log2;
  int const ctas = ranges << head_cluster_log2;
  p.stream_k = {.ranges = FastDivmod::of(ranges),
                .head_cluster_log2 = head_cluster_log2,
                .group = FastDivmod::of(layout.group),
                .max_queries = takes_all ? kMaxRows : max_queries,
                .max_splits = problem.num_splits > 0 ? problem.num_splits : kMaxRows,
                .tile_rows = kernel.tile_q,
                .tile_keys = kernel.tile_kv};
  p.partials = take_partials(allocator, ctas, std::min(kernel.tile_q, layout.q.rows * layout.group),
                             p.out.cols);
  if (takes_all && prefetches_kv(plan.family)) p.kv_prefetch = plan_kv_prefetch(p, device);
  plan.decode_kernel = &kernel;
  plan.splits = std::max(1, std::min({int(ctas / work_tiles), kv_tiles, p.stream_k.max_splits}));
  return takes_all;
}

size_t max_decode_bytes(Device const& device, int head_dim_v) {
  WorkspaceAllocator allocator(nullptr);
  take_partials(allocator, kMaxCtasPerSm * device.sm_count, kMaxRowsPerSm / kMaxCtasPerSm,
                head_dim_v);
  return allocator.bytes();
}

}  // namespace fae
