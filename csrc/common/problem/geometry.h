// Where each sequence's rows lie. A dense batch is the case with no index tensors.
#pragma once

#include "common/util/math.h"
#include "flashattn_ext.h"

namespace fae {

// An optional small tensor with any strides.
template <class T>
struct Strided {
  T* data;
  int64_t strides[3];

  FAE_PORTABLE explicit operator bool() const { return data != nullptr; }
  FAE_PORTABLE T& operator()(int i, int j = 0, int k = 0) const {
    return data[i * strides[0] + j * strides[1] + k * strides[2]];
  }
};

// One sequence's queries or keys. `start` is 0 in a dense batch.
struct Span {
  int start;
  int len;
};

// Whether a count is from 0 to `room`, which is not negative.
FAE_PORTABLE bool fits(int count, int room) { return unsigned(count) <= unsigned(room); }

struct Sequence {
  int batch;
  Span q;
  Span k;
};

// q, k, v, out or a gradient: rows of `cols` contiguous 16-bit words. A word of an e4m3 tensor
// holds two values, so its `cols` and strides are half those that the caller gave.
struct Rows {
  uint16_t* data;
  int64_t batch_stride;  // 0 when packed, where a sequence's start does that job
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

// The queries or the keys of a batch.
struct Side {
  int rows;  // of each batch entry when dense; of the whole tensor when packed
  int heads;
  Strided<int const> offsets;  // cu_seqlens
  Strided<int const> used;     // seqused

  // Whether the room of sequence `batch` lies inside the tensor. The rooms are trusted only once
  // this holds for all of them.
  FAE_PORTABLE bool room_is_valid(int batch) const {
    return !offsets || (0 <= offsets(batch) && offsets(batch) <= offsets(batch + 1) &&
                        offsets(batch + 1) <= rows);
  }

  // The rows set aside for a sequence, of which it may use only the first few.
  FAE_PORTABLE Span room(int batch) const {
    return offsets ? Span{offsets(batch), offsets(batch + 1) - offsets(batch)} : Span{0, rows};
  }

  FAE_PORTABLE Span span(int batch) const {
    Span const all = room(batch);
    return {all.start, used ? used(batch) : all.len};
  }

  FAE_PORTABLE bool used_is_valid(int batch) const {
    return fits(span(batch).len, room(batch).len);
  }
};

struct Geometry {
  int batch;
  int group;  // query heads per KV head
  Side q;
  Side k;
  int unused_length;  // the seqused_k of an unused row: kUnusedRow in a KV cache, and otherwise 0

  // A sequence with a bad seqused counts as empty; the prepare kernel fills its rows with NaN.
  FAE_PORTABLE bool is_valid(int b) const { return q.used_is_valid(b) & k.used_is_valid(b); }
  FAE_PORTABLE fae_index_error fault(int b) const {
    return q.used_is_valid(b) ? FAE_BAD_SEQUSED_K : FAE_BAD_SEQUSED_Q;
  }
  FAE_PORTABLE Sequence sequence(int b) const {
    return is_valid(b) ? Sequence{b, q.span(b), k.span(b)} : Sequence{b, {0, 0}, {0, 0}};
  }
};

}  // namespace fae
