// Where the rows of a decode item go: to a slot while keys are missing, and then to out and lse.
#pragma once

#include "common/inference_params.h"
#include "common/partial.cuh"

namespace fae {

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

FAE_DEVICE void save_partial(InferenceParams const& params, int slot, Quad quad,
                             Partial const& partial) {
  int const row = slot * params.slots.rows + quad.row;
  if (quad.col == 0) params.slots.weights[row] = partial.weight;
  *reinterpret_cast<float4*>(params.slots.means + row * params.out.cols + quad.col) = partial.mean;
}

FAE_DEVICE Partial load_partial(InferenceParams const& params, int slot, Quad quad) {
  int const row = slot * params.slots.rows + quad.row;
  return {params.slots.weights[row],
          *reinterpret_cast<float4 const*>(params.slots.means + row * params.out.cols + quad.col)};
}

// `total` is over all the row's keys.
template <DType kDType>
FAE_DEVICE void store_result(InferenceParams const& params, PackedRows const& item, Quad quad,
                             Partial const& total) {
  auto const [token, head] = item.query(quad.row, params.line.group);
  int const batch = item.sequence.batch;
  int const row = item.sequence.q.start + token;
  float lse = total.weight.lse(params.score.unit);
  float factor = 1.f;
  if (params.sinks) add_sink(params.sinks(head), lse, factor);
  *reinterpret_cast<uint2*>(params.out.at(batch, row, head) + quad.col) = {
      pack_pair<kDType>(total.mean.x * factor, total.mean.y * factor),
      pack_pair<kDType>(total.mean.z * factor, total.mean.w * factor)};
  if (params.lse && quad.col == 0) params.lse(batch, head, row) = lse;
}

}  // namespace fae
