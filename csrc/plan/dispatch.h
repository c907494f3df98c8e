// Which kernel serves a call on a GPU.
#pragma once

#include "flashattn_ext.h"
#include "plan/kernel_table.h"

namespace fae {

struct Device {
  int capability;  // major * 10 + minor
  int sm_count;
  char const* name;  // null: the current device, whose name is looked up if a message needs it
};

Device current_device();

// The most shared memory that one block may use.
int smem_kb(int capability);

// Resolves FAE_KERNELS_AUTO. Fails if this build or this GPU cannot run the family.
fae_kernels choose_family(Device const& device, fae_kernels wanted);

struct KernelRequest {
  Pass pass;
  DType dtype;
  Path path;
  int head_dim;
  int head_dim_v;
  int rows;  // queries per sequence, on average; in the decode pass, times the heads of a group
  Fp8Inputs fp8_inputs;
  bool is_basic;  // a forward call without dropout, a KV cache or batch_invariant
};

// The first row of the table that fits.
Kernel const& choose_kernel(Device const& device, fae_kernels family, KernelRequest const& request);

}  // namespace fae
