// Where the rows of a decode item go: to a slot while keys are missing, and then to out and lse.
#pragma once

#include "common/attention/softmax_state.cuh"
#include "common/params/inference.h"

namespace fae::decode {

FAE_DEVICE int bits_for(int count) { return 32 - __clz(count - 1); }

// Four columns of one row of an item.
struct Quad {
  int row;
  int col;

  // Rows count as having 2^bits of them, though those past the head size do not exist.
  static FAE_DEVICE Quad at(int index, int bits) {
    return {index >> bits, 4 * (index & ((1 << bits) - 1))};
  }
};

// A Quad's place in a slot.
class SlotQuad {
 public:
  FAE_DEVICE SlotQuad(InferenceParams const& params, int slot, Quad quad) : quad_(quad) {
    unsigned const row = slot * params.partials.rows + quad.row;
    weight_ = params.partials.states + row;
    mean_ =
        reinterpret_cast<float4*>(params.partials.o_partial + (row * params.out.cols + quad.col));
  }

  FAE_DEVICE Partial load() const { return {*weight_, *mean_}; }

  FAE_DEVICE void store(Partial const& partial) const {
    if (quad_.col == 0) *weight_ = partial.weight;
    *mean_ = partial.mean;
  }

 private:
  Quad quad_;
  SoftmaxState* weight_;
  float4* mean_;
};

// A Quad's place in out and lse. The join kernel finds it before its sums are ready.
class ResultQuad {
 public:
  FAE_DEVICE ResultQuad(InferenceParams const& params, PackedRows const& item, Quad quad) {
    auto const [token, head] = item.query(quad.row, params.stream_k.group);
    int const batch = item.sequence.batch;
    int const row = item.sequence.q.start + token;
    out_ = reinterpret_cast<uint2*>(params.out.at(batch, row, head) + quad.col);
    lse_ = params.lse && quad.col == 0 ? &params.lse(batch, head, row) : nullptr;
    sink_ = params.sinks ? params.sinks(head) : -kInfinity;
  }

  // `total` is over all the row's keys.
  template <DType kDType>
  FAE_DEVICE void store(Partial const& total, ScoreParams const& score) const {
    float lse = total.weight.lse(score.exp_scale);
    float factor = 1.f;
    add_sink(sink_, lse, factor);
    *out_ = {pack_pair<kDType>(total.mean.x * factor, total.mean.y * factor),
             pack_pair<kDType>(total.mean.z * factor, total.mean.w * factor)};
    if (lse_) *lse_ = lse;
  }

 private:
  uint2* out_;
  float* lse_;
  float sink_;
};

}  // namespace fae::decode
