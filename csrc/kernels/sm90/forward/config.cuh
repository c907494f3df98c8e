// The tile types, tensor maps and shared storage of the sm90 forward kernel. kernel.cuh draws how
// the warps use them.
#pragma once

#include "common/pipeline/work_pipeline.cuh"
#include "kernels/sm90/bias_map.cuh"
#include "kernels/sm90/forward/loads.cuh"
#include "kernels/sm90/forward/split_work_tile.cuh"

namespace fae::sm90 {

template <class Cfg>
struct ForwardConfig : ForwardRoles<Cfg> {
  using ForwardRoles<Cfg>::kConsumers;
  using ForwardRoles<Cfg>::kConsumerWarps;
  static constexpr int kWarpsPerWidenedTile = kWarpgroupWarps / 2;
  static constexpr int kBiasStages = max(Cfg::kBiasStages, 1);  // as the size of an array

  using QTile = Tile<kWarpgroupRows, Cfg::kHeadDim>;
  using KTile = Tile<Cfg::kTileKv, Cfg::kHeadDim>;
  using VTile = Tile<Cfg::kTileKv, Cfg::kHeadDimV>;
  using OutTile = Tile<kWarpgroupRows, Cfg::kHeadDimV>;
  using BiasTile = Tile<kWarpgroupRows, Cfg::kTileKv>;

  struct Maps : InputMaps<QTile, KTile, VTile> {
    TileMap<OutTile> out;
    [[no_unique_address]] IfBiasStages<Cfg, BiasMap<BiasTile>> bias;
  };

  using WorkInfo = std::conditional_t<
      Cfg::kListsTiles, ListedWorkTile<Cfg>,
      std::conditional_t<kIsPrefill<Cfg>, SplitForwardWorkTile<Cfg>, ForwardWorkTile<Cfg>>>;

  // With wide heads, shared memory has space for only one output tile, which the consumers share.
  static constexpr int kSpareBytes = kMaxSmemBytes - Cfg::kQStages * kConsumers * QTile::kBytes -
                                     Cfg::kKStages * KTile::kBytes - Cfg::kVStages * VTile::kBytes -
                                     Cfg::kBiasStages * kConsumers * BiasTile::kBytes;
  static constexpr int kOutTiles = kSpareBytes > OutTile::kBytes* kConsumers ? kConsumers : 1;

  struct SharedStorage {
    QTile q[kConsumers][Cfg::kQStages];
    KTile k[Cfg::kKStages];
    VTile v[Cfg::kVStages];
    OutTile out[kOutTiles];
    [[no_unique_address]] IfBiasStages<Cfg, BiasTile[kConsumers][kBiasStages]> bias;
    Pipeline<Cfg::kQStages> q_pipeline[kConsumers];
    Pipeline<Cfg::kKStages> k_pipeline;
    Pipeline<Cfg::kVStages> v_pipeline;
    Pipeline<1> out_pipeline[kConsumers];
    Barrier peer_empty[max(Cfg::kKStages, Cfg::kVStages)];  // see KvMulticast
    ClusterFetch cluster_fetch;
    Barrier k_nearly_loaded;  // from the K warp to the Q warp, once for each work tile
    WorkPipeline<WorkInfo> work_pipeline;
    Pipeline<kBiasStages> bias_pipeline[2];  // for each half of the consumers
    Barrier widened[2][Cfg::kKStages];       // for K and for V: see widen_kv.cuh

    FAE_DEVICE void init() {
      constexpr int kWriters = kIsPrefill<Cfg> ? kCacheWriters : 1;
      for (int consumer = 0; consumer < kConsumers; ++consumer) {
        q_pipeline[consumer].init(kWriters, kWarpgroupWarps);
        out_pipeline[consumer].init(kWarpgroupWarps, 1);
      }
      if constexpr (Cfg::kBiasStages > 0) {
        for (int half = 0; half < 2; ++half) {
          bias_pipeline[half].init(1, kWarpgroupWarps * WorkInfo::consumers_of(half).size());
        }
      }
      k_pipeline.init(kWidensKv<Cfg> ? 1 : kWriters, kConsumerWarps);
      v_pipeline.init(kWidensKv<Cfg> ? 1 : kWriters, kConsumerWarps);
      for (Barrier& barrier : peer_empty) barrier.init(1);
      cluster_fetch.init();
      k_nearly_loaded.init(1);
      // The K, V and epilogue warps read the work tiles too, and so do those that widen.
      work_pipeline.init(kConsumerWarps + 3 + kWidensKv<Cfg> * kWarpgroupWarps);
      if constexpr (kWidensKv<Cfg>) {
        for (auto& barriers : widened) {
          for (Barrier& barrier : barriers) barrier.init(kWarpsPerWidenedTile);
        }
      }
    }
  };
};

}  // namespace fae::sm90
