// The tile types and shared storage of the lse kernel. kernel.cuh draws how the warps use them.
#pragma once

#include "common/pipeline/work_pipeline.cuh"
#include "common/util/fp8.cuh"
#include "kernels/sm90/forward/fp8/descales.cuh"
#include "kernels/sm90/forward/loads.cuh"
#include "kernels/sm90/forward/split_work_tile.cuh"

namespace fae::sm90 {

template <class Cfg>
struct LseConfig : ForwardRoles<Cfg> {
  static_assert(FAE_FP8_BLOCK % kWarpgroupRows == 0 && Cfg::kTileKv == FAE_FP8_BLOCK);

  using ForwardRoles<Cfg>::kConsumers;
  using ForwardRoles<Cfg>::kConsumerWarps;
  static constexpr int kWideningWarps = kWarpgroupWarps - 1;
  // The widening warps need more registers than other producers, and these consumers hold no O.
  static constexpr int kProducerRegisters = 56;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 224 : 152;

  // The columns of a QTile and a RawTile are 16-bit words, each with two e4m3 values. A KTile is a
  // RawTile in fp16.
  using QTile = Tile<kWarpgroupRows, Cfg::kHeadDim / 2>;
  using RawTile = Tile<Cfg::kTileKv, Cfg::kHeadDim / 2>;
  using KTile = Tile<Cfg::kTileKv, Cfg::kHeadDim>;

  using Maps = InputMaps<QTile, RawTile, RawTile>;  // that of v goes unused
  using WorkInfo = SplitForwardWorkTile<Cfg>;

  struct SharedStorage {
    QTile q[kConsumers][1];
    RawTile raw[Cfg::kRawStages];
    KTile k[Cfg::kKStages];
    TileDescales descales[Cfg::kKStages][kConsumers];
    Pipeline<1> q_pipeline[kConsumers];
    Pipeline<Cfg::kRawStages> raw_pipeline;
    Pipeline<Cfg::kKStages> k_pipeline;
    WorkPipeline<WorkInfo> work_pipeline;

    FAE_DEVICE void init(bool is_cache) {
      for (auto& pipeline : q_pipeline) pipeline.init(1, kWarpgroupWarps);
      raw_pipeline.init(is_cache ? kCacheWriters : 1, kWideningWarps);
      k_pipeline.init(kWideningWarps, kConsumerWarps);
      work_pipeline.init(kConsumerWarps + kWideningWarps);
    }
  };
};

// Converts a warp's 16 rows from e4m3 to fp16. No value changes lanes, so each 16 channels come out
// in another order. That is the same for Q and K, and so leaves their products as they are.
template <int kWords>
FAE_DEVICE PackedFragment<2 * kWords> widened(PackedFragment<kWords> const& bytes) {
  PackedFragment<2 * kWords> wide;
#pragma unroll
  for (int i = 0; i < bytes.kSize; ++i) {
    uint2 const pairs = widen_e4m3<DType::fp16>(bytes.v[i]);
    wide.v[i / 2 * 4 + i % 2] = pairs.x;
    wide.v[i / 2 * 4 + i % 2 + 2] = pairs.y;
  }
  return wide;
}

}  // namespace fae::sm90
