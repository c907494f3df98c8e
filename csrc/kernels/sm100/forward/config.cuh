// The warp roles, the TMEM layout and the shared storage of the sm100 forward kernel. kernel.cuh
// draws how the warps use them.
#pragma once

#include "common/params/inference.h"
#include "common/pipeline/work_pipeline.cuh"
#include "common/problem/tile_iterator.h"
#include "kernels/sm100/tcgen05.cuh"
#include "kernels/sm100/tmem_row.cuh"

namespace fae::sm100 {

inline constexpr int kQueryTiles = 2;  // in a work tile, of kMmaRows rows each

// The first warp of each role. The softmax warps start at 0.
inline constexpr int kCorrectionWarp = kQueryTiles * kWarpgroupWarps;
inline constexpr int kMmaWarp = kCorrectionWarp + kWarpgroupWarps;
inline constexpr int kLoadKvWarp = kMmaWarp + 1;
inline constexpr int kLoadQWarp = kMmaWarp + 2;
inline constexpr int kEmptyWarp = kMmaWarp + 3;
inline constexpr int kThreads = 32 * (kEmptyWarp + 1);

// The layout of TMEM. A lane holds one query row of each query tile, and P overwrites part of S.
//
//   column  0     64    128   192   256         384         512
//           | S0  : P0  | S1  : P1  | O0        | O1        |
struct Tmem {
  static constexpr int kCols = 512;
  static constexpr int kBufferCols = 128;

  uint32_t base;

  FAE_DEVICE uint32_t scores(int tile) const { return base + tile * kBufferCols; }
  FAE_DEVICE uint32_t probs(int tile) const { return scores(tile) + kBufferCols / 2; }
  FAE_DEVICE uint32_t out(int tile) const { return base + (kQueryTiles + tile) * kBufferCols; }

  // The same layout, starting at the first lane that `warp` can access.
  FAE_DEVICE Tmem lanes_of(int warp) const {
    return {base + (32 * (unsigned(warp) % kWarpgroupWarps) << 16)};
  }
};

template <class Cfg>
struct ForwardConfig {
  static constexpr bool kIsE4m3 = Cfg::kFp8Inputs == Fp8Inputs::qkv;
  static constexpr Element kElement = kIsE4m3                      ? Element::e4m3
                                      : Cfg::kDType == DType::fp16 ? Element::fp16
                                                                   : Element::bf16;
  static_assert(Cfg::kTileQ == kQueryTiles * kMmaRows);
  static_assert(Cfg::kTileKv % kChunkCols == 0 && Cfg::kTileKv <= Tmem::kBufferCols);
  static_assert(Cfg::kHeadDimV % kChunkCols == 0 && Cfg::kHeadDimV <= Tmem::kBufferCols);
  static_assert(!kIsE4m3 || (FAE_FP8_BLOCK % Cfg::kTileKv == 0 && FAE_FP8_BLOCK == kMmaRows),
                "a tile must have one descale");

  // A SwizzledTile counts its columns in 16-bit words, which hold two e4m3 values each.
  template <int kRows, int kValues>
  using InputTile = SwizzledTile<kRows, kValues * bytes_of(kElement) / 2>;
  using QTile = InputTile<kMmaRows, Cfg::kHeadDim>;
  using KTile = InputTile<Cfg::kTileKv, Cfg::kHeadDim>;
  using VTile = InputTile<Cfg::kTileKv, Cfg::kHeadDimV>;
  using OutTile = SwizzledTile<32, kChunkCols>;  // one correction warp's staging buffer

  struct Maps {
    TileMap<QTile> q;
    TileMap<KTile> k;
    TileMap<VTile> v;
    TileMap<OutTile> out;
  };

  // What every role needs to know about a work tile. See common/pipeline/work_pipeline.cuh.
  struct WorkInfo {
    static constexpr int kMaxPerFetch = 4;

    WorkTile work;
    int kv_head;
    BandTiles kv_tiles;

    // Short work tiles are fetched several at a time. No later one in the schedule has more keys.
    FAE_DEVICE int early_fetch() const { return work.sequence.k.len <= 256 ? kMaxPerFetch : 0; }

    static FAE_DEVICE WorkTile work_at(ForwardParams const& params, int index) {
      return params.schedule.work(params.layout, index);
    }

    FAE_DEVICE void describe(ForwardParams const& params, WorkTile const& fetched) {
      work = fetched;
      kv_head = floor_div(fetched.head, params.layout.group);
      Mask const mask(params.window, fetched.sequence);
      kv_tiles = BandTiles(mask, first_row(0), Cfg::kTileQ, Cfg::kTileKv).at_least_one();
    }

    FAE_DEVICE int first_row(int tile) const { return work.tile * Cfg::kTileQ + tile * kMmaRows; }

    FAE_DEVICE TileRows queries(int row) const {
      return {work.sequence.batch, work.sequence.q, work.head, row};
    }
    FAE_DEVICE TileRows keys(int kv_tile) const {
      return {work.sequence.batch, work.sequence.k, kv_head, kv_tile * Cfg::kTileKv};
    }
  };

  struct SharedStorage {
    QTile q[kQueryTiles];
    KTile k[Cfg::kKStages];
    VTile v[Cfg::kVStages];
    OutTile out[kWarpgroupWarps][Cfg::kOutStages];
    float o_scales[kQueryTiles][kMmaRows];
    Pipeline<1> q_pipeline[kQueryTiles];
    Pipeline<Cfg::kKStages> k_pipeline;
    Pipeline<Cfg::kVStages> v_pipeline;
    Pipeline<1> score_pipeline[kQueryTiles];
    Pipeline<1> scale_pipeline[kQueryTiles];
    Pipeline<1> out_pipeline[kQueryTiles];
    WorkPipeline<WorkInfo> work_pipeline;
    Tmem tmem;

    // A TMA load and a tcgen05.commit each count as one arrival.
    FAE_DEVICE void init() {
      for (int tile = 0; tile < kQueryTiles; ++tile) {
        q_pipeline[tile].init(1, 1);
        score_pipeline[tile].init(1, kWarpgroupWarps);
        scale_pipeline[tile].init(kWarpgroupWarps, kWarpgroupWarps);
        out_pipeline[tile].init(1, kWarpgroupWarps);
      }
      k_pipeline.init(1, 1);
      v_pipeline.init(1, 1);
      // The consumers are the softmax and correction warps, the MMA warp and the Q warp.
      work_pipeline.init(kMmaWarp + 2);
    }
  };
};

}  // namespace fae::sm100
