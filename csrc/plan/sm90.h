// The planning for traits that only the sm90 kernels have so far, with thresholds measured on an
// H200. Each function looks at the kernel's traits, or says which one it is for.
#pragma once

#include "plan/backward_cost.h"
#include "plan/plan.h"

namespace fae {

// The forward pass (sm90_forward.cpp).

// Whether a kernel with more than two consumer warpgroups beats one with two, which wastes less on
// the ends of sequences and on the last wave. `rows` is a sequence's mean number of queries.
bool large_tiles_pay(BatchLayout const& layout, int rows, Kernel const& kernel,
                     Device const& device);

// Turns on GQA packing in a schedule of whole tiles: the interleaved form if asked, and otherwise
// the other one where the kernel has it and it pays.
void pack_heads(Schedule& schedule, BatchLayout const& layout, int rows, Kernel const& kernel,
                bool interleaves, Device const& device);

// Turns on multicast in `p.schedule`, where the kernel has it and it pays. `typical` has the mean
// lengths, or for its keys the capacity of a KV cache.
void plan_multicast(InferenceParams& p, Sequence const& typical, Kernel const& kernel,
                    Device const& device);

// Whether the kernel transposes V once for all work tiles, and where. The schedule must be planned
// already. If the result is used, the work tiles must be fetched from a queue.
VtCache plan_vt_cache(InferenceParams const& p, Kernel const& kernel, Device const& device,
                      WorkspaceAllocator& allocator);

// The most workspace that plan_vt_cache takes for this call or a smaller one.
size_t max_vt_cache_bytes(InferenceParams const& p);

// The backward pass of a kernel with Trait::dq_writers (sm90_backward.cpp).

// Whether DqOrder::first_stores beats DqOrder::atomic.
bool first_store_pays(BackwardParams const& p, Kernel const& kernel, BackwardCost const& cost,
                      int splits);

// For an order other than atomic: what the first and the last writer of a dQ tile do, and the order
// of the work tiles that suits them. `mean` has the mean lengths.
void plan_dq_writers(BackwardParams& p, Sequence const& mean, Kernel const& kernel,
                     BackwardCost const& cost);

}  // namespace fae
