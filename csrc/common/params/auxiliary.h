// The parameters and launchers of the small kernels that run before or after a main kernel. They
// are the same for every architecture.
#pragma once

#include <cuda_runtime_api.h>

#include "common/params/backward.h"
#include "common/params/inference.h"
#include "common/problem/geometry.h"

namespace fae {

// New rows, and the tensor that they go to.
struct Transfer {
  TensorView from, to;
  SeqlenInfo seqlens;  // of `from`, without seqused
};

struct Rotary {
  StridedView<char const> cos, sin;  // (position, pair), with strides in bytes
  bool is_fp32;
  bool interleaved;
  int channels;  // 0: no rotary
  int positions;
};

// A checked call of fae_append_kv, as its kernel receives it.
struct AppendParams {
  DType dtype;
  bool cache_is_e4m3;
  int batch;
  int slots;  // the capacity of each sequence in the cache
  Transfer k, v, q;
  PageTable k_pages, v_pages;
  Descale k_descale, v_descale;
  StridedView<int const> lengths;  // cache_seqlens
  StridedView<int const> counts;   // seqused_q
  StridedView<int const> first_slot;
  StridedView<int> new_lengths;
  Rotary rotary;
  bool has_q;       // q's lengths are known
  bool rotates_q;   // q has a tensor to go to
  bool q_advances;  // each query has its own rotary position, and not that of the first
  int* error_word;
  bool use_pdl;
};

// The new keys or values of a call of fae_write_kv, and their cache.
struct SlotTransfer {
  TensorView from, to;
  StridedView<float const> descale;  // (head); absent: 1
};

// A checked call of fae_write_kv, as its kernel receives it.
struct WriteParams {
  DType dtype;
  bool quantizes;  // from `dtype` to e4m3; otherwise the bits are copied
  int tokens, heads;
  SlotTransfer k, v;
  void const* slots;
  int64_t slots_stride;
  bool slots_are_int64;
  uint64_t page_slots, cache_slots;
  int* error_word;
  bool use_pdl;
};

// For a varlen batch: checks the index tensors, sorts the sequences into the WorkQueue, and fills
// the padding rows of the results.
cudaError_t launch_prepare(InferenceParams const& params, cudaStream_t stream);
cudaError_t launch_prepare(BackwardParams const& params, cudaStream_t stream);

// A bool mask, and the BlockMask::blocks and patterns that it becomes. Both are contiguous, with
// blocks of kMaskBlock and a pattern for each. Positions past the mask's end repeat its last row or
// column.
struct PackMaskParams {
  StridedView<uint8_t const, 4> mask;
  int sizes[4];
  int* blocks;
  MaskPattern* patterns;        // optional
  bool skips_unnamed_patterns;  // those of empty and full blocks
  bool use_pdl;
};

cudaError_t launch_pack_mask(PackMaskParams const& params, cudaStream_t stream);

// Writes BlockMask::summaries.
cudaError_t launch_summarize_ranges(ForwardParams const& params, cudaStream_t stream);

// Writes the TileLists of a call that has them, and sorts its work tiles.
cudaError_t launch_list_tiles(ForwardParams const& params, cudaStream_t stream);

// Combines the partial results of the work tiles that the decode kernel split. If no prepare kernel
// ran, this also checks the index tensors and fills the padding rows.
cudaError_t launch_combine(InferenceParams const& params, cudaStream_t stream);

// Combines the partial results of the sequences that a prefill kernel split.
cudaError_t launch_combine_splits(InferenceParams params, cudaStream_t stream);
// The same for the lse kernel of e4m3 queries, whose partial results have no O.
cudaError_t launch_combine_lse(InferenceParams const& params, cudaStream_t stream);

cudaError_t launch_append(AppendParams const& params, cudaStream_t stream);
cudaError_t launch_write(WriteParams const& params, cudaStream_t stream);

// Computes delta, writes the work descriptors for an sm90 kernel, and zeroes the counters and, if
// need be, dq_acc.
cudaError_t launch_backward_preprocess(BackwardParams const& params, cudaStream_t stream);

// Converts the fp32 accumulators into those gradients that the main kernel has not written, and
// computes dsinks.
cudaError_t launch_backward_postprocess(BackwardParams const& params, cudaStream_t stream);

// The same after the kernel for short sequences, with launch_check_and_fill in a varlen call.
cudaError_t launch_short_postprocess(BackwardParams const& params, cudaStream_t stream);

// Checks the index tensors and fills the padding rows, after a main kernel that had no prepare
// kernel.
cudaError_t launch_check_and_fill(InferenceParams const& params, cudaStream_t stream);
cudaError_t launch_check_and_fill(BackwardParams const& params, cudaStream_t stream);

// Sums the partials of the dbias kernel, if it has left any.
cudaError_t launch_sum_dbias(BackwardParams const& params, cudaStream_t stream);

// The result of attention over some of the keys. A varlen result is a batch of one.
struct Result {
  StridedView<char> out;   // (batch, row, head): the first byte of a row
  StridedView<float> lse;  // (batch, head, row)
};

// A checked call of fae_merge, as its kernel receives it.
struct MergeParams {
  int batch, rows, heads, cols;
  int count;
  int part_dtype, merged_dtype;  // fae_dtype
  Result parts[FAE_MAX_MERGE_PARTS];
  Result merged;  // its lse is optional
};

cudaError_t launch_merge(MergeParams const& params, cudaStream_t stream);

}  // namespace fae
