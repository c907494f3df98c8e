// The kernel table as dispatch and planning read it. The build generates the definitions from
// csrc/kernel_table.txt (see build_support/codegen.py).
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "common/params/backward.h"
#include "common/params/inference.h"
#include "flashattn_ext.h"
#include "plan/features.h"

namespace fae {

// What planning asks of a kernel. The table's forward, prefill, fp8 and lse sections all do
// `forward`, and differ in the features that they take.
enum class Task { forward, backward, decode, dbias, short_forward, short_backward };

// How a kernel works, as far as its plan must allow for it.
enum class Trait {
  persistent,  // It runs at most one CTA per SM, and each CTA takes one work tile after another.
  tile_lists,  // Its main loops follow TileLists.

  // Forward kernels.
  packs_gqa,          // A work tile may hold the same rows of several query heads of one KV head.
  interleaves_heads,  // Or it may hold all heads of a group, interleaved row by row.
  splits_kv,          // Several work tiles may share one tile's keys (schedule/split_kv.h).
  splits_columns,     // Its consumers have the same 64 rows, and divide the columns of O.
  multicast,          // In a dense batch, a 2-CTA cluster on two heads may share its K and V loads.
  multicast_tiles,    // So may a cluster on two query tiles of one head.
  multicast_varlen,   // A cluster on two heads may do so in a varlen batch and over a KV cache too.
  vt_cache,           // It can transpose V once for all work tiles, into the workspace.

  // Backward kernels.
  work_list,      // It reads its work tiles from a list that the preprocess kernel writes.
  lane_major_dq,  // It writes dq_acc 16 bytes at a time (see Accumulator::lane_major).
  dq_writers,     // The first writer of a dQ tile may store, and the last may write dq itself.
  rounds,         // It passes P and dS through the workspace (common/schedule/rounds.h).
};

using Traits = EnumSet<Trait>;

// One row of the table, for one dtype and one path.
struct Kernel {
  char const* name;
  char const* section;  // such as "sm90 forward"
  Task task;
  DType dtype;
  EnumSet<fae_kernels> families;  // that may choose this kernel
  Features features;
  Features needs;  // it serves only calls that have these
  Traits traits;
  int head_dim;
  int head_dim_v;
  int tile_q;
  int tile_kv;
  int smem_kb;
  int min_rows;
  int max_rows;
  int ctas_per_tile;
  int ctas_per_sm;
  // The launcher that matches `task` is set, unless this build leaves the kernel out.
  cudaError_t (*launch_forward)(InferenceParams const&, cudaStream_t);
  cudaError_t (*launch_backward)(BackwardParams const&, cudaStream_t);

  bool is_compiled() const { return launch_forward || launch_backward; }
};

// Every kernel of the table, in its order. Those that this build leaves out are listed too, so that
// dispatch can report one as missing rather than fall back to a slower section in silence.
std::span<Kernel const> kernel_table();

// The compute capabilities (major * 10 + minor) that this build holds machine code for.
std::span<int const> compiled_capabilities();

// The most shared memory that one CTA may use on a GPU, as build_support/targets.py states it.
int smem_kb(int capability);

}  // namespace fae
