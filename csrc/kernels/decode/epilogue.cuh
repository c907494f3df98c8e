// Where the decode and combine kernels put a work tile's rows: into a partial result in the
// workspace while other splits hold the remaining keys, and into out and lse once all keys are in.
#pragma once

#include "common/attention/softmax_state.cuh"
#include "common/params/inference.h"

namespace fae::decode {

// ceil(log2(count))
FAE_DEVICE int bits_for(int count) { return 32 - __clz(count - 1); }

// Four columns of one row of a work tile, which one thread handles at a time.
struct Chunk {
  int row;
  int col;

  // Every row counts as 2^bits chunks, which avoids a division. Chunks past the head size do not
  // exist, and the caller skips them.
  static FAE_DEVICE Chunk at(int index, int bits) {
    return {index >> bits, 4 * (index & ((1 << bits) - 1))};
  }
};

// A Chunk's place in one of the SplitPartials.
class PartialChunk {
 public:
  FAE_DEVICE PartialChunk(InferenceParams const& params, int index, Chunk chunk) : chunk_(chunk) {
    unsigned const row = index * params.partials.rows + chunk.row;
    state_ = params.partials.states + row;
    o_ = reinterpret_cast<float4*>(params.partials.o_partial + (row * params.out.cols + chunk.col));
  }

  // The chunk that lies so many columns further along the row.
  FAE_DEVICE PartialChunk ahead(unsigned cols) const {
    PartialChunk later = *this;
    later.chunk_.col += cols;
    later.o_ += cols / 4;
    return later;
  }

  FAE_DEVICE Partial load() const { return {*state_, *o_}; }

  FAE_DEVICE void store(Partial const& partial) const {
    if (chunk_.col == 0) *state_ = partial.state;
    *o_ = partial.out;
  }

 private:
  Chunk chunk_;
  SoftmaxState* state_;
  float4* o_;
};

// A Chunk's place in out and lse. Finding the place is apart from storing, so that the combine
// kernel can do it while the decode kernel still runs.
class ResultChunk {
 public:
  FAE_DEVICE ResultChunk(InferenceParams const& params, PackedRows const& work, Chunk chunk) {
    auto const [token, head] = work.query(chunk.row, params.stream_k.group);
    int const batch = work.sequence.batch;
    int const row = work.sequence.q.start + token;
    out_ = reinterpret_cast<uint2*>(params.out.at(batch, row, head) + chunk.col);
    lse_ = params.lse && chunk.col == 0 ? &params.lse(batch, head, row) : nullptr;
    sink_ = params.sinks ? params.sinks(head) : -kInfinity;
  }

  // The chunk that lies so many columns further along the row.
  FAE_DEVICE ResultChunk ahead(unsigned cols) const {
    ResultChunk later = *this;
    later.out_ += cols / 4;
    if (cols > 0) later.lse_ = nullptr;
    return later;
  }

  // The Chunk that lies so many columns further on in the same row.
  FAE_DEVICE ResultChunk further_on(int cols) const {
    ResultChunk other = *this;
    other.out_ += cols / 4;
    if (cols > 0) other.lse_ = nullptr;
    return other;
  }

  // `total` covers all of the row's keys.
  template <DType kDType>
  FAE_DEVICE void store(Partial const& total, ScoreParams const& score) const {
    store_result<kDType>(total, sink_, score.exp_scale, out_, lse_);
  }

 private:
  uint2* out_;
  float* lse_;
  float sink_;
};

}  // namespace fae::decode
