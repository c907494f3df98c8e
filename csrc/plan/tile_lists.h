// The part of a plan that concerns attn_mask and attn_bias: the packed form of a bool mask, and the
// TileLists that the main kernel follows (common/schedule/tile_list.h).
#pragma once

#include "plan/plan.h"

namespace fae {

// Call this once `params.schedule` is planned. `is_ordered` says that the work tiles must start in
// the Schedule's order, because they wait for each other. Returns bytes that suffice for every
// smaller call too.
template <class Params>
size_t plan_tile_lists(Problem<Params>& problem, Kernel const& kernel, bool is_ordered,
                       WorkspaceAllocator& allocator);

}  // namespace fae
