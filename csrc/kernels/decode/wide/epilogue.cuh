// The wide kernel's stores. No two warps hold the same channels of a row, so each stores its own,
// straight from registers.
#pragma once

#include "common/attention/softmax_state.cuh"
#include "kernels/decode/wide/config.cuh"

namespace fae::decode::wide {

// A lane's part of one row of O.
template <class Cfg>
struct RowSlice {
  using Config = WideConfig<Cfg>;

  Fragment<Config::kLatentCols> const& out;
  int half;
  int row;  // in the work tile
  int slice;
  SoftmaxState state;
  float factor;  // normalises `out`

  FAE_DEVICE void store_result(InferenceParams const& params, Work const& work) {
    auto const [token, head] = work.query(row);
    auto const [batch, queries, keys] = work.packed.sequence;
    float lse = state.lse(params.score.exp_scale);
    if (params.sinks) add_sink(params.sinks(head), lse, factor);
    if (params.lse && first_col() == 0) params.lse(batch, head, queries.start + token) = lse;
    uint16_t* const to = params.out.at(batch, queries.start + token, head) + first_col();
    for_each_pair(params.out.cols, [&](int col, float low, float high) {
      *reinterpret_cast<uint32_t*>(to + col) = pack_pair<Cfg::kDType>(low, high);
    });
  }

  // `partial` is from StreamKSchedule::partial_of in decode, and otherwise SplitRows::partial_of.
  FAE_DEVICE void store_partial(InferenceParams const& params, Work const& work,
                                int partial) const {
    constexpr bool kIsDecode = Cfg::kPass == Pass::decode;
    SplitPartials const& partials = kIsDecode ? params.partials : params.split_partials;
    auto const [token, head] = work.query(row);
    unsigned const at =
        kIsDecode ? partial * partials.rows + row : partial + token * params.layout.q.heads + head;
    if (first_col() == 0) partials.states[at] = state;
    float* const to = partials.o_partial + (at * params.out.cols + first_col());
    for_each_pair(params.out.cols, [&](int col, float low, float high) {
      *reinterpret_cast<float2*>(to + col) = {low, high};
    });
  }

 private:
  // Against an e4m3 cache the channels have the order of mma_sync/e4m3_operand.cuh.
  FAE_DEVICE int first_col() const {
    return slice * Config::kLatentCols + lane_index() % 4 * (Config::kE4m3 ? 4 : 2);
  }

  // Calls `store` for the lane's pairs of channels below `cols`. Its columns count from first_col.
  template <class Store>
  FAE_DEVICE void for_each_pair(int cols, Store store) const {
    auto const pair = [&](int col, float low, float high) {
      if (col < cols - first_col()) store(col, low * factor, high * factor);
    };
#pragma unroll
    for (int col = 0; col < Config::kLatentCols; col += kBlock) {
      float const* const o = out.v + col / 2 + 2 * half;
      pair(col, o[0], Config::kE4m3 ? o[4] : o[1]);
      pair(col + (Config::kE4m3 ? 2 : 8), Config::kE4m3 ? o[1] : o[4], o[5]);
    }
  }
};

}  // namespace fae::decode::wide
