// The kernels that run before a main kernel that follows TileLists (schedule/tile_list.h):
//
// - `summarize_ranges`, for a mask of ranges, reduces those of each 64 queries.
// - `list_tiles` writes the lists, and for a deterministic backward pass the writers of dQ.
// - `sort_work` puts the last work tiles in the order of their true cost.
#include "common/params/auxiliary.h"
#include "common/ptx/sync.cuh"
#include "common/util/launch.cuh"
#include "kernels/auxiliary/sort.cuh"

namespace fae {
namespace {

constexpr int kSummaryWarps = 4;
constexpr int kMaxWarpsPerList = 16;
constexpr int kSortThreads = 1024;

FAE_PORTABLE int summary_count(ForwardParams const& p) {
  return (p.block_mask.varies_by_batch ? p.layout.batch : 1) * p.block_mask.summaries_per_batch();
}

__global__ void __launch_bounds__(32 * kSummaryWarps)
    summarize_ranges(__grid_constant__ ForwardParams const p) {
  BlockMask const& mask = p.block_mask;
  pdl_wait_and_launch_dependents();
  int const index = blockIdx.x * kSummaryWarps + threadIdx.x / 32;
  if (index >= summary_count(p)) return;
  int const batch = index / mask.summaries_per_batch();
  int const first_query = index % mask.summaries_per_batch() * kMaskBlock;
  Range hull = {mask.keys, 0}, intersection = {0, mask.keys};
  for (int row = lane_index(); row < kMaskBlock; row += 32) {
    Range const keys = mask.range_of(batch, first_query + row).clamped({0, mask.keys});
    if (!keys.empty()) hull = {min(hull.begin, keys.begin), max(hull.end, keys.end)};
    intersection = {max(intersection.begin, keys.begin), min(intersection.end, keys.end)};
  }
  RangeSummary const summary = {
      {__reduce_min_sync(kWholeWarp, hull.begin), __reduce_max_sync(kWholeWarp, hull.end)},
      {__reduce_max_sync(kWholeWarp, intersection.begin),
       __reduce_min_sync(kWholeWarp, intersection.end)}};
  if (lane_index() == 0) mask.summary_of(batch, first_query) = summary;
}

struct TileState {
  bool is_seen[2];
  bool is_partial;
};

// What the halves of work tile `own` see of tile `other` along the other axis. `head` is a query
// head.
__device__ TileState classify(ForwardParams const& p, Sequence const& sequence, int head, int own,
                              int other) {
  TileLists const& lists = p.tile_lists;
  bool const is_backward = p.schedule.is_backward;
  Mask const window(p.window, sequence);
  int const half_rows = rows_per_half(p.schedule.tile_rows);
  int const other_rows = is_backward ? lists.tile_q : lists.tile_kv;
  Range const cols = Range{0, other_rows}
                         .shifted(other * other_rows)
                         .clamped({0, is_backward ? sequence.q.len : sequence.k.len});
  TileState state = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Range const in_tile = half == 0 ? Range{0, half_rows} : Range{half_rows, p.schedule.tile_rows};
    Range const rows = in_tile.shifted(own * p.schedule.tile_rows)
                           .clamped({0, is_backward ? sequence.k.len : sequence.q.len});
    if (rows.empty() || cols.empty()) continue;
    TileRanges const band = is_backward ? window.query_tiles(rows.begin, in_tile.size(), other_rows)
                                        : window.key_tiles(rows.begin, in_tile.size(), other_rows);
    if (!band.visible.contains(other)) continue;
    Coverage const kept = p.block_mask.exact_coverage(
        sequence.batch, head, is_backward ? cols : rows, is_backward ? rows : cols);
    state.is_seen[half] = kept.any;
    state.is_partial |= kept.any && (!kept.all || band.needs_mask(other));
  }
  return state;
}

// A CTA writes one list. Each of its warps takes a group, and each lane one tile of it.
__device__ void write_list(ForwardParams const& p, int index) {
  __shared__ int steps_of[kMaxWarpsPerList];
  TileLists const& lists = p.tile_lists;
  int const tile = index % lists.tiles;
  int const first_head = index / lists.tiles % lists.heads * lists.listed_heads;
  Sequence const sequence = p.layout.sequence(index / lists.tiles / lists.heads);
  int const warp = threadIdx.x / 32, warps = blockDim.x / 32;
  TileGroup* const list = lists.list(index);
  uint32_t groups = 0;
  int steps = 0;
  for (int first = 0; first < lists.capacity() - 1; first += warps) {
    int const head = (first + warp) / lists.groups_per_head();
    int const nth = (head + 1) * lists.groups_per_head() - 1 - (first + warp);
    int const other = (nth + 1) * TileGroup::kTiles - 1 - lane_index();
    TileState const state = head < lists.listed_heads
                                ? classify(p, sequence, first_head + head, tile, other)
                                : TileState{};
    TileGroup const group = {
        {__ballot_sync(kWholeWarp, state.is_seen[0]), __ballot_sync(kWholeWarp, state.is_seen[1])},
        __ballot_sync(kWholeWarp, state.is_partial),
        uint32_t(nth) << TileGroup::kHeadBits | head};
    __syncthreads();
    if (lane_index() == 0) steps_of[warp] = count_ones(group.tiles());
    __syncthreads();
    int const found = lane_index() < warps ? steps_of[lane_index()] : 0;
    uint32_t const are_listed = __ballot_sync(kWholeWarp, found > 0);
    if (lane_index() == 0 && group.tiles()) {
      list[groups + count_ones(are_listed & ((1u << warp) - 1))] = group;
    }
    groups += count_ones(are_listed);
    steps += __reduce_add_sync(kWholeWarp, found);
  }
  if (threadIdx.x > 0) return;
  // A forward work tile that sees nothing visits tile 0 all the same, as in
  // BandTiles::at_least_one.
  if (steps == 0 && !p.schedule.is_backward) {
    list[groups++] = {.partial = 1u << (TileGroup::kTiles - 1)};
    steps = 1;
  }
  list[groups] = {.place = groups};
  lists.steps[index] = steps;
}

// A warp finds the writers of one dQ tile, by the same test as lists them.
__device__ void write_writers(ForwardParams const& p, int row) {
  TileLists const& lists = p.tile_lists;
  int const planes = lists.heads * lists.listed_heads;
  int const q_tile = row % lists.other_tiles;
  int const head = row / lists.other_tiles % planes;
  Sequence const sequence = p.layout.sequence(row / lists.other_tiles / planes);
  WriterGroup* const groups = lists.writers_of(sequence.batch, head, q_tile);
  int earlier = 0;
  for (int nth = 0; nth < lists.groups_per_writer_row(); ++nth) {
    int const kv_tile = nth * TileGroup::kTiles + lane_index();
    TileState const state = classify(p, sequence, head, min(kv_tile, lists.tiles), q_tile);
    uint32_t const writers = __ballot_sync(kWholeWarp, state.is_seen[0] || state.is_seen[1]);
    if (lane_index() == 0) groups[nth] = {writers, earlier};
    earlier += count_ones(writers);
  }
}

__global__ void __launch_bounds__(32 * kMaxWarpsPerList)
    list_tiles(__grid_constant__ ForwardParams const p) {
  TileLists const& lists = p.tile_lists;
  pdl_wait_and_launch_dependents();
  if (int(blockIdx.x) < lists.count()) return write_list(p, blockIdx.x);
  int const row = (blockIdx.x - lists.count()) * (blockDim.x / 32) + threadIdx.x / 32;
  if (row < lists.writer_rows()) write_writers(p, row);
}

// In steps. The prologue and the epilogue take about one.
FAE_DEVICE int cost_of(int steps) { return steps + 1; }

// How many work tiles to sort. They must take longer than the longest work tile, or one that starts
// just before them ends the call alone. The margin is for an uneven spread of the costs.
__device__ int count_to_sort(ForwardParams const& p) {
  constexpr float kMargin = 2.f;
  TileLists const& lists = p.tile_lists;
  __shared__ int longest;
  if (threadIdx.x == 0) longest = 0;
  float own_sum = 0.f, sum = 0.f;
  int own_max = 0;
  for (int index = threadIdx.x; index < lists.count(); index += kSortThreads) {
    own_sum += cost_of(lists.steps[index]);
    own_max = max(own_max, cost_of(lists.steps[index]));
  }
  cta_exclusive_sum<kSortThreads>(own_sum, sum);
  own_max = __reduce_max_sync(kWholeWarp, own_max);
  if (lane_index() == 0) atomicMax(&longest, own_max);
  __syncthreads();
  return int(fminf(kMargin * p.schedule.ctas * longest * lists.count() / sum, kMaxRows));
}

__global__ void __launch_bounds__(kSortThreads) sort_work(__grid_constant__ ForwardParams const p) {
  TileLists const& lists = p.tile_lists;
  pdl_wait_and_launch_dependents();
  int const work_tiles = p.schedule.work_tiles(p.layout);
  int const first = max(work_tiles - count_to_sort(p), 0);
  if (threadIdx.x == 0) *lists.first_sorted = first;
  sort_longest_first<kSortThreads>(
      work_tiles - first,
      [&](int nth) {
        WorkTile const work = lists.unsorted_work(p.schedule, p.layout, first + nth);
        return cost_of(lists.steps[lists.index_of(work)]);
      },
      [&](int nth, int place) { lists.sorted[place] = first + nth; });
}

}  // namespace

cudaError_t launch_summarize_ranges(ForwardParams const& params, cudaStream_t stream) {
  return launch<summarize_ranges>({.grid = dim3(ceil_div(summary_count(params), kSummaryWarps)),
                                   .threads = 32 * kSummaryWarps,
                                   .use_pdl = params.use_pdl},
                                  stream, params);
}

cudaError_t launch_list_tiles(ForwardParams const& params, cudaStream_t stream) {
  TileLists const& lists = params.tile_lists;
  auto const shape_of = [&](int ctas, int warps) -> LaunchShape {
    return {.grid = dim3(ctas), .threads = 32 * warps, .use_pdl = params.use_pdl};
  };
  int const warps = min(lists.capacity() - 1, kMaxWarpsPerList);
  int const writer_ctas = lists.writers ? ceil_div(lists.writer_rows(), warps) : 0;
  LaunchShape const shape = shape_of(lists.count() + writer_ctas, warps);
  if (cudaError_t const error = launch<list_tiles>(shape, stream, params)) return error;
  if (!lists.sorted) return cudaSuccess;
  return launch<sort_work>(shape_of(1, kSortThreads / 32), stream, params);
}

}  // namespace fae
