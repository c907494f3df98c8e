// Whether a call runs the decode kernel, and on how many blocks.
#pragma once

#include "plan/plan.h"
#include "plan/workspace.h"

namespace fae {

// Whether this call, or one with fewer queries, could.
bool may_decode(Problem<InferenceParams> const& problem);

// Sets `plan.decode_kernel`, and the line and slots of `problem.params`. Returns whether the decode
// kernel takes every sequence.
bool plan_decode(Problem<InferenceParams>& problem, Device const& device, Plan& plan,
                 WorkspaceAllocator& carver);

// The workspace that plan_decode takes for any call of this head size.
size_t most_decode_bytes(Device const& device, int head_dim_v);

}  // namespace fae
