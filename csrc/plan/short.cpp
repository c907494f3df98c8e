// Which calls run the kernel for short sequences (kernels/decode/short/), and its grid.
#include <algorithm>

#include "plan/plan.h"
#include "plan/schedule.h"

namespace fae {
namespace {

// One warp goes through all of a row's keys, so beyond this many, split-KV or WGMMA ends sooner.
constexpr int kMaxKeys = 512;

// With cu_seqlens_q, every CTA reads the offsets of all sequences.
constexpr int kMaxPackedSequences = 1024;

constexpr int kSlabRows = 16;  // of one warp

// find_work.cuh has the numbering of a packed call's tiles.
double count_work_tiles(Problem<InferenceParams> const& problem, Kernel const& kernel) {
  BatchLayout const& layout = problem.params.layout;
  int const rows = layout.q.rows * layout.group;
  double const each_head = problem.has_cu_seqlens
                               ? double(rows / kernel.tile_q) + layout.batch
                               : double(ceil_div(rows, kernel.tile_q)) * layout.batch;
  return each_head * layout.k.heads;
}

// Larger KV tiles take fewer steps, but fewer of their CTAs fit an SM. So they are about a tenth
// faster if the call is one wave, and a tenth slower if not (H200).
Kernel const* find_short_kernel(Problem<InferenceParams> const& problem, Device const& device,
                                fae_kernels family) {
  auto const find = [&](int keys) {
    return find_kernel(device, family, request_for(problem, Task::short_forward, keys));
  };
  Kernel const* const kernel = find(problem.max_keys);
  if (!kernel || kernel->min_rows == 0) return kernel;
  bool const is_one_wave =
      count_work_tiles(problem, *kernel) <= kernel->ctas_per_sm * device.sm_count;
  return is_one_wave ? kernel : find(0);
}

// Weighs the fixed costs of the other kernels against this one's slower main loop. The unit is what
// one more key costs a lone warp at head size 128. The constants are a fit to about 1000 random
// shapes on an H200, where the choice loses 2% on average to the better of the two.
bool is_fastest(Problem<InferenceParams> const& problem, Kernel const& kernel,
                Device const& device) {
  constexpr double kSavedPerCall = 260;
  constexpr double kSavedWithoutPrepare = 900;
  constexpr double kSavedPerKvHead = 20;  // of a sequence, whose last tiles are partly empty
  constexpr double kLostPerSlabAndKey = 0.12;

  BatchLayout const& layout = problem.params.layout;
  if (problem.has_cu_seqlens && layout.batch > kMaxPackedSequences) return false;
  Sizes const sizes = {layout, problem.has_cu_seqlens};
  int const keys = problem.params.is_cache ? problem.max_keys
                                           : std::min(sizes.mean_rows(layout.k), problem.max_keys);
  int const slabs = ceil_div(sizes.mean_rows(layout.q) * layout.group, kSlabRows);
  double const heads_per_sm = double(layout.batch) * layout.k.heads / device.sm_count;
  double const width = (kernel.head_dim + 64) / 192.;
  // Sequences of one slab would decode, which needs no prepare kernel either.
  bool const spares_prepare =
      problem.needs(Feature::varlen) && problem.max_queries * layout.group > kSlabRows;
  double const saved = kSavedPerCall + (spares_prepare ? kSavedWithoutPrepare : 0) +
                       kSavedPerKvHead * heads_per_sm * width;
  double const lost = (problem.max_keys + kLostPerSlabAndKey * heads_per_sm * slabs * keys) * width;
  return lost <= saved;
}

// As many KV tiles as the longest sequence has, unless that would keep CTAs waiting for an SM.
int stages_for(Kernel const& kernel, Device const& device, int keys, int ctas) {
  constexpr int kOtherBytes = 1024;  // of the driver, and of the search for the work tile
  int const ctas_per_sm = std::min(kernel.ctas_per_sm, ceil_div(ctas, device.sm_count));
  int const kb = std::min(kernel.smem_kb, smem_kb(device.capability) / ctas_per_sm);
  int const row_bytes = 2 * kernel.head_dim;
  int const rows = (kb * 1024 - kOtherBytes) / row_bytes - kernel.tile_q;
  return std::max(1, std::min(ceil_div(keys, kernel.tile_kv), rows / (2 * kernel.tile_kv)));
}

}  // namespace

bool plan_short(Problem<InferenceParams>& problem, Device const& device, Plan& plan) {
  InferenceParams& p = problem.params;
  BatchLayout const& layout = p.layout;
  bool const is_forced = problem.kernels == FAE_KERNELS_SHORT;
  if (!is_forced && (problem.kernels != FAE_KERNELS_AUTO || problem.max_keys > kMaxKeys)) {
    return false;
  }
  double const rows = double(layout.q.rows) * layout.q.heads;
  if (layout.batch == 0 || rows == 0 || rows > kMaxRows) return false;
  Kernel const* const kernel = find_short_kernel(problem, device, plan.family);
  if (!kernel) return false;
  double const ctas = count_work_tiles(problem, *kernel);
  if (ctas > kMaxRows || !(is_forced || is_fastest(problem, *kernel, device))) return false;

  // The schedule is not `varlen`, since that would bring in the prepare kernel.
  p.schedule = {.max_work_tiles = int(ctas)};
  p.short_schedule = {
      .kv_heads = FastDivmod::of(layout.k.heads),
      .group = FastDivmod::of(layout.group),
      .row_tiles = FastDivmod::of(ceil_div(layout.q.rows * layout.group, kernel->tile_q)),
      .stages = stages_for(*kernel, device, problem.max_keys, int(ctas)),
      .fills_padding = problem.needs(Feature::varlen)};
  plan.kernel = kernel;
  return true;
}

}  // namespace fae
