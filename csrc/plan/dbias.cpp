// The plan of the dbias kernel: its row of the table, how its tiles and their terms are divided
// among CTAs, and the partials in the workspace.
#include <algorithm>
#include <cmath>

#include "plan/schedule.h"

namespace fae {
namespace {

// A gradient whose partials would need more has enough tiles to fill the GPU without splitting.
constexpr size_t kMaxPartialBytes = size_t(32) << 20;
constexpr int kMaxSplits = 4096;
// A CTA with this many steps makes up for its prologue, in which nothing overlaps the loads.
constexpr int kStepsPerCta = 32;

// Whether each row starts at a multiple of 16 bytes, and is contiguous.
template <class T>
bool is_aligned(StridedView<T, 4> const& view, int value_bytes) {
  auto const [batch, head, row, key] = view.strides;
  return (reinterpret_cast<uintptr_t>(view.data) | batch | head | row) % 16 == 0 &&
         key == value_bytes;
}

// The kernels that load the bias by TMA sum only over the batch and heads, and their descriptors
// need tensors that are not empty.
KernelRequest dbias_request(Problem<BackwardParams> const& problem) {
  BackwardParams const& p = problem.params;
  int const rows = std::min(p.layout.q.rows, p.layout.k.rows);
  bool const is_empty = p.layout.batch == 0 || p.layout.q.heads == 0;
  KernelRequest request = request_for(problem, Task::dbias, rows);
  request.features.add_if(p.dbias.sums_queries() || p.dbias.sums_keys() || is_empty,
                          Feature::strided_bias);
  return request;
}

// Without splits, and with one tile for each CTA.
DbiasSchedule count_tiles(BackwardParams const& p, Kernel const& kernel) {
  int const counts[4] = {p.layout.batch, p.layout.q.heads, ceil_div(p.layout.q.rows, kernel.tile_q),
                         ceil_div(p.layout.k.rows, kernel.tile_kv)};
  auto const tiles = [&](int axis) { return p.dbias.sizes[axis] == 1 ? 1 : counts[axis]; };
  auto const terms = [&](int axis) { return p.dbias.sizes[axis] == 1 ? counts[axis] : 1; };
  auto const product = [](auto along) { return double(along(0)) * along(1) * along(2) * along(3); };
  auto const divisor = [](int count) { return FastDivmod::of(std::max(count, 1)); };
  int const term_count = checked_count(product(terms), "tiles of scores for one tile of dbias");
  return {.tiles = checked_count(product(tiles), "tiles of dbias"),
          .terms = term_count,
          .tiles_per_cta = 1,
          .splits = 1,
          .terms_per_split = term_count,
          .tile_terms = divisor(term_count),
          .tile_heads = divisor(tiles(1)),
          .tile_rows = divisor(tiles(2)),
          .tile_cols = divisor(tiles(3)),
          .term_batch = divisor(terms(0)),
          .term_heads = divisor(terms(1)),
          .term_cols = divisor(terms(3)),
          .group = divisor(p.layout.group)};
}

// An estimate in steps. A CTA's prologue and epilogue count as two, and so do its partial and the
// launch of the second pass.
double time_with(int splits, DbiasSchedule const& schedule, int resident_ctas) {
  double const waves = double(schedule.tiles) * splits / resident_ctas;
  double const second_pass = splits > 1 ? 2 * waves + 2 : 0;
  return std::ceil(waves) * (ceil_div(schedule.terms, splits) + 2) + second_pass;
}

// Tries the numbers of splits that just fill each of the first few waves.
void split_terms(DbiasSchedule& schedule, int max_splits, int resident_ctas) {
  for (int waves = 1; waves <= kFewWaves; ++waves) {
    int const most = std::min({waves * resident_ctas / schedule.tiles, schedule.terms, max_splits});
    if (most < 2) continue;
    int const terms_per_split = ceil_div(schedule.terms, most);
    int const splits = ceil_div(schedule.terms, terms_per_split);
    if (time_with(splits, schedule, resident_ctas) <
        time_with(schedule.splits, schedule, resident_ctas)) {
      schedule.splits = splits;
      schedule.terms_per_split = terms_per_split;
    }
  }
}

// Leaves a whole number of waves, and enough of them to even out the tiles that a mask skips.
int tiles_per_cta(DbiasSchedule const& schedule, int resident_ctas) {
  double const tiles_each = double(schedule.tiles) / resident_ctas;
  double const steps_each = tiles_each * schedule.tile_terms.value;
  double const waves = std::max<double>(std::ceil(steps_each / kStepsPerCta), kFewWaves);
  return int(std::ceil(tiles_each / waves));
}

int64_t partial_row_bytes(int keys) {
  constexpr int kMultiple = DbiasTarget::kPartialRowMultiple;
  return int64_t(sizeof(float)) * kMultiple * ceil_div(keys, kMultiple);
}

double partial_bytes(int const (&sizes)[4]) {
  return double(sizes[0]) * sizes[1] * sizes[2] * partial_row_bytes(sizes[3]);
}

DbiasTarget allocate_partials(BiasGradient const& dbias, WorkspaceAllocator& allocator) {
  int64_t const row = partial_row_bytes(dbias.sizes[3]);
  int64_t const head = row * dbias.sizes[2];
  int64_t const batch = head * dbias.sizes[1];
  int64_t const split = batch * dbias.sizes[0];
  return {.bytes = {allocator.take<char>(split * dbias.schedule.splits),
                    {batch, head, row, sizeof(float)}},
          .split_bytes = split,
          .is_fp32 = true,
          .is_aligned = true};
}

}  // namespace

void plan_dbias(Problem<BackwardParams>& problem, Device const& device, Plan& plan,
                WorkspaceAllocator& allocator) {
  BackwardParams& p = problem.params;
  BiasGradient& dbias = p.dbias;
  if (partial_bytes(dbias.sizes) == 0) return;
  Kernel const& kernel = choose_kernel(device, plan.family, dbias_request(problem));
  plan.dbias_kernel = &kernel;

  int const resident_ctas = device.sm_count * kernel.ctas_per_sm;
  double const splits_that_fit = kMaxPartialBytes / partial_bytes(dbias.sizes);
  dbias.schedule = count_tiles(p, kernel);
  dbias.schedule.resident_ctas = resident_ctas;
  split_terms(dbias.schedule, int(std::min<double>(splits_that_fit, kMaxSplits)), resident_ctas);
  if (dbias.schedule.splits > 1) {
    dbias.target = allocate_partials(dbias, allocator);
    return;
  }
  dbias.target = {.bytes = dbias.bytes,
                  .is_fp32 = p.bias.is_fp32,
                  .is_aligned = is_aligned(dbias.bytes, p.bias.is_fp32 ? 4 : 2)};
  if (!dbias.sums_queries() && !dbias.sums_keys()) {
    dbias.schedule.tiles_per_cta = tiles_per_cta(dbias.schedule, resident_ctas);
  }
}

// Each split has at least one term, so the partials are never larger than all of dS.
size_t max_dbias_bytes(BackwardParams const& p) {
  if (partial_bytes(p.dbias.sizes) == 0) return 0;
  double const all_terms =
      partial_bytes({p.layout.batch, p.layout.q.heads, p.layout.q.rows, p.layout.k.rows});
  return size_t(std::min<double>(all_terms, kMaxPartialBytes)) + WorkspaceAllocator::kAlignment;
}

}  // namespace fae
