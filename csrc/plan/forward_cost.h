// A cost model of the forward pass, by which planning chooses among kernels, GQA packing and
// split-KV. Its constants were measured on an H200, and times are in nanoseconds.
#pragma once

#include "plan/plan.h"

namespace fae {

// How a forward kernel would run a call.
struct ForwardChoice {
  Kernel const* kernel;
  bool interleaves;  // the heads of a group (Schedule::interleaved_heads)
  SplitKv split_kv;
  int splits;  // of the longest sequence
  bool reads_kv_once;
  double time;
};

class ForwardCost {
 public:
  // The host does not know the lengths of a varlen batch. It assumes one sequence that is as long
  // as the caller's bounds allow, and that the others share the rest. A cache counts as full.
  ForwardCost(Problem<InferenceParams> const& problem, Device const& device);

  // The same call without the other sequences.
  ForwardCost longest_alone() const;

  KernelCost of(Kernel const& kernel) const;

  double decode_time(Kernel const& kernel) const;
  // What no forward kernel can beat.
  double least_forward_time() const;
  ForwardChoice best_use_of(Kernel const& kernel) const;

 private:
  ForwardCost others_alone() const;
  ForwardChoice choice_with(Kernel const& kernel, bool interleaves) const;
  SplitKv split_kv_for(Kernel const& kernel, Schedule const& schedule) const;
  double step_time(Kernel const& kernel, Schedule const& schedule) const;
  double launch_time() const;
  int keys_of(Sequence const& sequence) const;

  Problem<InferenceParams> const& problem_;
  Device const& device_;
  Sequence longest_;
  Sequence other_;
  int others_;
};

// The most workspace that the partial results of a prefill kernel take, for this call or a smaller
// one.
size_t max_split_bytes(Problem<InferenceParams> const& problem);

}  // namespace fae
