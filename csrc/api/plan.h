// How a call will run: its kernel, its schedule and the layout of its workspace.
#pragma once

#include <cstddef>

#include "api/dispatch.h"
#include "api/problem.h"

namespace fae {

struct Plan {
  fae_kernels family;
  Kernel const* kernel;
  bool uses_queue;
  size_t workspace_bytes;
  size_t workspace_bound;  // enough for every smaller call too
};

// Completes `problem.params`, with pointers into `workspace`, which may be null for a query.
Plan plan(Problem<ForwardParams>& problem, Device const& device, void* workspace);
Plan plan(Problem<BackwardParams>& problem, Device const& device, void* workspace);

}  // namespace fae
