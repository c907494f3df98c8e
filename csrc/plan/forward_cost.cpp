#include "plan/forward_cost.h"

#include <algorithm>

#include "plan/sm90.h"

namespace fae {
namespace {

constexpr double kNsPerUnit = 0.1;  // of a KernelCost

// A call that would need more has enough work tiles to fill the GPU without splitting them.
constexpr size_t kMaxPartialBytes = size_t(32) << 20;
constexpr int kMaxPartialRows = 1 << 17;
constexpr int kMaxSplits = 1024;

// What a call takes beyond its main loops.
constexpr double kForwardLaunchTime = 5000;
constexpr double kPrepareTime = 8000;
constexpr double kDecodeLaunchTime = 6000;
constexpr double kDecodeTimePerValue = 1.25;  // of a work tile's O, to combine warps and splits

// Interleaved heads give up TMA for Q and O, and multicast. At head size 64 the softmax hides that.
constexpr double kInterleavingPenalty = 1.09;

double all_rows(Problem<InferenceParams> const& problem) {
  BatchLayout const& layout = problem.params.layout;
  return double(problem.has_cu_seqlens ? 1 : layout.batch) * layout.q.rows * layout.q.heads;
}

// To start and end a work tile. The loads of an sm90 prefill kernel take long to get under way.
double work_tile_time(Kernel const& kernel, Schedule const& schedule) {
  if (!kernel.traits.covers({Trait::persistent, Trait::interleaves_heads})) return 700;
  return schedule.interleaves() ? 2800 : 2300;
}

// One SM's share of the memory's bandwidth is 33 bytes per nanosecond.
double memory_time_per_key(InferenceParams const& p) { return 2. * (p.k.cols + p.v.cols) / 33; }

// A forward kernel's tiles leave the memory idle for longer than the decode kernel's even ranges.
constexpr double kForwardMemoryFactor = 1.06;

}  // namespace

ForwardCost::ForwardCost(Problem<InferenceParams> const& problem, Device const& device)
    : problem_(problem), device_(device), others_(std::max(problem.params.layout.batch - 1, 0)) {
  BatchLayout const& layout = problem.params.layout;
  auto const share_of_rest = [&](int rows, int longest) {
    return std::min(std::max((rows - longest) / std::max(others_, 1), 1), longest);
  };
  // The splits of a dense batch must be planned for its true length.
  int const keys = problem.needs(Feature::varlen) ? problem.max_keys : layout.k.rows;
  longest_ = other_ = {0, {0, problem.max_queries}, {0, keys}};
  if (!problem.has_cu_seqlens) return;
  other_.q.len = share_of_rest(layout.q.rows, problem.max_queries);
  if (!problem.params.is_cache) other_.k.len = share_of_rest(layout.k.rows, problem.max_keys);
}

ForwardCost ForwardCost::longest_alone() const {
  ForwardCost alone = *this;
  alone.others_ = 0;
  return alone;
}

ForwardCost ForwardCost::others_alone() const {
  ForwardCost rest = *this;
  rest.longest_ = other_;
  rest.others_ = others_ - 1;
  return rest;
}

KernelCost ForwardCost::of(Kernel const& kernel) const {
  // The times are for a head size of 128. Below 90, the softmax sets the pace.
  int const latent_dim = kernel.needs.has(Feature::qv) ? kernel.head_dim_v : 0;
  double const width = std::max(kernel.head_dim + latent_dim + kernel.head_dim_v, 180) / 256.;
  double const memory = memory_time_per_key(problem_.params);
  auto const cost = [&](int slab_rows, bool packs_heads, double memory_factor, double per_slab,
                        double per_slab_and_key) {
    auto const units = [](double ns) { return int(ns / kNsPerUnit); };
    return KernelCost{floor_log2(slab_rows), packs_heads, units(memory * memory_factor),
                      units(per_slab * width), units(per_slab_and_key * width)};
  };
  // In the widest rows on mma.sync, every warp that shares a slab repeats its softmax.
  if (kernel.head_dim == kMlaHeadDim) {
    if (kernel.task == Task::decode) return cost(16, true, 1, 600, kernel.tile_q > 16 ? 6.6 : 7.7);
    return cost(kernel.tile_q, kernel.traits.has(Trait::interleaves_heads), kForwardMemoryFactor,
                2000, 23.5);
  }
  if (kernel.task == Task::decode) return cost(16, true, 1, 1900, 5.9);
  bool const interleaves = kernel.traits.has(Trait::interleaves_heads);
  // On mma.sync, a tile with few rows is hardly quicker than a full one.
  if (!kernel.traits.has(Trait::persistent)) {
    return cost(kernel.tile_q, interleaves, kForwardMemoryFactor, 2000, 21.6 * kernel.tile_q / 128);
  }
  // Widening an e4m3 cache sets the pace of the WGMMA kernel for MLA.
  if (kernel.traits.has(Trait::splits_columns)) {
    double const per_key = problem_.needs(Feature::e4m3_kv) ? 11.4 : 6.4;
    return cost(64, interleaves, kForwardMemoryFactor, 1100, per_key);
  }
  double const per_key = problem_.needs(Feature::e4m3_qkv) ? 4.7 : kernel.tile_q > 128 ? 5.4 : 6.2;
  return cost(64, interleaves, kForwardMemoryFactor, 2800, per_key);
}

int ForwardCost::keys_of(Sequence const& sequence) const {
  return Mask(problem_.params.window, sequence).visible_keys(0, sequence.q.len).size();
}

double ForwardCost::launch_time() const {
  return kForwardLaunchTime + (problem_.needs(Feature::varlen) ? kPrepareTime : 0);
}

double ForwardCost::decode_time(Kernel const& kernel) const {
  BatchLayout const& layout = problem_.params.layout;
  KernelCost const cost = of(kernel);
  auto const time_of = [&](Sequence const& sequence) {
    return kNsPerUnit * cost.time(sequence.q.len, layout.group, keys_of(sequence));
  };
  return kDecodeLaunchTime +
         kDecodeTimePerValue * kernel.head_dim_v *
             std::min(longest_.q.len * layout.group, kernel.tile_q) +
         (time_of(longest_) + others_ * time_of(other_)) * layout.k.heads / device_.sm_count;
}

double ForwardCost::least_forward_time() const {
  double const keys = keys_of(longest_) + double(others_) * keys_of(other_);
  return launch_time() + keys * problem_.params.layout.k.heads / device_.sm_count *
                             memory_time_per_key(problem_.params) * kForwardMemoryFactor;
}

double ForwardCost::step_time(Kernel const& kernel, Schedule const& schedule) const {
  constexpr double kLoneConsumerSlabs = 1.3;  // nothing overlaps its softmax
  KernelCost const cost = of(kernel);
  int const slab_rows = 1 << cost.slab_rows_log2;
  int const rows = std::min(longest_.q.len * schedule.interleaved_heads.value, schedule.tile_rows);
  double const slabs =
      kernel.traits.has(Trait::persistent) && !kernel.traits.has(Trait::splits_columns)
          ? std::max<double>(ceil_div(rows, slab_rows) << schedule.packed_heads_log2,
                             kLoneConsumerSlabs)
          : kernel.ctas_per_sm;
  return kNsPerUnit * cost.per_slab_and_key * kernel.tile_kv * slabs;
}

SplitKv ForwardCost::split_kv_for(Kernel const& kernel, Schedule const& schedule) const {
  bool const is_batch_invariant = problem_.needs(Feature::batch_invariant);
  SplitKv split_kv = {
      .is_batch_invariant = is_batch_invariant,
      .tile_keys = FastDivmod::of(kernel.tile_kv),
      .segments = KeySegments(kernel.tile_kv, is_batch_invariant),
      .concurrent_ctas = device_.sm_count * kernel.ctas_per_sm,
      .work_tile_time = float(work_tile_time(kernel, schedule) / step_time(kernel, schedule))};
  if (!kernel.traits.has(Trait::splits_kv) || all_rows(problem_) == 0) return split_kv;
  // The FP8 kernel has no segments, so its splits would change a row's bits.
  if (split_kv.is_batch_invariant && problem_.needs(Feature::e4m3_qkv)) return split_kv;
  int const tiles = std::max(ceil_div(longest_.k.len, kernel.tile_kv), 1);
  int const asked = problem_.num_splits > 0 ? problem_.num_splits : kMaxSplits;
  split_kv.max_splits = split_kv.is_batch_invariant
                            ? split_kv.segments.index_at(tiles - 1) + 1
                            : std::min({ceil_div(tiles, SplitKv::kMinLength), asked, kMaxSplits});
  // Unless the kernel is persistent, each work tile that there may be costs a CTA.
  int const waves = kernel.traits.has(Trait::persistent) ? 32 : 8;
  split_kv.max_added_work_tiles = waves * split_kv.concurrent_ctas;
  split_kv.max_partial_rows = std::min<double>(
      {all_rows(problem_) * split_kv.max_splits, kMaxPartialRows,
       double(kMaxPartialBytes / SplitPartials::row_bytes(problem_.params.out.cols))});
  // Even one lone work tile may be too short to gain.
  if (!split_kv.may_pay(split_kv.load_with({1, 1, tiles, tiles}, SplitKv::kNoSplit)))
    split_kv.max_splits = 1;
  return split_kv;
}

ForwardChoice ForwardCost::choice_with(Kernel const& kernel, bool interleaves) const {
  InferenceParams const& p = problem_.params;
  Schedule schedule = {.tile_rows = kernel.tile_q};
  pack_heads(schedule, p.layout, others_ > 0 ? other_.q.len : longest_.q.len, kernel, interleaves,
             device_);
  SplitKv const split_kv = split_kv_for(kernel, schedule);
  SequenceLoad const longest = split_kv.load_of(p.layout, p.window, schedule, longest_);
  SequenceLoad const other = split_kv.load_of(p.layout, p.window, schedule, other_);
  auto const batch_with = [&](int length) {
    BatchLoad batch = split_kv.load_with(longest, length);
    batch.add(split_kv.load_with(other, length), others_);
    return batch;
  };

  BatchLoad const whole = batch_with(SplitKv::kNoSplit);
  int best = SplitKv::kNoSplit;
  float best_score = split_kv.score(whole);
  for (int nth = split_kv.may_pay(whole) ? 1 : SplitKv::kCandidates; nth < SplitKv::kCandidates;
       ++nth) {
    int const length = split_kv.candidate(nth, whole);
    float const score = split_kv.score(batch_with(length));
    if (score < best_score) best = length;
    best_score = std::min(score, best_score);
  }
  bool const is_slowed =
      interleaves && kernel.head_dim > 64 && !kernel.traits.has(Trait::splits_columns);
  double const loops = split_kv.time_of(batch_with(best)) * step_time(kernel, schedule) *
                       (is_slowed ? kInterleavingPenalty : 1);
  // Where memory sets the pace, the shorter loops still end a little sooner.
  double const memory = least_forward_time() - launch_time();
  int const cluster_tiles = kernel.traits.has(Trait::splits_columns) ? 2 : 1;
  return {.kernel = &kernel,
          .interleaves = interleaves,
          .split_kv = split_kv,
          .splits = split_kv.splits_of(longest, best),
          // The work tiles of a cluster, or of a single wave, read their keys together.
          .reads_kv_once = other.work_tiles <= p.layout.k.heads * cluster_tiles ||
                           (best != SplitKv::kNoSplit &&
                            batch_with(best).work_tiles <= split_kv.concurrent_ctas),
          .time = launch_time() + std::max(loops, memory) + 0.1 * std::min(loops, memory)};
}

ForwardChoice ForwardCost::best_use_of(Kernel const& kernel) const {
  BatchLayout const& layout = problem_.params.layout;
  // Dropout draws its bits for pairs of queries of one head.
  bool const may_interleave = kernel.traits.has(Trait::interleaves_heads) && layout.group > 1 &&
                              !problem_.needs(Feature::dropout) &&
                              double(layout.q.rows) * layout.group <= kMaxRows;
  if (!may_interleave || kernel.traits.has(Trait::splits_columns))
    return choice_with(kernel, may_interleave);
  ForwardChoice const apart = choice_with(kernel, false), interleaved = choice_with(kernel, true);
  if (interleaved.time < apart.time) return interleaved;
  // The long contexts may be those of the other sequences. They can lose far more by half-empty
  // tiles than the longest loses by interleaving. Those of few rows are left to decode.
  constexpr int kFewRows = 32;
  bool const others_differ = problem_.params.is_cache && others_ > 0 &&
                             other_.q.len < longest_.q.len &&
                             other_.q.len * layout.group > kFewRows;
  return others_differ && others_alone().best_use_of(kernel).interleaves ? interleaved : apart;
}

size_t max_split_bytes(Problem<InferenceParams> const& problem) {
  constexpr int kMinTileKeys = 16;
  InferenceParams const& p = problem.params;
  double const splits =
      std::min(ceil_div(p.layout.k.rows, SplitKv::kMinLength * kMinTileKeys), kMaxSplits);
  double const bytes = all_rows(problem) * splits * SplitPartials::row_bytes(p.out.cols);
  return std::min<double>(bytes, kMaxPartialBytes) + 3 * WorkspaceAllocator::kAlignment;
}

}  // namespace fae
