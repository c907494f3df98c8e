#include "api/plan.h"

#include <algorithm>
#include <cmath>

#include "api/failure.h"

namespace fae {
namespace {

// The most that the fp32 parts of dk and dv may take. A call that would need more has enough key
// tiles to fill the GPU without splitting them.
constexpr size_t kMaxSplitBytes = size_t(48) << 20;
constexpr int kMaxSplits = 32;

// Hands out consecutive pieces of the workspace, each starting on a cache line.
class Carver {
 public:
  static constexpr size_t kAlignment = 128;

  explicit Carver(void* workspace) : base_(reinterpret_cast<uintptr_t>(workspace)) {}

  template <class T>
  T* take(size_t count) {
    uintptr_t const address = round_up(base_) + taken_;
    taken_ += round_up(count * sizeof(T));
    return reinterpret_cast<T*>(address);
  }

  size_t bytes() const { return taken_ > 0 ? taken_ + kAlignment : 0; }

 private:
  static size_t round_up(size_t x) { return (x + kAlignment - 1) / kAlignment * kAlignment; }

  uintptr_t base_;
  size_t taken_ = 0;
};

int checked_count(double count, char const* what) {
  if (count <= kMaxRows) return int(count);
  fail(FAE_UNSUPPORTED, "This call has %.0f %s, more than the limit of %d. Split the batch.", count,
       what, kMaxRows);
}

// The problem's sizes as far as the host knows them.
struct Sizes {
  Geometry const& g;
  bool packed;

  int mean_rows(Side const& side) const {
    return packed ? side.rows / std::max(g.batch, 1) : side.rows;
  }
  size_t all_rows(Side const& side) const { return size_t(packed ? 1 : g.batch) * side.rows; }

  // For one head. Every packed sequence may end in a part tile.
  double most_tiles(Side const& side, int tile_rows) const {
    if (!packed) return double(g.batch) * div_up(side.rows, tile_rows);
    return std::min<double>(side.rows, double(side.rows / tile_rows) + g.batch);
  }
};

template <class Params>
Plan start_plan(Problem<Params>& problem, Device const& device, Pass pass) {
  Params& p = problem.params;
  fae_kernels const family = choose_family(device, problem.kernels);
  int const rows = Sizes{p.geometry, problem.packed}.mean_rows(p.geometry.q);
  p.overlap_launches = family == FAE_KERNELS_SM90;
  return {.family = family,
          .kernel = &choose_kernel(device, family,
                                   {pass, p.dtype, problem.path, p.q.cols, p.v.cols, rows})};
}

size_t queue_bytes(int sequences) {
  return sizeof(WorkQueue) + sizeof(QueuedSequence) * size_t(sequences);
}

template <class Params>
void plan_schedule(Problem<Params>& problem, Device const& device, int splits, Plan& plan,
                   Carver& carver) {
  Params& p = problem.params;
  Geometry const& g = p.geometry;
  bool const over_keys = plan.kernel->pass == Pass::backward;
  Side const& side = over_keys ? g.k : g.q;
  int const tile_rows = over_keys ? plan.kernel->tile_kv : plan.kernel->tile_q;
  int const items = checked_count(
      Sizes{g, problem.packed}.most_tiles(side, tile_rows) * side.heads * splits, "tiles");

  // A few rounds of items, all sorted, balance well when dealt out in advance, and that saves the
  // launch which resets the queue. The sm80 kernels leave the dealing to the hardware.
  bool const is_small = items <= 4 * device.sm_count;
  bool const is_uneven = plan.kernel->arch == Arch::sm90 && p.window.hides_keys() && !is_small;
  plan.uses_queue = problem.ragged || problem.deterministic || is_uneven;
  // Taking turns at dq, a head's key tiles must start a few microseconds apart, or each waits for
  // the one before. With 8 heads between them, causal N=4096 runs 1.9 times as fast (H200).
  int const heads_together = problem.deterministic ? 8 : 1;
  p.schedule = {.over_keys = over_keys,
                .ragged = problem.ragged,
                .tile_rows = tile_rows,
                .splits = splits,
                .heads_together = heads_together,
                .merged_items = (is_small ? 4 : 2) * device.sm_count,
                .max_items = items,
                .blocks = std::min(items, device.sm_count)};
  if (plan.uses_queue) {
    p.schedule.queue =
        reinterpret_cast<WorkQueue*>(carver.take<char>(queue_bytes(problem.ragged ? g.batch : 0)));
  }
}

Accumulator accumulator_for(Sizes const& sizes, Side const& side, int cols, int parts,
                            bool lane_major) {
  constexpr int kSlabRows = Accumulator::kSlabRows;
  int const slabs_each = sizes.packed ? 1 : div_up(side.rows, kSlabRows);
  double const slabs =
      double(sizes.g.batch) * slabs_each + (sizes.packed ? side.rows / kSlabRows : 0);
  checked_count(slabs * side.heads, "groups of 16 rows");
  return {.parts = parts,
          .heads = side.heads,
          .slabs = int(std::min<double>(slabs, kMaxRows)),
          .slabs_each = slabs_each,
          .cols = cols,
          .lane_major = lane_major};
}

// Few key tiles with long walks (grouped heads, short keys) would leave SMs idle, so several blocks
// may share a tile's walk. This picks the count by a model of the time, in query rows walked.
int choose_splits(Sizes const& sizes, Window window, Kernel const& kernel, int sm_count,
                  int most_splits) {
  constexpr double kRowsPerItem = 64;  // to load K and V, and store dk and dv
  constexpr double kRowsPerPart = 2;   // to write a part and read it back, with the whole GPU
  Geometry const& g = sizes.g;
  int const q_len = sizes.mean_rows(g.q);
  int const k_len = sizes.mean_rows(g.k);
  double const tiles = double(g.batch) * g.k.heads * div_up(k_len, kernel.tile_kv);
  if (tiles == 0 || g.group == 0) return 1;

  Mask const mask(window, {0, {0, q_len}, {0, k_len}});
  auto const steps_at = [&](int key) {
    int const first_key = key / kernel.tile_kv * kernel.tile_kv;
    return double(g.group) *
           mask.query_tiles(first_key, kernel.tile_kv, kernel.tile_q).visible.size();
  };
  double const ends[] = {steps_at(0), steps_at(k_len / 2), steps_at(k_len - 1)};
  double const longest = std::ranges::max(ends);
  double const mean = (ends[0] + 2 * ends[1] + ends[2]) / 4;

  auto const time = [&](int splits) {
    auto const item = [&](double steps) {
      return std::ceil(steps / splits) * kernel.tile_q + kRowsPerItem;
    };
    double const rounds = tiles * splits / sm_count;
    double const busy = (mean == longest ? std::ceil(rounds) : rounds) * item(mean);
    return std::max(busy, item(longest)) + (splits > 1 ? tiles * splits * kRowsPerPart : 0);
  };
  int best = 1;
  for (int splits = 2; splits <= most_splits; ++splits) {
    if (time(splits) < 0.97 * time(best)) best = splits;
  }
  return best;
}

}  // namespace

Plan plan(Problem<ForwardParams>& problem, Device const& device, void* workspace) {
  Plan plan = start_plan(problem, device, Pass::forward);
  Carver carver(workspace);
  plan_schedule(problem, device, 1, plan, carver);
  plan.workspace_bytes = plan.workspace_bound = carver.bytes();
  return plan;
}

Plan plan(Problem<BackwardParams>& problem, Device const& device, void* workspace) {
  Plan plan = start_plan(problem, device, Pass::backward);
  Kernel const& kernel = *plan.kernel;
  BackwardParams& p = problem.params;
  Geometry const& g = p.geometry;
  Sizes const sizes = {g, problem.packed};

  p.dk_acc = accumulator_for(sizes, g.k, kernel.head_dim, 1, true);
  p.dv_acc = accumulator_for(sizes, g.k, kernel.head_dim_v, 1, true);
  size_t const part_bytes = sizeof(float) * (p.dk_acc.floats() + p.dv_acc.floats());
  size_t const split_bytes = std::min(kMaxSplitBytes, kMaxSplits * part_bytes);
  int const splits = choose_splits(sizes, p.window, kernel, device.sm_count,
                                   split_bytes / std::max<size_t>(part_bytes, 1));

  Carver carver(workspace);
  plan_schedule(problem, device, splits, plan, carver);
  p.delta = {carver.take<float>(sizes.all_rows(g.q) * g.q.heads),
             {problem.packed ? 0 : int64_t(g.q.heads) * g.q.rows, g.q.rows, 1}};
  p.dq_acc = accumulator_for(sizes, g.q, kernel.head_dim, 1, kernel.arch == Arch::sm90);
  p.dq_acc.data = carver.take<float>(p.dq_acc.floats());
  if (problem.deterministic) {
    p.dq_turns = carver.take<int>(p.dq_acc.slab_index(g.q.heads, 0) * p.kTurnsPerTile);
  }
  // A smaller call may split more, and so have the items that call for a queue.
  plan.workspace_bound = carver.bytes() + split_bytes + 2 * Carver::kAlignment;
  if (splits > 1) {
    p.dk_acc.parts = p.dv_acc.parts = splits;
    p.dk_acc.data = carver.take<float>(p.dk_acc.floats());
    p.dv_acc.data = carver.take<float>(p.dv_acc.floats());
  }
  plan.workspace_bytes = carver.bytes();
  return plan;
}

}  // namespace fae
