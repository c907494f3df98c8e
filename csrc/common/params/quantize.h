// A checked call of fae_quantize_fp8, as its kernel receives it.
#pragma once

#include <cuda_runtime_api.h>

#include "common/params/forward.h"

namespace fae {

// The rotation of q and k that spreads outliers over all channels before rounding (incoherent
// processing, in FlashAttention 3). It is an orthogonal matrix: signs, then a normalised Hadamard
// transform of each run of channels. The runs are the powers of two that add up to `channels`,
// longest first: 96 is 64 and 32.
struct Hadamard {
  static constexpr int kChunkCols = 8;
  static constexpr int kMaxChunks = 32;
  static_assert(kMaxFp8HeadDim <= kMaxChunks * kChunkCols, "each channel needs a sign and a norm");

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

// The work on one of q, k and v. Each CTA takes a set of `heads_per_cta` heads and one token tile.
// A token tile is a place in the grid, which holds one block of FAE_FP8_BLOCK tokens or is spare.
struct QuantizeJob {
  TensorView from, to;
  StridedView<float> descales;  // (batch, head, block)
  int blocks;                   // that `descales` has for each sequence
  int token_tiles;
  int heads_per_cta;
  FastDivmod head_sets, by_blocks;

  FAE_PORTABLE int ctas() const { return token_tiles * head_sets.value; }
};

// The keys' means, in the workspace, by sequence and then KV head. See auxiliary/key_mean.cu.
struct KeyMeans {
  static constexpr int kMaxCols = Hadamard::kChunkCols * Hadamard::kMaxChunks;

  int* is_used;
  uint16_t* values;  // bf16, so that equal keys of either dtype give equal results
  int cols;

  FAE_PORTABLE uint16_t* of(int nth_head) const { return values + int64_t(nth_head) * cols; }
};

struct QuantizeParams {
  // With up to this many varlen sequences, each CTA checks cu_seqlens for itself, with one load a
  // thread. With more, an earlier kernel does that once, and leaves its answer in `extents_valid`.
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

// In a varlen tensor, the first token tile of sequence `batch`, which begins at `row`. Each
// sequence adds a tile for its last, partial block, so no prefix sum is needed. The rows before the
// first sequence count as sequence -1, and those after the last as one more sequence.
FAE_PORTABLE int first_varlen_tile(int batch, int row) {
  return floor_div(row, FAE_FP8_BLOCK) + batch + 1;
}

cudaError_t launch_key_mean(QuantizeParams const& params, cudaStream_t stream);
cudaError_t launch_quantize(QuantizeParams const& params, cudaStream_t stream);

}  // namespace fae
