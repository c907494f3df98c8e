// Which calls run the kernels for short sequences (kernels/decode/short/ and
// kernels/sm80/short_backward/), and the grid of the forward one.
#include <algorithm>

#include "plan/plan.h"
#include "plan/schedule.h"

namespace fae {
namespace {

// One warp goes through all of a row's keys, so beyond this many, split-KV or WGMMA ends sooner.
constexpr int kMaxKeys = 512;

// With cu_seqlens_q, every CTA reads the offsets of all sequences.
constexpr int kMaxPackedSequences = 1024;

// After a kernel that takes whole sequences, a second launch checks the index tensors. A batch of
// so few does not repay that, and keeps to the kernels' spare CTAs.
constexpr int kFewSequences = 64;

constexpr int kSlabRows = 16;  // of one warp

// Whether a forward kernel has one CTA for each sequence and KV head.
bool takes_whole_sequences(Kernel const& kernel) { return kernel.max_rows < kMaxRows; }

// find_work.cuh has the numbering of a packed call's tiles.
double count_work_tiles(Problem<InferenceParams> const& problem, Kernel const& kernel) {
  BatchLayout const& layout = problem.params.layout;
  if (takes_whole_sequences(kernel)) return double(layout.batch) * layout.k.heads;
  int const rows = layout.q.rows * layout.group;
  double const each_head = problem.has_cu_seqlens
                               ? double(rows / kernel.tile_q) + layout.batch
                               : double(ceil_div(rows, kernel.tile_q)) * layout.batch;
  return each_head * layout.k.heads;
}

// Of the scores of one sequence and KV head, for the rows with a max_rows.
int longest_side(Problem<InferenceParams> const& problem) {
  BatchLayout const& layout = problem.params.layout;
  if (problem.has_cu_seqlens && layout.batch <= kFewSequences) return kMaxRows;
  return std::max(problem.max_keys, problem.max_queries * layout.group);
}

// Larger KV tiles take fewer steps, but fewer of their CTAs fit an SM. So they are about a tenth
// faster if the call is one wave, and a tenth slower if not (H200).
Kernel const* find_short_kernel(Problem<InferenceParams> const& problem, Device const& device,
                                fae_kernels family) {
  auto const find = [&](int keys) {
    KernelRequest request = request_for(problem, Task::short_forward, keys);
    request.longest = longest_side(problem);
    return find_kernel(device, family, request);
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
  if (takes_whole_sequences(kernel)) return true;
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

// How many CTAs each sequence and KV head may have in the backward pass. Beyond half of those that
// the GPU holds, their partials cost more than they gain (H200).
double room_for_splits(BatchLayout const& layout, Kernel const& kernel, Device const& device) {
  return device.sm_count * kernel.ctas_per_sm / 2. / layout.batch / layout.k.heads;
}

// Summing the partials takes a launch, which costs as much as one or two steps (H200).
int backward_splits(int steps, double room) {
  constexpr int kMinSteps = 3;
  if (steps < kMinSteps) return 1;
  int const most = int(std::clamp<double>(room, 1, Accumulator::kMaxUnfoldedParts));
  return ceil_div(steps, ceil_div(steps, most));
}

// The other backward kernels cost more for each work tile, but their main loops are pipelined. They
// win with long loops, unless few queries leave their steps half empty. `steps` are those of one
// CTA. The bounds are from about 300 shapes on an H200.
bool is_fastest(Problem<BackwardParams> const& problem, Kernel const& kernel, int steps,
                bool fills_gpu) {
  constexpr int kFewQueries = 32;
  constexpr double kMaxWork = 3 << 19;  // scores times head size
  if (problem.max_keys > kernel.tile_kv) return false;
  BatchLayout const& layout = problem.params.layout;
  int const mean_queries = Sizes{layout, problem.has_cu_seqlens}.mean_rows(layout.q);
  if (mean_queries <= kFewQueries && problem.max_queries <= 2 * kFewQueries) return true;
  double const work = double(steps) * kernel.tile_q * kernel.tile_kv * kernel.head_dim;
  return steps <= (fills_gpu ? 16 : 4) && work <= kMaxWork;
}

}  // namespace

ShortBackward choose_short_backward(Problem<BackwardParams> const& problem, Device const& device,
                                    fae_kernels family) {
  BatchLayout const& layout = problem.params.layout;
  bool const is_forced = problem.kernels == FAE_KERNELS_SHORT;
  if (!(is_forced || problem.kernels == FAE_KERNELS_AUTO) || problem.max_keys > kMaxKeys) return {};
  double const ctas = double(layout.batch) * layout.k.heads;
  double const rows = (double(layout.q.rows) + kSlabRows) * layout.q.heads;
  if (ctas == 0 || layout.group == 0 || std::max(ctas, rows) > kMaxRows) return {};
  Kernel const* const kernel =
      find_kernel(device, family, request_for(problem, Task::short_backward, problem.max_keys));
  if (!kernel) return {};
  int const slabs = ceil_div(problem.max_queries, kSlabRows) * layout.group;
  int const steps = ceil_div(slabs, kernel->tile_q / kSlabRows);
  double const room = room_for_splits(layout, *kernel, device);
  int const splits = backward_splits(steps, room);
  if (!is_forced && !is_fastest(problem, *kernel, ceil_div(steps, splits), room <= 1)) return {};
  return {kernel, splits};
}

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

  bool const is_varlen = problem.needs(Feature::varlen);
  bool const checks_after =
      is_varlen && takes_whole_sequences(*kernel) && layout.batch > kFewSequences;
  // The schedule is not `varlen`, since that would bring in the prepare kernel.
  p.schedule = {.max_work_tiles = int(ctas)};
  p.short_schedule = {
      .kv_heads = FastDivmod::of(layout.k.heads),
      .group = FastDivmod::of(layout.group),
      .row_tiles = FastDivmod::of(ceil_div(layout.q.rows * layout.group, kernel->tile_q)),
      .stages = stages_for(*kernel, device, problem.max_keys, int(ctas)),
      .fills_padding = is_varlen && !checks_after,
      .checks_after = checks_after};
  plan.kernel = kernel;
  return true;
}

}  // namespace fae
