// The layout of a batch: where each sequence's rows lie in q, k, v and the other tensors.
//
// A dense batch gives each sequence its own batch entry. A varlen batch concatenates the sequences,
// and cu_seqlens holds their starts. In both, seqused may say that a sequence uses only the first
// rows of its extent. Kernels ask BatchLayout for a Sequence, and from then on treat all cases
// alike. Like all of problem/, this file also compiles for the host, where it is tested.
#pragma once

#include "common/util/math.h"
#include "flashattn_ext.h"

namespace fae {

// The largest head size of q, k or v. In absorbed MLA, q and k have rotary channels besides.
inline constexpr int kMaxHeadDim = 512;
inline constexpr int kMaxRopeDim = 64;
inline constexpr int kMlaHeadDim = kMaxHeadDim + kMaxRopeDim;

// The largest head size that is quantised to e4m3.
inline constexpr int kMaxFp8HeadDim = 256;

// An optional tensor with any strides.
template <class T, int kAxes = 3>
struct StridedView {
  T* data;
  int64_t strides[kAxes];

  FAE_PORTABLE explicit operator bool() const { return data != nullptr; }
  FAE_PORTABLE T& operator()(int i, int j = 0, int k = 0) const {
    return data[i * strides[0] + j * strides[1] + k * strides[2]];
  }
  FAE_PORTABLE T& operator()(int i, int j, int k, int l) const
    requires(kAxes == 4)
  {
    return (&(*this)(i, j, k))[l * strides[3]];
  }
};

// The rows of one sequence's queries or keys. `start` is 0 in a dense batch.
struct Span {
  int start;
  int len;
};

// Whether a count is from 0 to `extent`, which is not negative.
FAE_PORTABLE bool fits(int count, int extent) { return unsigned(count) <= unsigned(extent); }

struct Sequence {
  int batch;
  Span q;
  Span k;
};

// q, k, v, out or a gradient: rows of `cols` contiguous 16-bit words. A word of an e4m3 tensor
// holds two values, so its `cols` and strides are half those that the caller gave.
struct TensorView {
  uint16_t* data;
  int64_t batch_stride;  // 0 with cu_seqlens, where Span::start does that job
  int64_t row_stride;
  int64_t head_stride;
  int cols;

  FAE_PORTABLE int64_t offset(int batch, int row, int head) const {
    return batch * batch_stride + row * row_stride + head * head_stride;
  }
  FAE_PORTABLE uint16_t* at(int batch, int row, int head) const {
    return data + offset(batch, row, head);
  }
};

// The lengths and offsets of a batch's queries, or of its keys.
struct SeqlenInfo {
  int rows;  // of each batch entry, or with cu_seqlens of the whole tensor
  int heads;
  StridedView<int const> cu_seqlens;
  StridedView<int const> seqused;

  // Whether the extent of sequence `batch` lies inside the tensor. No extent is trusted until this
  // holds for all of them.
  FAE_PORTABLE bool extent_is_valid(int batch) const {
    return !cu_seqlens || (0 <= cu_seqlens(batch) && cu_seqlens(batch) <= cu_seqlens(batch + 1) &&
                           cu_seqlens(batch + 1) <= rows);
  }

  // The rows allocated to a sequence. `span` gives those that the sequence uses.
  FAE_PORTABLE Span extent(int batch) const {
    return cu_seqlens ? Span{cu_seqlens(batch), cu_seqlens(batch + 1) - cu_seqlens(batch)}
                      : Span{0, rows};
  }

  FAE_PORTABLE Span span(int batch) const {
    Span const all = extent(batch);
    return {all.start, seqused ? seqused(batch) : all.len};
  }

  FAE_PORTABLE bool seqused_is_valid(int batch) const {
    return fits(span(batch).len, extent(batch).len);
  }
};

struct BatchLayout {
  int batch;
  int group;  // query heads per KV head
  SeqlenInfo q;
  SeqlenInfo k;
  int unused_length;  // the seqused_k of an unused row: kUnusedRow in a KV cache, and otherwise 0

  // A sequence with a bad seqused counts as empty; the prepare kernel fills its rows with NaN.
  FAE_PORTABLE bool is_valid(int b) const { return q.seqused_is_valid(b) & k.seqused_is_valid(b); }
  FAE_PORTABLE fae_index_error fault(int b) const {
    return q.seqused_is_valid(b) ? FAE_BAD_SEQUSED_K : FAE_BAD_SEQUSED_Q;
  }
  FAE_PORTABLE Sequence sequence(int b) const {
    return is_valid(b) ? Sequence{b, q.span(b), k.span(b)} : Sequence{b, {0, 0}, {0, 0}};
  }
};

}  // namespace fae
