#include "plan/decode.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace fae {
namespace {

// Sequences with this many queries decode whatever their group, and longer ones if they fit one
// tile. The prefill kernel spends a tile of 128 rows on each head, and mma.sync is about a third as
// fast per row.
constexpr int kDecodeQueries = 32;

// Plain k and v decode too, as when a model keeps its own cache. With fewer keys there is little to
// split, and the forward kernel gets from one item to the next sooner.
constexpr int kPlainDecodeQueries = 16;
constexpr int kPlainDecodeKeys = 512;

// The prefill kernel does not split keys. So over a long cache, a call decodes whole if its rows
// would give a prefill tile to no more than that third of the SMs.
constexpr int kLongCacheSlots = 4096;
constexpr int kFewRowsPerSm = 128 / 3;

// Gangs of 8 heads gain 1 to 3% over none (H200), and leave few SMs without a block.
constexpr int kMaxHeadClusterLog2 = 3;

// The blocks' shares are fixed, so one that waits for an SM makes the call 1.3 times as long. Room
// is left for another stream to hold a few. That costs an idle GPU about 2% (H200).
constexpr int kSmsPerSpare = 16;

// No row of the table puts more on one SM, in all its blocks.
constexpr int kMaxBlocksPerSm = 2;
constexpr int kMaxRowsPerSm = 128;

// At 16 x 4096 keys, 64 KB save 3 us and 160 KB save 4 (H200).
constexpr int kHeadStartBytesPerSm = 160 << 10;
constexpr int kMostRunSlots = 8;

// Waiting for the lengths delays the head start by 0.5 us, and fetching 20 MB in vain delays the
// call by 1.5 (H200). Most sequences have this many keys.
constexpr int kLikelySlots = 384;

KvPrefetch plan_kv_prefetch(InferenceParams const& p, Device const& device) {
  BatchLayout const& layout = p.layout;
  bool const reads_first_slots =
      !p.first_slot && p.window.left >= layout.k.rows && p.window.chunk == 0;
  if (!reads_first_slots) return {};

  auto const in_both = [&](auto holds) { return holds(p.k) && holds(p.v); };
  bool const joins_heads = in_both([](TensorView const& t) { return t.head_stride == t.cols; });
  int const run_heads = joins_heads ? layout.k.heads : 1;
  bool const joins_slots =
      in_both([&](TensorView const& t) { return t.row_stride == int64_t(run_heads) * t.cols; });

  double const slot_bytes = 2. * (p.k.cols + p.v.cols) * layout.k.heads * layout.batch;
  int const slots = std::min<double>(kHeadStartBytesPerSm / slot_bytes * device.sm_count,
                                     layout.k.rows / KvPrefetch::kParts);
  if (slots == 0) return {};
  int const longest_run = std::bit_floor<unsigned>(std::min(slots, kMostRunSlots));
  int const run_slots = joins_slots ? std::gcd(longest_run, p.k_pages.page_slots.value) : 1;
  int const across = layout.k.heads / run_heads;
  int const along = slots / run_slots;
  return {.runs = layout.batch * along * across,
          .run_heads = run_heads,
          .run_slots = run_slots,
          .runs_across = FastDivmod::of(across),
          .runs_along = FastDivmod::of(along),
          .checks_lengths = layout.k.seqused && slots > kLikelySlots};
}

SplitPartials take_slots(WorkspaceAllocator& carver, size_t blocks, int rows, int cols) {
  return {.states = reinterpret_cast<SoftmaxState*>(carver.take<float>(2 * blocks * rows * 2)),
          .o_partial = carver.take<float>(2 * blocks * rows * cols),
          .rows = rows};
}

}  // namespace

bool may_decode(Problem<InferenceParams> const& problem) {
  InferenceParams const& p = problem.params;
  if (problem.batch_invariant || p.layout.batch == 0) return false;
  return p.is_cache || (!problem.packed && !problem.drops && p.fp8_inputs != Fp8Inputs::qkv &&
                        p.layout.k.rows >= kPlainDecodeKeys);
}

bool plan_decode(Problem<InferenceParams>& problem, Device const& device, Plan& plan,
                 WorkspaceAllocator& carver) {
  InferenceParams& p = problem.params;
  BatchLayout const& layout = p.layout;
  if (!may_decode(problem) || (!p.is_cache && layout.q.rows > kPlainDecodeQueries)) return false;
  double const all_rows =
      double(problem.packed ? 1 : layout.batch) * layout.q.rows * layout.q.heads;
  if (all_rows == 0 || double(layout.q.rows) * layout.q.heads > kMaxRows) return false;
  bool const is_small =
      layout.k.rows >= kLongCacheSlots && all_rows <= kFewRowsPerSm * device.sm_count;

  // In a mixed batch, most of the short sequences have one query.
  int const longest = problem.max_queries;
  int const usual_rows = layout.group * (longest <= kDecodeQueries ? longest : 1);
  Kernel const& kernel =
      choose_kernel(device, plan.family, request_for(problem, Pass::decode, usual_rows));
  int const most_queries = std::max(kDecodeQueries, kernel.tile_q / layout.group);
  bool const takes_all = is_small || longest <= most_queries;
  if (!takes_all && !problem.queries_vary) return false;

  int const kv_tiles = ceil_div(layout.k.rows, kernel.tile_kv);
  int const longest_item = kv_tiles + SequenceWork::kOverheadTiles;
  double const rows =
      takes_all ? all_rows
                : std::min(all_rows, double(layout.batch) * most_queries * layout.q.heads);
  if ((double(layout.batch) * layout.k.heads + rows / kernel.tile_q) * longest_item > kMaxRows)
    return false;

  int const blocks_per_sm = std::min({kMaxBlocksPerSm, kMaxRowsPerSm / kernel.tile_q,
                                      smem_kb(device.capability) / kernel.smem_kb});
  double const items = double(layout.batch) * layout.k.heads * ceil_div(usual_rows, kernel.tile_q);
  int const sms = device.sm_count - device.sm_count / kSmsPerSpare;
  int const head_cluster_log2 = std::countr_zero(
      unsigned(layout.k.heads) | 1 << kMaxHeadClusterLog2 | std::bit_floor(unsigned(sms)));
  int const most_blocks = std::min<double>(blocks_per_sm * sms, items * longest_item);
  int const shares = most_blocks >> head_cluster_log2;
  int const blocks = shares << head_cluster_log2;
  p.stream_k = {.ranges = FastDivmod::of(shares),
                .head_cluster_log2 = head_cluster_log2,
                .group = FastDivmod::of(layout.group),
                .max_queries = takes_all ? kMaxRows : most_queries,
                .max_splits = problem.num_splits > 0 ? problem.num_splits : kMaxRows,
                .tile_rows = kernel.tile_q,
                .tile_keys = kernel.tile_kv};
  p.partials =
      take_slots(carver, blocks, std::min(kernel.tile_q, layout.q.rows * layout.group), p.out.cols);
  if (takes_all && plan.family == FAE_KERNELS_SM90) p.kv_prefetch = plan_kv_prefetch(p, device);
  plan.decode_kernel = &kernel;
  plan.splits = std::max(1, std::min({int(blocks / items), kv_tiles, p.stream_k.max_splits}));
  return takes_all;
}

size_t most_decode_bytes(Device const& device, int head_dim_v) {
  WorkspaceAllocator carver(nullptr);
  take_slots(carver, kMaxBlocksPerSm * device.sm_count, kMaxRowsPerSm / kMaxBlocksPerSm,
             head_dim_v);
  return carver.bytes();
}

}  // namespace fae
