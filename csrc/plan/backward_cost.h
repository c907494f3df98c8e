// A cost model of the backward pass, and the choices for its schedule that follow from it. A work
// tile is one tile of keys, and each step of its main loop is one query tile of one head.
#pragma once

#include "plan/plan.h"

namespace fae {

// The fp32 partials that let more CTAs work at once.
struct Partials {
  int splits = 1;    // of each main loop, with a partial of dK and dV each
  int dq_parts = 1;  // of dq_acc, in deterministic mode; a power of two
};

class BackwardCost {
 public:
  static constexpr int kMaxSplits = 256;
  static constexpr int kMaxDqParts = 64;

  // The host does not know the lengths of a varlen batch, so it takes every sequence for `mean`.
  BackwardCost(Problem<BackwardParams> const& problem, Sequence const& mean, Kernel const& kernel,
               int sm_count);

  // Few key tiles with long main loops (GQA, short keys) would leave SMs idle, so a key tile's loop
  // may be split among several CTAs. In deterministic mode, so would many key tiles that take turns
  // at few tiles of dQ. The partials take at most `max_bytes`, beyond the first of dq_acc.
  Partials best_partials(size_t max_bytes) const;

  // Whether the writers of a dQ tile are the same split of each key tile, and so reach it together.
  bool splits_align(int splits) const;

  // A key tile that waits on the dQ semaphore should start some `steps` after the key tile before
  // it. Interleaving the work tiles of this many KV heads makes that gap.
  int heads_for_gap(int steps, int splits) const;

  // Whether later key tiles have shorter main loops, as under a causal mask.
  bool loops_shorten() const { return loops_shorten_; }
  bool loops_are_short(int splits) const { return mean_steps(splits) < 48; }
  bool loops_are_equal() const { return !is_ragged_ && !has_mask_ && min_q_tiles_ == max_q_tiles_; }
  bool has_few_waves(int splits) const {
    return heads_ * key_tiles_ * splits <= kFewWaves * sm_count_;
  }
  int writers() const { return writers_; }

 private:
  // Times are in units of one query row of the main loop.
  double work_tile_time(double steps) const;
  double longest_work_tile_time(int splits) const;
  double busiest_sm_time(int splits) const;
  double time_in_turns(Partials partials, double busiest_sm) const;
  double time_to_sum(int parts, double floats) const;
  double time_to_sum(Partials partials) const;

  double dkv_floats() const {
    return params_.dk_acc.floats_per_part() + params_.dv_acc.floats_per_part();
  }
  double mean_steps(int splits) const { return mean_q_tiles_ * group_ / splits; }

  BackwardParams const& params_;
  Kernel const& kernel_;
  int sm_count_;
  int group_;
  double heads_;  // KV heads of all sequences
  bool is_ragged_;
  bool is_deterministic_;
  bool has_mask_;
  int key_tiles_ = 0;  // of one head, that some query sees
  int writers_ = 0;    // the most of one dQ tile
  // How many query tiles see one key tile.
  int min_q_tiles_ = 0;
  int max_q_tiles_ = 0;
  int last_q_tiles_ = 0;
  double mean_q_tiles_ = 0;
  bool loops_shorten_ = false;
};

}  // namespace fae
