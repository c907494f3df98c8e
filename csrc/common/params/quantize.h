// A checked call of fae_quantize_fp8, as its kernel receives it.
#pragma once

#include <cuda_runtime_api.h>

#include "common/params/forward.h"

namespace fae {

// An orthogonal matrix: signs, then a normalised Hadamard transform of each run of channels. The
// runs are the powers of two that add up to `channels`, longest first: 96 is 64 and 32.
struct Hadamard {
  static constexpr int kChunkCols = 8;
  static constexpr int kMaxChunks = 32;

  int channels;               // whole chunks; later ones stay as they are
  uint8_t signs[kMaxChunks];  // bit i is set if channel i of the chunk is negated
  float norms[kMaxChunks];    // 1 / sqrt(the length of the chunk's run)

  FAE_PORTABLE bool rotates(int col) const { return col < channels; }
  FAE_PORTABLE float norm(int col) const { return norms[col / kChunkCols]; }

  // Whether the run of channel `col` is long enough to pair channels `distance` apart.
  FAE_PORTABLE bool pairs(int col, int distance) const {
    return (col | (2 * distance - 1)) < channels;
  }
};

// q, k or v. Its heads go in sets. Each set has `slots` thread blocks, and each of those takes at
// most one block of tokens.
struct QuantizeJob {
  TensorView from, to;
  StridedView<float> descales;  // (batch, head, block)
  int blocks;                   // that `descales` has for each sequence
  int token_tiles;
  int heads_per_cta;
  FastDivmod head_sets, by_blocks;

  FAE_PORTABLE int ctas() const { return token_tiles * head_sets.value; }
};

// In the workspace, by sequence and then KV head. See auxiliary/key_mean.cu.
struct KeyMeans {
  static constexpr int kMaxCols = Hadamard::kChunkCols * Hadamard::kMaxChunks;

  int* is_used;
  uint16_t* values;  // bf16, so that equal keys of either dtype give equal results
  int cols;

  FAE_PORTABLE uint16_t* of(int nth_head) const { return values + int64_t(nth_head) * cols; }
};

struct QuantizeParams {
  // Each thread block checks this many packed sequences' offsets for itself, with one load a
  // thread. For more, a kernel before them does it once, and leaves its answer in `extents_valid`.
  static constexpr int kFewSequences = 512;

  DType dtype;
  BatchLayout layout;
  QuantizeJob q, k, v;
  Hadamard hadamard;
  int* error_word;
  bool use_pdl;
  int* extents_valid;
  // Without these, the keys keep their mean. (batch, head, row), as the lse.
  StridedView<float> score_offsets;
  KeyMeans key_means;
};

// In a packed tensor, the first slot of the rows that begin at `row` and belong to sequence
// `batch`. Each sequence adds a slot for its last, partial block. The rows before the first
// sequence count as sequence -1, and those after the last as one more.
FAE_PORTABLE int first_varlen_tile(int batch, int row) {
  return floor_div(row, FAE_FP8_BLOCK) + batch + 1;
}

cudaError_t launch_key_mean(QuantizeParams const& params, cudaStream_t stream);
cudaError_t launch_quantize(QuantizeParams const& params, cudaStream_t stream);

}  // namespace fae
