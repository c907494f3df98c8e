// The tile types, tensor maps and shared storage of the FP8 forward kernel. kernel.cuh draws how
// the warps use them.
#pragma once

#include "common/pipeline/work_pipeline.cuh"
#include "kernels/sm90/forward/fp8/descales.cuh"
#include "kernels/sm90/forward/loads.cuh"
#include "kernels/sm90/forward/split_work_tile.cuh"

namespace fae::sm90 {

template <class Cfg>
struct Fp8Config : ForwardRoles<Cfg> {
  static_assert(FAE_FP8_BLOCK % kWarpgroupRows == 0 && Cfg::kTileKv == FAE_FP8_BLOCK);

  using ForwardRoles<Cfg>::kConsumers;
  using ForwardRoles<Cfg>::kConsumerWarps;
  static constexpr int kTransposingWarps = 2;

  // A tile's columns are 16-bit words, each with two e4m3 values. A RawTile is V as it lies in
  // global memory, and a VTile is its transpose.
  using QTile = Tile<kWarpgroupRows, Cfg::kHeadDim / 2>;
  using KTile = Tile<Cfg::kTileKv, Cfg::kHeadDim / 2>;
  using RawTile = Tile<Cfg::kTileKv, Cfg::kHeadDimV / 2>;
  using VTile = Tile<Cfg::kHeadDimV, Cfg::kTileKv / 2>;

  // With the transposed-V cache, V is transposed in chunks of channels rather than in whole tiles.
  // That leaves shared memory for staging the output, in chunks of the same width.
  static constexpr int kChunks = Cfg::kHeadDimV / Cfg::kChunkCols;
  using OutChunk = Tile<kWarpgroupRows, Cfg::kChunkCols>;
  using RawChunk = Tile<Cfg::kTileKv, Cfg::kChunkCols / 2>;
  using VChunk = Tile<Cfg::kChunkCols, Cfg::kTileKv / 2>;

  struct Maps : InputMaps<QTile, KTile, RawTile> {
    // Only with the transposed-V cache.
    TileMap<RawChunk> v_chunks;
    TileMap<VChunk> vt_chunks;
    TileMap<VTile> vt_tiles;
    TileMap<OutChunk> out;
  };

  using WorkInfo = SplitForwardWorkTile<Cfg>;

  struct SharedStorage {
    QTile q[kConsumers][Cfg::kQStages];
    KTile k[Cfg::kKStages];
    union {
      RawTile raw[Cfg::kRawStages];
      struct {
        RawChunk raw;
        VChunk transposed;
        OutChunk out[kChunks];
      } chunks;  // with the transposed-V cache
    };
    VTile v[Cfg::kVStages];
    TileDescales descales[Cfg::kKStages][kConsumers];
    Pipeline<Cfg::kQStages> q_pipeline[kConsumers];
    Pipeline<Cfg::kKStages> k_pipeline;
    Pipeline<Cfg::kRawStages> raw_pipeline;
    Pipeline<Cfg::kVStages> v_pipeline;
    Pipeline<kChunks> out_pipeline[kConsumers];
    // For TMA multicast: see KvMulticast.
    Barrier peer_empty[max(Cfg::kKStages, max(Cfg::kRawStages, Cfg::kVStages))];
    Barrier k_nearly_loaded;  // from the K warp to the epilogue warp, once for each work tile
    ClusterFetch cluster_fetch;
    WorkPipeline<WorkInfo> work_pipeline;

    FAE_DEVICE void init(bool is_cache, bool uses_vt_cache) {
      int const writers = is_cache ? kCacheWriters : 1;
      for (auto& pipeline : q_pipeline) pipeline.init(1, kWarpgroupWarps);
      for (auto& pipeline : out_pipeline) pipeline.init(kWarpgroupWarps, 1);
      k_pipeline.init(writers + 1, kConsumerWarps);  // one more arrival for the descales
      raw_pipeline.init(writers, kTransposingWarps);
      v_pipeline.init(uses_vt_cache ? 1 : kTransposingWarps, kConsumerWarps);
      for (Barrier& barrier : peer_empty) barrier.init(1);
      k_nearly_loaded.init(1);
      cluster_fetch.init();
      // The producer warps that do not fetch read the work tiles too, unless they fill the cache.
      work_pipeline.init(kConsumerWarps + (uses_vt_cache ? 2 : 3));
    }
  };
};

}  // namespace fae::sm90
