// What the warps of an e4m3 block share. kernel.cuh draws how they use it.
#pragma once

#include "common/pipeline/work_pipeline.cuh"
#include "kernels/sm90/forward/fp8/work_tile.cuh"
#include "kernels/sm90/forward/loads.cuh"

namespace fae::sm90 {

template <class Cfg>
struct Fp8Config : ForwardRoles<Cfg> {
  static_assert(FAE_FP8_BLOCK % kWarpgroupRows == 0 && Cfg::kTileKv == FAE_FP8_BLOCK);

  using ForwardRoles<Cfg>::kConsumers;
  using ForwardRoles<Cfg>::kConsumerWarps;
  static constexpr int kTransposingWarps = 2;

  // Their columns are 16-bit words.
  using QTile = Tile<kWarpgroupRows, Cfg::kHeadDim / 2>;
  using KTile = Tile<Cfg::kTileKv, Cfg::kHeadDim / 2>;
  using RawTile = Tile<Cfg::kTileKv, Cfg::kHeadDimV / 2>;
  using VTile = Tile<Cfg::kHeadDimV, Cfg::kTileKv / 2>;

  // With slots, V is transposed in strips of channels. That leaves room for strips of the output.
  static constexpr int kStrips = Cfg::kHeadDimV / Cfg::kChunkCols;
  using OutStrip = Tile<kWarpgroupRows, Cfg::kChunkCols>;
  using RawStrip = Tile<Cfg::kTileKv, Cfg::kChunkCols / 2>;
  using VStrip = Tile<Cfg::kChunkCols, Cfg::kTileKv / 2>;

  struct Maps : InputMaps<QTile, KTile, RawTile> {
    // Only with slots.
    TileMap<RawStrip> v_strips;
    TileMap<VStrip> slot_strips;
    TileMap<VTile> slot_tiles;
    TileMap<OutStrip> out;
  };

  using WorkInfo = ForwardWorkTile<Cfg>;

  struct SharedStorage {
    QTile q[kConsumers][Cfg::kQStages];
    KTile k[Cfg::kKStages];
    union {
      RawTile raw[Cfg::kRawStages];
      struct {
        RawStrip raw;
        VStrip transposed;
        OutStrip out[kStrips];
      } strips;  // with slots
    };
    VTile v[Cfg::kVStages];
    TileDescales descales[Cfg::kKStages][kConsumers];
    Pipeline<Cfg::kQStages> q_pipeline[kConsumers];
    Pipeline<Cfg::kKStages> k_pipeline;
    Pipeline<Cfg::kRawStages> raw_pipeline;
    Pipeline<Cfg::kVStages> v_pipeline;
    Pipeline<kStrips> out_pipeline[kConsumers];
    Barrier peer_empty[max(Cfg::kKStages, max(Cfg::kRawStages, Cfg::kVStages))];  // see Pairing
    ClusterFetch draws;
    WorkPipeline<WorkInfo> work_pipeline;

    FAE_DEVICE void init(bool is_cache, bool uses_slots) {
      int const copies = is_cache ? kCacheWriters : 1;
      for (auto& pipeline : q_pipeline) pipeline.init(1, kWarpgroupWarps);
      for (auto& pipeline : out_pipeline) pipeline.init(kWarpgroupWarps, 1);
      k_pipeline.init(copies + 1, kConsumerWarps);  // and the descales
      raw_pipeline.init(copies, kTransposingWarps);
      v_pipeline.init(uses_slots ? 1 : kTransposingWarps, kConsumerWarps);
      for (Barrier& barrier : peer_empty) barrier.init(1);
      draws.init();
      work_pipeline.init(kConsumerWarps +
                         (uses_slots ? 2 : 3));  // and the copying warps that follow it
    }
  };
};

}  // namespace fae::sm90
