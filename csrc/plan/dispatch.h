// Dispatch: which kernel serves a call on a GPU.
//
// A family (fae_kernels) is the set of kernels that a kind of GPU uses: those of its own
// architecture, and the sm80 ones for what they do not take. Within the family, a call gets the
// first row of the kernel table that fits the GPU and covers the request.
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

// Resolves FAE_KERNELS_AUTO and FAE_KERNELS_SHORT. Fails if this build or this GPU cannot run the
// family.
fae_kernels choose_family(Device const& device, fae_kernels wanted);

// Whether the family launches its kernels with programmatic dependent launch (PDL), which lets
// each one start while the kernel before it ends.
inline bool uses_pdl(fae_kernels family) { return family == FAE_KERNELS_SM90; }

// Whether a memory-bound kernel starts with an L2 prefetch. That takes the bulk prefetch
// instruction of sm90, and has been measured on Hopper alone.
inline bool prefetches_kv(fae_kernels family) { return family == FAE_KERNELS_SM90; }

struct KernelRequest {
  Task task;
  DType dtype;
  Features features;
  int head_dim;
  int head_dim_v;
  int rows;                // compared with a row's min_rows, which csrc/kernel_table.txt describes
  int longest = kMaxRows;  // of the queries and the keys, compared with a row's max_rows
  Traits traits = {};      // that the kernel must have

  KernelRequest with(Trait trait) const {
    KernelRequest narrower = *this;
    narrower.traits.add_if(true, trait);
    return narrower;
  }
};

// Fails, with the reason, if no kernel of the family covers the request or the build lacks it.
Kernel const& choose_kernel(Device const& device, fae_kernels family, KernelRequest const& request);

// The same, but returns null in place of failing.
Kernel const* find_kernel(Device const& device, fae_kernels family, KernelRequest const& request);

// The features that at least one decode kernel takes.
Features decode_features();

}  // namespace fae
