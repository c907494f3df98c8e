// How a consumer warp gets the attn_bias of each step that it computes.
#pragma once

#include "common/attention/softmax.cuh"
#include "kernels/sm90/forward/config.cuh"

namespace fae::sm90 {

template <class Cfg>
class BiasReader {
  using TileBias = BiasOf<Cfg, Cfg::kTileKv, RowsAre::queries>;
  static constexpr bool kIsStaged = Cfg::kBiasStages > 0;

 public:
  using SharedStorage = typename ForwardConfig<Cfg>::SharedStorage;

  // A bias in global memory takes so many instructions that only masked steps have them.
  static FAE_DEVICE bool needs_masked_steps(ForwardParams const& params) {
    return !kIsStaged && !std::is_same_v<TileBias, NoBias> && params.bias.bytes;
  }

  // Call one of these two while QK runs. `warp` is the index among the consumer warps.

  FAE_DEVICE TileBias for_masked_step(ForwardParams const& params, SharedStorage& shared,
                                      WarpRows const& rows, int kv_tile, unsigned warp) {
    if constexpr (kIsStaged) {
      return for_unmasked_step(shared, warp);
    } else {
      return {params.bias,
              rows.work.sequence,
              rows.work.head,
              {rows.first_row, kv_tile * Cfg::kTileKv}};
    }
  }

  FAE_DEVICE auto for_unmasked_step(SharedStorage& shared, unsigned warp) {
    if constexpr (kIsStaged) {
      int const consumer = warp / kWarpgroupWarps;
      PipelineState pipeline = nth_use(shared.bias_pipeline[consumer], taken_++);
      TileBias const bias = {
          shared.bias[consumer][pipeline.wait_full()].read(warp % kWarpgroupWarps * 16)};
      pipeline.release();
      return bias;
    } else {
      return NoBias{};
    }
  }

  // Call this before Softmax::finalize. PackedBias::kHiddenRowMax has the reason.
  static FAE_DEVICE void clear_hidden_rows(Softmax<Cfg::kDType>& softmax) {
    if constexpr (kIsStaged) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (softmax.row_max()[half] <= TileBias::kHiddenRowMax) softmax.lane_sums()[half] = 0.f;
      }
    }
  }

 private:
  uint32_t taken_ = 0;
};

}  // namespace fae::sm90
