// The small kernels around a main kernel, the same for every architecture.
#pragma once

#include <cuda_runtime_api.h>

#include "common/params/backward.h"
#include "common/params/inference.h"
#include "common/problem/geometry.h"

namespace fae {

// A checked call of fae_append_kv, as its kernel receives it.
// New rows, and the tensor that they go to.
struct Transfer {
  TensorView from, to;
  int tokens;
  int heads;
};

struct Rotary {
  StridedView<char const> cos, sin;  // (position, pair), with strides in bytes
  bool is_fp32;
  bool interleaved;
  int channels;  // 0: no rotary
  int positions;
};

struct AppendParams {
  DType dtype;
  bool cache_is_e4m3;
  int batch;
  int slots;  // that each sequence has
  Transfer k, v, q;
  PageTable k_pages, v_pages;
  Descale k_descale, v_descale;
  StridedView<int const> lengths;  // cache_seqlens
  StridedView<int const> counts;   // seqused_q
  StridedView<int const> first_slot;
  StridedView<int> new_lengths;
  Rotary rotary;
  bool q_advances;
  int* error_word;
  bool use_pdl;
};

// For a ragged batch: checks the index tensors, sorts the sequences into the WorkQueue, and fills
// the rows of the results that belong to no sequence.
cudaError_t launch_prepare(InferenceParams const& params, cudaStream_t stream);
cudaError_t launch_prepare(BackwardParams const& params, cudaStream_t stream);

// Finishes the items that the decode kernel split. If no prepare kernel ran, it also checks the
// index tensors and fills the rows that belong to no sequence.
cudaError_t launch_combine(InferenceParams const& params, cudaStream_t stream);

cudaError_t launch_append(AppendParams const& params, cudaStream_t stream);

// Computes delta, lists the items for an sm90 kernel, and zeroes the counters and, if need be,
// dq_acc.
cudaError_t launch_backward_preprocess(BackwardParams const& params, cudaStream_t stream);

// Turns the accumulators into what gradients the main kernel has not written, and computes dsinks.
cudaError_t launch_backward_postprocess(BackwardParams const& params, cudaStream_t stream);

// A checked call of fae_merge, as its kernel receives it.
// What attention gave. A packed result is a batch of one.
struct Result {
  StridedView<char> out;   // (batch, row, head): the first byte of a row
  StridedView<float> lse;  // (batch, head, row)
};

struct MergeParams {
  int batch, rows, heads, cols;
  int count;
  int part_dtype, merged_dtype;  // fae_dtype
  Result parts[FAE_MAX_MERGE_PARTS];
  Result merged;  // its lse is optional
};

cudaError_t launch_merge(MergeParams const& params, cudaStream_t stream);

}  // namespace fae
