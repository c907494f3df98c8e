// Where the rows of a decode item go: to a slot while keys are missing, and then to out and lse.
#pragma once

#include "common/inference_params.h"
#include "common/partial.cuh"

namespace fae {

// Four columns of one row of an item. A row of out has `quads_per_row` of them.
struct Quad {
  int row;
  int col;

  static FAE_DEVICE Quad at(int index, int quads_per_row) {
    int const row = div_down(index, quads_per_row);
    return {row, 4 * (index - row * quads_per_row)};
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
FAE_DEVICE void store_result(ForwardParams const& params, PackedRows const& item, Quad quad,
                             Partial const& total) {
  auto const [token, head] = item.query(quad.row, params.geometry.group);
  int const row = item.queries.start + token;
  float lse = total.weight.lse(params.score.unit);
  float factor = 1.f;
  if (params.sinks) add_sink(params.sinks(head), lse, factor);
  *reinterpret_cast<uint2*>(params.out.at(item.batch, row, head) + quad.col) = {
      pack_pair<kDType>(total.mean.x * factor, total.mean.y * factor),
      pack_pair<kDType>(total.mean.z * factor, total.mean.w * factor)};
  if (params.lse && quad.col == 0) params.lse(item.batch, head, row) = lse;
}

}  // namespace fae
