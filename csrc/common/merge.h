// A checked call of fae_merge, as its kernel receives it.
#pragma once

#include <cuda_runtime_api.h>

#include "common/geometry.h"

namespace fae {

// What attention gave. A packed result is a batch of one.
struct Result {
  Strided<char> out;   // (batch, row, head): the first byte of a row
  Strided<float> lse;  // (batch, head, row)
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
