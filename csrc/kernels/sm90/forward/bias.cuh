// How a consumer warp gets the attn_bias of each step that it computes.
#pragma once

#include "kernels/sm90/forward/config.cuh"

namespace fae::sm90 {

template <class Cfg>
class BiasReader {
  using Config = ForwardConfig<Cfg>;
  using TileBias = BiasOf<Cfg, Cfg::kTileKv, RowsAre::queries>;
  static constexpr bool kIsStaged = Cfg::kBiasStages > 0;
  // Where registers allow, the bias is read while QK runs. Four consumers have none to spare, but
  // hide each other's latency.
  static constexpr bool kReadsEarly = Config::kConsumers < 4;

 public:
  // `warp` is the index among the consumer warps.
  FAE_DEVICE BiasReader(typename Config::SharedStorage& shared, unsigned warp)
      : shared_(shared),
        warp_(warp),
        pipeline_(shared.bias_pipeline[ListedWorkTile<Cfg>::half_of(warp / kWarpgroupWarps)]) {}

  // A bias in global memory takes so many instructions that only masked steps have them.
  static FAE_DEVICE bool needs_masked_steps(ForwardParams const& params) {
    return !kIsStaged && !std::is_same_v<TileBias, NoBias> && params.bias.bytes;
  }

  // These two call `wait_qk`, and return the step's bias for ScoreMod.

  template <class WaitQk>
  FAE_DEVICE TileBias for_masked_step(ForwardParams const& params, WarpRows const& rows,
                                      int kv_tile, WaitQk wait_qk) {
    if constexpr (kIsStaged) {
      return for_unmasked_step(wait_qk);
    } else {
      wait_qk();
      return {params.bias,
              rows.work.sequence,
              rows.work.head,
              {rows.first_row, kv_tile * Cfg::kTileKv}};
    }
  }

  template <class WaitQk>
  FAE_DEVICE auto for_unmasked_step(WaitQk wait_qk) {
    if constexpr (kIsStaged) {
      auto& tile = shared_.bias[warp_ / kWarpgroupWarps][pipeline_.wait_full()];
      if constexpr (!kReadsEarly) wait_qk();
      TileBias const bias = {tile.read(warp_ % kWarpgroupWarps * 16)};
      pipeline_.release();
      if constexpr (kReadsEarly) wait_qk();
      return bias;
    } else {
      wait_qk();
      return NoBias{};
    }
  }

 private:
  typename Config::SharedStorage& shared_;
  unsigned const warp_;
  PipelineState<Config::kBiasStages> pipeline_;
};

}  // namespace fae::sm90
