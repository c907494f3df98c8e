// Writes the rows of the results that no main kernel writes. Padding rows, which belong to no
// sequence, get zeros and an lse of -inf. Rows whose index tensors (cu_seqlens, seqused) hold a bad
// value get NaN. The prepare and combine kernels, and that for short sequences, do this in spare
// CTAs.
#pragma once

#include <algorithm>

#include "common/params/inference.h"
#include "common/util/fragment.cuh"

namespace fae {

// The results that have a row for each query, or those that have one for each key. An absent tensor
// has no columns.
struct Results {
  TensorView tensors[2];
  StridedView<float> lse;
};

// Enough CTAs to keep up with the main kernel when most rows are padding.
inline int ctas_to_fill(BatchLayout const& layout, int rows_each) {
  int64_t const rows = int64_t(layout.q.cu_seqlens ? 1 : layout.batch) * rows_each;
  return std::min<int64_t>((rows + 63) / 64, 128);
}

// Whether cu_seqlens is usable. Every CTA checks that for itself, which costs less than waiting for
// one that did.
template <int kThreads, class Report>
__device__ bool extents_are_valid(BatchLayout const& layout, Report report) {
  bool valid = true;
#pragma unroll 1
  for (int b = threadIdx.x; b < layout.batch; b += kThreads) {
    bool const q_is_valid = layout.q.extent_is_valid(b);
    if (q_is_valid && layout.k.extent_is_valid(b)) continue;
    report(q_is_valid ? FAE_BAD_CU_SEQLENS_K : FAE_BAD_CU_SEQLENS_Q);
    valid = false;
  }
  return __syncthreads_and(valid);
}

enum class RowKind { used, unused, invalid };

template <class Sequences>
__device__ RowKind kind_of_row(Sequences const& layout, SeqlenInfo const& seqlens, int batch,
                               int row) {
  if (seqlens.cu_seqlens) {
    batch = last_at_most(layout.batch + 1, row, [&](int b) { return seqlens.cu_seqlens(b); });
    if (batch < 0 || batch == layout.batch) return RowKind::unused;
  }
  if (!layout.is_valid(batch)) return RowKind::invalid;
  Span const span = seqlens.span(batch);
  return row - span.start < span.len ? RowKind::used : RowKind::unused;
}

// Called by a whole warp. Fills all heads of one row.
__device__ inline void fill_row(Results const& results, int heads, int batch, int row,
                                bool invalid) {
  uint32_t const bits = invalid ? 0x7fff7fff : 0;  // NaN in both 16-bit formats and in fp32
  for (TensorView const& tensor : results.tensors) {
    int const chunks = tensor.cols / 8;
#pragma unroll 1
    for (int64_t i = lane_index(); i < int64_t(heads) * chunks; i += 32) {
      reinterpret_cast<uint4*>(tensor.at(batch, row, i / chunks))[i % chunks] = {bits, bits, bits,
                                                                                 bits};
    }
  }
#pragma unroll 1
  for (int head = lane_index(); results.lse && head < heads; head += 32) {
    results.lse(batch, head, row) = invalid ? __uint_as_float(bits) : -kInfinity;
  }
}

// Called by the CTAs from `first_cta` on. Each lane classifies one row, and the warp then fills
// those rows that need it.
template <int kThreads, class Sequences>
__device__ void fill_padding(Sequences const& layout, SeqlenInfo const& seqlens,
                             Results const& results, bool extents_valid, int first_cta) {
  if (results.tensors[0].cols == 0) return;
  int64_t const rows = int64_t(seqlens.cu_seqlens ? 1 : layout.batch) * seqlens.rows;
  int const warps = (gridDim.x - first_cta) * (kThreads / 32);
  int const warp = threadIdx.x / 32 * (gridDim.x - first_cta) + blockIdx.x - first_cta;
  // Lanes take rows far apart, so that all warps share a long run of padding.
  for (int64_t first = warp; first < rows; first += int64_t(32) * warps) {
    int64_t const mine = first + int64_t(lane_index()) * warps;
    int const batch = mine / seqlens.rows;
    int const row = mine % seqlens.rows;
    RowKind kind = RowKind::used;
    if (mine < rows)
      kind = extents_valid ? kind_of_row(layout, seqlens, batch, row) : RowKind::invalid;
    for (unsigned todo = __ballot_sync(kWholeWarp, kind != RowKind::used); todo; todo &= todo - 1) {
      auto const fetch = [&](int value) { return __shfl_sync(kWholeWarp, value, __ffs(todo) - 1); };
      fill_row(results, seqlens.heads, fetch(batch), fetch(row), fetch(kind == RowKind::invalid));
    }
  }
}

// For a forward call without a prepare kernel. Called by the CTAs from `first_cta` on, of which the
// first also reports any bad index.
template <int kThreads>
FAE_DEVICE void check_and_fill(InferenceParams const& params, int first_cta) {
  CacheLayout const layout = params.cache_layout();
  bool const reports = params.error_word && blockIdx.x == first_cta;
  auto const report = [&](fae_index_error error) {
    if (reports && error != FAE_INDEX_OK) *params.error_word = error;
  };
  bool const extents_valid = extents_are_valid<kThreads>(layout, report);
#pragma unroll 1
  for (int b = threadIdx.x; reports && extents_valid && b < layout.batch; b += kThreads) {
    if (!layout.is_valid(b)) report(params.is_cache ? layout.fault(b) : params.layout.fault(b));
  }
  fill_padding<kThreads>(layout, layout.q, {{params.out}, params.lse}, extents_valid, first_cta);
}

}  // namespace fae
