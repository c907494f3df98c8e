#include "plan/backward_cost.h"

#include <algorithm>
#include <cmath>

namespace fae {

BackwardCost::BackwardCost(Problem<BackwardParams> const& problem, Sequence const& mean,
                           Kernel const& kernel, int sm_count)
    : params_(problem.params),
      kernel_(kernel),
      sm_count_(sm_count),
      group_(params_.layout.group),
      heads_(double(params_.layout.batch) * params_.layout.k.heads),
      is_ragged_(problem.needs(Feature::varlen) && params_.layout.batch > 1),
      is_deterministic_(problem.needs(Feature::deterministic)),
      has_mask_(problem.needs(Feature::attn_mask)) {
  if (mean.q.len == 0 || mean.k.len == 0) return;
  Mask const mask(params_.window, mean);
  auto const key_tiles_of = [&](int first_query, int queries) {
    return mask.key_tiles(first_query, queries, kernel.tile_kv).visible;
  };
  auto const q_tiles_of = [&](int key_tile) {
    return mask.query_tiles(key_tile * kernel.tile_kv, kernel.tile_kv, kernel.tile_q)
        .visible.size();
  };
  Range const tiles = key_tiles_of(0, mean.q.len);
  int const samples[] = {q_tiles_of(tiles.begin), q_tiles_of(tiles.begin + tiles.size() / 2),
                         q_tiles_of(tiles.end - 1)};
  key_tiles_ = tiles.size();
  writers_ = max(key_tiles_of(0, 1).size(), key_tiles_of(mean.q.len - 1, 1).size());
  min_q_tiles_ = std::ranges::min(samples);
  max_q_tiles_ = std::ranges::max(samples);
  last_q_tiles_ = samples[2];
  mean_q_tiles_ = (samples[0] + 2. * samples[1] + samples[2]) / 4;
  loops_shorten_ = samples[0] > samples[1] && samples[1] > samples[2] && !mask.slides();
}

// A ListedLoop is split into consecutive runs, which align if they are whole heads or if every key
// tile has the same steps.
bool BackwardCost::splits_align(int splits) const {
  if (splits == 1 || !kernel_.traits.has(Trait::tile_lists)) return true;
  return group_ % splits == 0 || !(has_mask_ || params_.window.hides_keys());
}

// GPU memory sets the pace of a lone key tile, which shares no rows in L2. The factor is from an
// H200.
double BackwardCost::work_tile_time(double steps) const {
  double const slowdown = key_tiles_ == 1 ? 1.5 : 1;
  double const to_load_and_store = kernel_.tile_kv / 2;  // K and V, and dK and dV
  return steps * kernel_.tile_q * slowdown + to_load_and_store;
}

// The longest sequence of a ragged batch is taken to have up to twice the mean length.
double BackwardCost::longest_work_tile_time(int splits) const {
  double const skew = is_ragged_ ? 2 - 1. / params_.layout.batch : 1;
  LoopSplits const split = LoopSplits::of(group_, splits);
  return work_tile_time(split.heads * std::ceil(skew * max_q_tiles_ / split.q_stride));
}

// Work tiles start longest first. So the SM that takes the longest one of a wave takes the shortest
// of the next, and the busiest SM is the first or the last of the first wave.
double BackwardCost::busiest_sm_time(int splits) const {
  constexpr int kManyWaves = 12;
  double const per_key_tile = heads_ * splits, work_tiles = per_key_tile * key_tiles_;
  double const waves = work_tiles / sm_count_;
  double const mean_time = waves * work_tile_time(mean_steps(splits));
  double const longest = longest_work_tile_time(splits);
  auto const time_of = [&](double index) -> double {
    if (index >= work_tiles) return 0;
    if (loops_are_equal()) return longest;  // each wave has some of the longest splits
    double const later_keys = (key_tiles_ - 1 - std::floor(index / per_key_tile)) * kernel_.tile_kv;
    double const q_tiles =
        std::min<double>(max_q_tiles_, last_q_tiles_ + later_keys / kernel_.tile_q);
    return work_tile_time(q_tiles * group_ / splits);
  };
  if (is_ragged_ || waves > kManyWaves) {
    return std::max(longest, mean_time + time_of(work_tiles - 1) / 2);
  }
  double sms[2] = {};
  for (int wave = 0; wave < waves; ++wave) {
    sms[wave % 2] += time_of(wave * sm_count_);
    sms[1 - wave % 2] += time_of((wave + 1) * sm_count_ - 1);
  }
  return std::max({longest, mean_time, sms[0], sms[1]});
}

// In deterministic mode each writer of a dQ tile lags behind the one before. The lags add up along
// all writers of the tile, and they stagger the start of the first wave.
double BackwardCost::time_in_turns(Partials partials, double busiest_sm) const {
  constexpr double kStepsPerTurn = 1.5;  // to acquire the semaphore, add, and release it
  auto const [splits, dq_parts] = partials;
  double const lag = kernel_.tile_q * (splits_align(splits) ? kStepsPerTurn : mean_steps(splits));
  auto const lag_of_last = [&](double writers) {
    return std::max(std::ceil(writers / dq_parts) - 1, 0.) * lag;
  };
  double const in_first_wave = std::min<double>(writers_, sm_count_ / (heads_ * splits));
  return std::max(busiest_sm + lag_of_last(in_first_wave) / 2,
                  lag_of_last(writers_) + work_tile_time(double(last_q_tiles_) * group_ / splits));
}

// To write `parts` partials of this many floats each, and to sum them. Those that do not stay in L2
// cost twice as much.
double BackwardCost::time_to_sum(int parts, double floats) const {
  constexpr double kLaunch = 48;
  constexpr double kLatencyPerPart = 8;
  constexpr double kPerRow = 3. / 256;  // on the whole GPU
  constexpr double kFloatsInL2 = 6 << 20;
  if (parts == 1) return 0;
  double const rows =
      (parts * floats + std::max(parts * floats - kFloatsInL2, 0.)) / kernel_.head_dim;
  return kLaunch + kLatencyPerPart * min(parts, Accumulator::kMaxUnfoldedParts) + kPerRow * rows;
}

double BackwardCost::time_to_sum(Partials partials) const {
  return time_to_sum(partials.splits, dkv_floats()) +
         time_to_sum(partials.dq_parts, params_.dq_acc.floats_per_part());
}

Partials BackwardCost::best_partials(size_t max_bytes) const {
  constexpr double kWorthwhile = 0.97;  // the model is not exact, and fewer partials are safer
  auto const fit = [&](Partials partials) {
    double const floats = (partials.splits > 1 ? partials.splits * dkv_floats() : 0) +
                          (partials.dq_parts - 1.) * params_.dq_acc.floats_per_part();
    return sizeof(float) * floats <= max_bytes;
  };
  int const max_splits = int(std::min<double>(kMaxSplits, double(max_q_tiles_) * group_));
  // Under a mask the ranks come from the tile lists, which know of one partial only.
  int const max_dq_parts = is_deterministic_ && !has_mask_ ? clamp(writers_, 1, kMaxDqParts) : 1;
  Partials best;
  double best_time = kInfinity;
  auto const may_win = [&](Partials next) { return fit(next) && time_to_sum(next) < best_time; };
  for (int splits = 1; heads_ > 0 && splits <= max_splits && may_win({splits}); ++splits) {
    double const busiest_sm = busiest_sm_time(splits);
    for (Partials next = {splits}; next.dq_parts <= max_dq_parts && may_win(next);
         next.dq_parts *= 2) {
      double const time =
          (is_deterministic_ ? time_in_turns(next, busiest_sm) : busiest_sm) + time_to_sum(next);
      if (time >= kWorthwhile * best_time) continue;
      best = next;
      best_time = time;
    }
  }
  return best;
}

// Without the gap, deterministic causal N=4096 takes over twice as long (H200).
int BackwardCost::heads_for_gap(int steps, int splits) const {
  // A short main loop cannot afford a long gap: 6 steps in a loop of 9 cost 8% (H200).
  double const loop_steps = mean_steps(splits);
  double const gap = std::min<double>(steps, std::max(loop_steps / 5, 2.0));
  return int(std::ceil(gap * sm_count_ / std::max(loop_steps, 2.0) / splits));
}

}  // namespace fae
