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
constexpr int kMostGangBits = 3;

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

HeadStart plan_head_start(InferenceParams const& p, Device const& device) {
  Geometry const& g = p.geometry;
  bool const reads_first_slots = !p.first_slot && p.window.left >= g.k.rows && p.window.chunk == 0;
  if (!reads_first_slots) return {};

  auto const in_both = [&](auto holds) { return holds(p.k) && holds(p.v); };
  bool const joins_heads = in_both([](Rows const& t) { return t.head_stride == t.cols; });
  int const run_heads = joins_heads ? g.k.heads : 1;
  bool const joins_slots =
      in_both([&](Rows const& t) { return t.row_stride == int64_t(run_heads) * t.cols; });

  double const slot_bytes = 2. * (p.k.cols + p.v.cols) * g.k.heads * g.batch;
  int const slots = std::min<double>(kHeadStartBytesPerSm / slot_bytes * device.sm_count,
                                     g.k.rows / HeadStart::kParts);
  if (slots == 0) return {};
  int const longest_run = std::bit_floor<unsigned>(std::min(slots, kMostRunSlots));
  int const run_slots = joins_slots ? std::gcd(longest_run, p.k_pages.page_slots.value) : 1;
  int const across = g.k.heads / run_heads;
  int const along = slots / run_slots;
  return {.runs = g.batch * along * across,
          .run_heads = run_heads,
          .run_slots = run_slots,
          .runs_across = Divisor::of(across),
          .runs_along = Divisor::of(along),
          .heeds_lengths = g.k.used && slots > kLikelySlots};
}

PieceSlots take_slots(Carver& carver, size_t blocks, int rows, int cols) {
  return {.weights = reinterpret_cast<Weight*>(carver.take<float>(2 * blocks * rows * 2)),
          .means = carver.take<float>(2 * blocks * rows * cols),
          .rows = rows};
}

}  // namespace

bool may_decode(Problem<InferenceParams> const& problem) {
  InferenceParams const& p = problem.params;
  if (problem.batch_invariant || p.geometry.batch == 0) return false;
  return p.is_cache || (!problem.packed && !problem.drops && p.e4m3_inputs < 3 &&
                        p.geometry.k.rows >= kPlainDecodeKeys);
}

bool plan_decode(Problem<InferenceParams>& problem, Device const& device, Plan& plan,
                 Carver& carver) {
  InferenceParams& p = problem.params;
  Geometry const& g = p.geometry;
  if (!may_decode(problem) || (!p.is_cache && g.q.rows > kPlainDecodeQueries)) return false;
  double const all_rows = double(problem.packed ? 1 : g.batch) * g.q.rows * g.q.heads;
  if (all_rows == 0 || double(g.q.rows) * g.q.heads > kMaxRows) return false;
  bool const is_small = g.k.rows >= kLongCacheSlots && all_rows <= kFewRowsPerSm * device.sm_count;

  // In a mixed batch, most of the short sequences have one query.
  int const longest = problem.max_queries;
  int const usual_rows = g.group * (longest <= kDecodeQueries ? longest : 1);
  Kernel const& kernel =
      choose_kernel(device, plan.family, request_for(problem, Pass::decode, usual_rows));
  int const most_queries = std::max(kDecodeQueries, kernel.tile_q / g.group);
  bool const takes_all = is_small || longest <= most_queries;
  if (!takes_all && !problem.queries_vary) return false;

  int const kv_tiles = div_up(g.k.rows, kernel.tile_kv);
  int const longest_item = kv_tiles + Stretch::kOverheadTiles;
  double const rows =
      takes_all ? all_rows : std::min(all_rows, double(g.batch) * most_queries * g.q.heads);
  if ((double(g.batch) * g.k.heads + rows / kernel.tile_q) * longest_item > kMaxRows) return false;

  int const blocks_per_sm = std::min({kMaxBlocksPerSm, kMaxRowsPerSm / kernel.tile_q,
                                      smem_kb(device.capability) / kernel.smem_kb});
  double const items = double(g.batch) * g.k.heads * div_up(usual_rows, kernel.tile_q);
  int const sms = device.sm_count - device.sm_count / kSmsPerSpare;
  int const gang_bits =
      std::countr_zero(unsigned(g.k.heads) | 1 << kMostGangBits | std::bit_floor(unsigned(sms)));
  int const most_blocks = std::min<double>(blocks_per_sm * sms, items * longest_item);
  int const shares = most_blocks >> gang_bits;
  int const blocks = shares << gang_bits;
  p.line = {.shares = Divisor::of(shares),
            .gang_bits = gang_bits,
            .group = Divisor::of(g.group),
            .most_queries = takes_all ? kMaxRows : most_queries,
            .most_pieces = problem.num_splits > 0 ? problem.num_splits : kMaxRows,
            .tile_rows = kernel.tile_q,
            .tile_keys = kernel.tile_kv};
  p.slots = take_slots(carver, blocks, std::min(kernel.tile_q, g.q.rows * g.group), p.out.cols);
  if (takes_all && plan.family == FAE_KERNELS_SM90) p.head_start = plan_head_start(p, device);
  plan.decode_kernel = &kernel;
  plan.splits = std::max(1, std::min({int(blocks / items), kv_tiles, p.line.most_pieces}));
  return takes_all;
}

size_t most_decode_bytes(Device const& device, int head_dim_v) {
  Carver carver(nullptr);
  take_slots(carver, kMaxBlocksPerSm * device.sm_count, kMaxRowsPerSm / kMaxBlocksPerSm,
             head_dim_v);
  return carver.bytes();
}

}  // namespace fae
