// What the warps of a forward block share. kernel.cuh draws how they use it.
#pragma once

#include "common/pipeline/work_pipeline.cuh"
#include "kernels/sm90/forward/loads.cuh"
#include "kernels/sm90/forward/work_tile.cuh"

namespace fae::sm90 {

template <class Cfg>
struct ForwardConfig : ForwardRoles<Cfg> {
  using ForwardRoles<Cfg>::kConsumers;
  using ForwardRoles<Cfg>::kConsumerWarps;
  static constexpr bool kReadsCache = Cfg::kPass == Pass::forward_cache;

  using QTile = Tile<kWarpgroupRows, Cfg::kHeadDim>;
  using KTile = Tile<Cfg::kTileKv, Cfg::kHeadDim>;
  using VTile = Tile<Cfg::kTileKv, Cfg::kHeadDimV>;
  using OutTile = Tile<kWarpgroupRows, Cfg::kHeadDimV>;

  struct Maps : InputMaps<QTile, KTile, VTile> {
    TileMap<OutTile> out;
  };

  using WorkInfo = ForwardWorkTile<Cfg>;

  // With wide heads the groups share one tile for their outputs.
  static constexpr int kSpareBytes = kMaxSmemBytes - Cfg::kQStages * kConsumers * QTile::kBytes -
                                     Cfg::kKStages * KTile::kBytes - Cfg::kVStages * VTile::kBytes;
  static constexpr int kOutTiles = kSpareBytes > OutTile::kBytes* kConsumers ? kConsumers : 1;

  struct SharedStorage {
    QTile q[kConsumers][Cfg::kQStages];
    KTile k[Cfg::kKStages];
    VTile v[Cfg::kVStages];
    OutTile out[kOutTiles];
    Pipeline<Cfg::kQStages> q_pipeline[kConsumers];
    Pipeline<Cfg::kKStages> k_pipeline;
    Pipeline<Cfg::kVStages> v_pipeline;
    Pipeline<1> out_pipeline[kConsumers];
    Barrier peer_empty[max(Cfg::kKStages, Cfg::kVStages)];  // see Pairing
    ClusterFetch draws;
    Barrier item_nearly_loaded;  // from K's warp to the one that claims: a phase for each item
    WorkPipeline<WorkInfo> work_pipeline;

    FAE_DEVICE void init() {
      for (int group = 0; group < kConsumers; ++group) {
        q_pipeline[group].init(1, kWarpgroupWarps);
        out_pipeline[group].init(kWarpgroupWarps, 1);
      }
      k_pipeline.init(kReadsCache ? kCacheWriters : 1, kConsumerWarps);
      v_pipeline.init(kReadsCache ? kCacheWriters : 1, kConsumerWarps);
      for (Barrier& barrier : peer_empty) barrier.init(1);
      draws.init();
      item_nearly_loaded.init(1);
      work_pipeline.init(kConsumerWarps + 3);  // and the warps for K, V and the output
    }
  };
};

}  // namespace fae::sm90
