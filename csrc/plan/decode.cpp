// The decode kernel's part of a plan: its stream-K schedule, which says how many CTAs divide the KV
// tiles among them (see common/schedule/stream_k.h), and its partial results.
#include <algorithm>
#include <bit>

#include "plan/kv_prefetch.h"
#include "plan/plan.h"

namespace fae {
namespace {

// CTAs that read 8 neighbouring heads together gain 1 to 3% over CTAs that each go their own way
// (H200). Groups of 8 also leave few SMs without a CTA.
constexpr int kMaxHeadClusterLog2 = 3;

// Each CTA's range is fixed, so one CTA that must wait for an SM makes the call 1.3 times as long.
// One SM in so many is therefore left for other streams. That costs an idle GPU about 2% (H200).
int busy_sms(Device const& device) {
  constexpr int kSmsPerSpare = 16;
  return device.sm_count - device.sm_count / kSmsPerSpare;
}

// No decode row of the kernel table puts more CTAs on one SM, or has taller tiles.
constexpr int kMaxCtasPerSm = 2;
constexpr int kMaxTileRows = 64;

// Only a CTA's first and last KV split can be partial.
constexpr int kPartialsPerCta = 2;

// With more values than this in a partial result, a split's epilogue and combine take several
// microseconds (H200).
constexpr int kSmallPartial = 8 * 128;

// It pays to give each work tile the same number of CTAs, so that equal sequences leave each
// CTA just one split. Returns 0 if that would leave too many of the `most` out.
int ctas_for_whole_splits(double work_tiles, int most) {
  int const ctas = int(most / work_tiles) * work_tiles;
  return 8 * ctas >= 7 * most ? ctas : 0;
}

// Of one work tile.
int max_iterations(BatchLayout const& layout, Kernel const& kernel) {
  return ceil_div(layout.k.rows, kernel.tile_kv) + SequenceWork::kOverheadTiles;
}

// For so many work tiles and iterations in all, if every sequence is as long as it may be.
int count_ctas(Kernel const& kernel, Device const& device, double work_tiles, double iterations,
               bool partials_are_large) {
  // A second CTA on each SM doubles the partial results, and must have enough to do to repay that.
  constexpr int kFewIterationsPerSm = 6;
  bool const is_short = partials_are_large && iterations <= kFewIterationsPerSm * device.sm_count;
  int const per_sm =
      is_short ? 1 : std::min(kMaxCtasPerSm, smem_kb(device.capability) / kernel.smem_kb);
  int const most = per_sm * busy_sms(device);
  // Large partial results are worth the spare SMs too.
  int const even =
      ctas_for_whole_splits(work_tiles, partials_are_large ? per_sm * device.sm_count : most);
  return std::min<double>(even > 0 ? even : most, iterations);
}

// A CTA of the combine kernel goes through a partial result in passes, each of which waits for L2.
// So large ones get more CTAs, as many as the GPU holds at once. With 64 rows of 96 values, four
// take 9 us less than one (H200).
int count_combine_ctas(Kernel const& kernel, Device const& device, int ctas, int partial_values) {
  bool const is_wide = kernel.head_dim_v == kMaxHeadDim;
  int const values_per_pass = is_wide ? 4 * kSmallPartial : kSmallPartial;
  int const room = (is_wide ? 4 : 8) * device.sm_count / ctas;
  return std::clamp(ceil_div(partial_values, values_per_pass), 1, room);
}

}  // namespace

bool may_decode(Problem<InferenceParams> const& problem) {
  InferenceParams const& p = problem.params;
  if (p.layout.batch == 0 || !decode_features().covers(problem.features)) return false;
  return p.is_cache || p.fp8_inputs != Fp8Inputs::qkv;
}

Kernel const* find_decode_kernel(Problem<InferenceParams> const& problem, Device const& device,
                                 fae_kernels family, int queries) {
  BatchLayout const& layout = problem.params.layout;
  double const rows = double(layout.q.rows) * layout.q.heads;
  if (!may_decode(problem) || rows == 0 || rows > kMaxRows) return nullptr;
  Kernel const* const kernel =
      find_kernel(device, family, request_for(problem, Task::decode, queries * layout.group));
  if (!kernel) return nullptr;
  // The stream-K schedule counts the KV tiles of all work tiles in one int.
  double const all_rows = (problem.has_cu_seqlens ? 1 : layout.batch) * rows;
  double const work_tiles = double(layout.batch) * layout.k.heads + all_rows / kernel->tile_q;
  return work_tiles * max_iterations(layout, *kernel) <= kMaxRows ? kernel : nullptr;
}

void plan_decode(Problem<InferenceParams>& problem, Kernel const& kernel, bool takes_all,
                 Device const& device, Plan& plan, WorkspaceAllocator& allocator) {
  InferenceParams& p = problem.params;
  BatchLayout const& layout = p.layout;
  // In a mixed batch, most of the sequences that decode have one query.
  int const typical_rows = layout.group * (takes_all ? problem.max_queries : 1);
  int const kv_tiles = ceil_div(layout.k.rows, kernel.tile_kv);
  int const partial_values = std::min(typical_rows, kernel.tile_q) * kernel.head_dim_v;
  double const work_tiles =
      double(layout.batch) * layout.k.heads * ceil_div(typical_rows, kernel.tile_q);
  int const head_cluster_log2 =
      std::countr_zero(unsigned(layout.k.heads) | 1 << kMaxHeadClusterLog2 |
                       std::bit_floor(unsigned(busy_sms(device))));
  int const max_ctas =
      count_ctas(kernel, device, work_tiles, work_tiles * max_iterations(layout, kernel),
                 partial_values > kSmallPartial);
  int const ranges = max_ctas >> head_cluster_log2;
  int const ctas = ranges << head_cluster_log2;
  p.stream_k = {.ranges = FastDivmod::of(ranges),
                .head_cluster_log2 = head_cluster_log2,
                .group = FastDivmod::of(layout.group),
                .max_splits = problem.num_splits > 0 ? problem.num_splits : kMaxRows,
                .tile_rows = kernel.tile_q,
                .tile_keys = kernel.tile_kv,
                .combine_ctas = count_combine_ctas(kernel, device, ctas, partial_values),
                .takes_all = takes_all,
                .max_queries = kMaxMixedDecodeQueries};
  p.partials = take_partials(allocator, kPartialsPerCta * ctas,
                             std::min(kernel.tile_q, layout.q.rows * layout.group), p.out.cols);
  if (takes_all && prefetches_kv(plan.family)) p.kv_prefetch = plan_decode_prefetch(p, device);
  plan.decode_kernel = &kernel;
  plan.splits = std::max(1, std::min({int(ctas / work_tiles), kv_tiles, p.stream_k.max_splits}));
}

size_t max_decode_bytes(Device const& device, int head_dim_v) {
  WorkspaceAllocator allocator(nullptr);
  take_partials(allocator, kPartialsPerCta * kMaxCtasPerSm * device.sm_count, kMaxTileRows,
                head_dim_v);
  return allocator.bytes();
}

}  // namespace fae
