// Tile size, GQA packing, multicast and the transposed-V cache of the sm90 forward kernels.
#include <algorithm>
#include <bit>
#include <cmath>

#include "plan/sm90.h"

namespace fae {
namespace {

constexpr int kWarpgroupRows = 64;  // the queries of one consumer warpgroup

// A call whose transposed-V cache would be larger goes without, so that the workspace is bounded.
constexpr size_t kMaxVtCacheBytes = size_t(48) << 20;
constexpr int kMaxVtCacheHeads = 256;

bool has_two_consumers(Kernel const& kernel) { return kernel.tile_q == 2 * kWarpgroupRows; }

// How many work tiles each CTA takes.
double waves(BatchLayout const& layout, int rows, int tile_q, int packed_heads_log2,
             Device const& device) {
  double const work_tiles = double(layout.batch) * ceil_div(rows, tile_q >> packed_heads_log2) *
                            (layout.q.heads >> packed_heads_log2);
  return std::ceil(work_tiles / device.sm_count);
}

// GQA packing gives each consumer the same 64 rows of another head. That wastes less than more rows
// of one head do, on the diagonal and at a sequence's end. It gains 11% on short varlen sequences,
// but loses 4% in a call of two waves (H200).
int packed_heads_log2(BatchLayout const& layout, int rows, int tile_q, Device const& device) {
  if (waves(layout, rows, tile_q, 0, device) <= 2) return 0;
  return std::countr_zero(unsigned(layout.group | tile_q / kWarpgroupRows));
}

// The most keys that a query sees, up to its own position.
int max_visible_keys(Window window, int keys) {
  return std::min({keys, window.left + 1, window.chunk > 0 ? window.chunk : keys});
}

// The two CTAs of a cluster keep in step. If they hold two query tiles, one waits while the other
// crosses the diagonal, so the main loop must be long enough to repay that. At 1024 tokens
// multicast gains 1% at head size 128 and 7% with e4m3 at 256, and at 4096 it gains 4% at 96 and
// 128 (H200). Two heads have the same diagonal.
int min_keys_for_multicast(Kernel const& kernel, bool spans_heads) {
  if (spans_heads) return 1024;
  if (!has_two_consumers(kernel) || kernel.head_dim <= 64) return 8192;
  return kernel.head_dim <= 96 ? 4096 : 1024;
}

// The work tiles of a masked or varlen call differ in length, and must be long and many to gain.
bool uneven_multicast_pays(InferenceParams const& p, Sequence const& typical, Kernel const& kernel,
                           Device const& device, bool spans_heads) {
  if (!has_two_consumers(kernel) && p.fp8_inputs != Fp8Inputs::qkv) return false;
  return max_visible_keys(p.window, typical.k.len) >= min_keys_for_multicast(kernel, spans_heads) &&
         waves(p.layout, typical.q.len, kernel.tile_q, p.schedule.packed_heads_log2, device) >
             kFewWaves;
}

// For a kernel with Trait::splits_columns, whose clusters take two neighbouring tiles of rows. Even
// where TMA cannot multicast their keys, the two then read them at the same time, and so from DRAM
// only once. The second CTA idles where a sequence has an odd number of tiles, so that must be rare
// or matter little.
bool wide_clusters_pay(InferenceParams const& p, Sequence const& typical, Kernel const& kernel) {
  constexpr int kManyTiles = 8;
  int const tiles = p.schedule.tiles(typical);
  bool const queries_vary = p.layout.q.cu_seqlens || p.layout.q.seqused;
  bool const is_even =
      queries_vary ? p.schedule.interleaved_heads.value % (2 * kernel.tile_q) == 0 : tiles % 2 == 0;
  return is_even || tiles >= kManyTiles;
}

// The host must know how many tiles of V and how many work tiles each KV head has.
bool may_use_vt_cache(InferenceParams const& p) {
  return p.fp8_inputs == Fp8Inputs::qkv && !p.is_cache && !p.schedule.varlen;
}

// The cache gains up to 7%. It loses if each tile of V is read only 4 times, or if each CTA has
// only 32 main-loop steps (H200).
bool vt_cache_pays(InferenceParams const& p, Kernel const& kernel, Device const& device) {
  constexpr int kMinReadsPerTile = 6;
  constexpr int kMinStepsPerCta = 64;
  BatchLayout const& layout = p.layout;
  Mask const mask(p.window, {0, {0, layout.q.rows}, {0, layout.k.rows}});
  int const mean_keys = mask.keys_of(layout.q.rows / 2).size();
  double const steps = double(p.schedule.max_work_tiles) * ceil_div(mean_keys, kernel.tile_kv);
  double const tiles =
      double(layout.batch) * layout.k.heads * ceil_div(layout.k.rows, kernel.tile_kv);
  bool const chunks_fit_an_int = tiles <= kMaxRows / 4;
  return chunks_fit_an_int && steps >= kMinReadsPerTile * tiles &&
         steps >= kMinStepsPerCta * device.sm_count;
}

// How many KV heads the cache holds at a time. The heads whose work tiles the schedule merges at
// the end must all fit, or the kernel would hang. The others are for work tiles that are still
// running, and for the head that is being written.
int vt_cache_heads(InferenceParams const& p, int work_tiles_each) {
  Schedule const& schedule = p.schedule;
  int const work_tiles = (schedule.merged_work_tiles << schedule.multicast) + 2 * schedule.ctas;
  return std::min(p.layout.batch * p.layout.k.heads, ceil_div(work_tiles, work_tiles_each) + 1);
}

void take_counters(VtCache& cache, WorkspaceAllocator& allocator) {
  cache.next_chunk = allocator.take<int>(1);
  cache.progress = allocator.take<VtCache::Progress>(cache.count);
}

}  // namespace

bool large_tiles_pay(BatchLayout const& layout, int rows, Kernel const& kernel,
                     Device const& device) {
  constexpr double kTimePerRow = 0.87;  // of that with two consumers, at head size 64 (H200)
  auto const rows_per_cta = [&](int tile_q) {
    return tile_q *
           waves(layout, rows, tile_q, packed_heads_log2(layout, rows, tile_q, device), device);
  };
  return kTimePerRow * rows_per_cta(kernel.tile_q) <= rows_per_cta(2 * kWarpgroupRows);
}

void pack_heads(Schedule& schedule, BatchLayout const& layout, int rows, Kernel const& kernel,
                bool interleaves, Device const& device) {
  if (interleaves) {
    schedule.interleaved_heads = FastDivmod::of(layout.group);
  } else if (kernel.traits.has(Trait::packs_gqa)) {
    schedule.packed_heads_log2 = packed_heads_log2(layout, rows, kernel.tile_q, device);
    schedule.tile_rows >>= schedule.packed_heads_log2;
  }
}

// The GPU runs at its power limit, so what counts is energy. Two CTAs that share each load of K and
// V by TMA multicast read half as much from L2, and gain 1 to 5% (H200).
void plan_multicast(InferenceParams& p, Sequence const& typical, Kernel const& kernel,
                    Device const& device) {
  Schedule& schedule = p.schedule;
  BatchLayout const& layout = p.layout;
  bool const is_dense = !p.is_cache && !schedule.varlen;
  if (device.sm_count % 2 != 0) return;
  if (kernel.traits.has(Trait::splits_columns)) {
    schedule.multicast = schedule.cluster_spans_tiles = wide_clusters_pay(p, typical, kernel);
  }
  if (!kernel.traits.has(Trait::multicast) || schedule.interleaves()) return;
  if (!is_dense && !kernel.traits.has(Trait::multicast_varlen)) return;
  bool const spans_heads = (layout.group >> schedule.packed_heads_log2) % 2 == 0;
  bool const may_span_tiles = is_dense && kernel.traits.has(Trait::multicast_tiles) &&
                              ceil_div(layout.q.rows, schedule.tile_rows) % 2 == 0;
  if (!spans_heads && !may_span_tiles) return;
  bool const is_uneven = p.window.hides_keys() || schedule.varlen;
  if (is_uneven && !uneven_multicast_pays(p, typical, kernel, device, spans_heads)) return;
  schedule.multicast = true;
  schedule.cluster_spans_heads = spans_heads;
  schedule.cluster_spans_tiles = !spans_heads;
}

VtCache plan_vt_cache(InferenceParams const& p, Kernel const& kernel, Device const& device,
                      WorkspaceAllocator& allocator) {
  if (!kernel.traits.has(Trait::vt_cache) || !may_use_vt_cache(p)) return {};
  if (p.schedule.splits > 1 || !vt_cache_pays(p, kernel, device)) return {};
  BatchLayout const& layout = p.layout;
  VtCache cache = {.tiles_each = ceil_div(layout.k.rows, kernel.tile_kv),
                   .work_tiles_each = ceil_div(layout.q.rows, kernel.tile_q) * layout.group};
  cache.count = vt_cache_heads(p, cache.work_tiles_each);
  size_t const bytes = size_t(cache.count) * cache.tiles_each * kernel.tile_kv * kernel.head_dim_v;
  if (bytes > kMaxVtCacheBytes || cache.count > kMaxVtCacheHeads) return {};
  cache.tiles = allocator.take<uint16_t>(bytes / 2);
  take_counters(cache, allocator);
  return cache;
}

size_t max_vt_cache_bytes(InferenceParams const& p) {
  if (!may_use_vt_cache(p)) return 0;
  WorkspaceAllocator allocator(nullptr);
  VtCache cache = {.count = kMaxVtCacheHeads};
  take_counters(cache, allocator);
  return kMaxVtCacheBytes + allocator.bytes();
}

}  // namespace fae
