// The small kernels around a main kernel, the same for every architecture.
#pragma once

#include <cuda_runtime_api.h>

#include "common/append_params.h"

namespace fae {

// For a ragged batch: checks the index tensors, sorts the sequences into the WorkQueue, and fills
// the rows of the results that belong to no sequence.
cudaError_t launch_prepare(InferenceParams const& params, cudaStream_t stream);
cudaError_t launch_prepare(BackwardParams const& params, cudaStream_t stream);

// Finishes the items that the decode kernel split. If no prepare kernel ran, it also checks the
// index tensors and fills the rows that belong to no sequence.
cudaError_t launch_join(InferenceParams const& params, cudaStream_t stream);

cudaError_t launch_append(AppendParams const& params, cudaStream_t stream);

// Computes delta, lists the items for an sm90 kernel, and zeroes the counters and, if need be,
// dq_acc.
cudaError_t launch_backward_start(BackwardParams const& params, cudaStream_t stream);

// Turns the accumulators into what gradients the main kernel has not written, and computes dsinks.
cudaError_t launch_backward_finish(BackwardParams const& params, cudaStream_t stream);

}  // namespace fae
