// Whether the Hopper e4m3 kernel transposes V once for all items, and the room that this takes.
#pragma once

#include "common/params/inference.h"
#include "plan/dispatch.h"
#include "plan/workspace.h"

namespace fae {

// For a call whose schedule is planned. If the slots are used, its items must come from a queue.
VtCache plan_vt_cache(InferenceParams const& p, Kernel const& kernel, Device const& device,
                      WorkspaceAllocator& carver);

// Enough for every smaller call too.
size_t max_vt_cache_bytes(InferenceParams const& p);

}  // namespace fae
