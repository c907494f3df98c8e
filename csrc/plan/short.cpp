// Which calls run the kernel for short sequences (kernels/decode/short/), and its grid.
#include <algorithm>

#include "plan/plan.h"
#include "plan/schedule.h"

namespace fae {
namespace {

// One warp goes through all of a row's keys, so beyond this many, split-KV or WGMMA ends sooner.
constexpr int kMaxKeys = 384;

// With cu_seqlens_q, every CTA reads the offsets of all sequences.
constexpr int kMaxPackedSequences = 512;

// Sequences of at most so many queries and keys leave most of the other kernels' tiles empty.
constexpr int kFewQueries = 32;
constexpr int kFewKeys = 128;

// For each KV head. find_work.cuh has the numbering of a packed call's tiles.
double row_tiles_of(Problem<InferenceParams> const& problem, Kernel const& kernel) {
  BatchLayout const& layout = problem.params.layout;
  int const rows = layout.q.rows * layout.group;
  return problem.has_cu_seqlens ? double(rows / kernel.tile_q) + layout.batch
                                : double(ceil_div(rows, kernel.tile_q)) * layout.batch;
}

bool is_fastest(Problem<InferenceParams> const& problem, Kernel const& kernel, Device const& device,
                double ctas) {
  if (problem.has_cu_seqlens && problem.params.layout.batch > kMaxPackedSequences) return false;
  if (problem.max_queries <= kFewQueries && problem.max_keys <= kFewKeys) return true;
  double const cta_us = 2.5 + problem.max_keys * (0.008 + 0.00006 * kernel.head_dim);
  double const waves = std::max(1., ctas / (device.sm_count * kernel.ctas_per_sm));
  return cta_us * waves <= (problem.needs(Feature::varlen) ? 12 : 6);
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
  Kernel const* const kernel =
      find_kernel(device, plan.family, request_for(problem, Task::short_forward, problem.max_keys));
  if (!kernel) return false;
  double const ctas = row_tiles_of(problem, *kernel) * layout.k.heads;
  if (ctas > kMaxRows || !(is_forced || is_fastest(problem, *kernel, device, ctas))) return false;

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
