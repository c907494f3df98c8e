// What the warps of a forward block share. kernel.cuh draws how they use it.
#pragma once

#include "common/params/inference.h"
#include "common/pipeline/work_pipeline.cuh"
#include "kernels/sm100/tcgen05.cuh"
#include "kernels/sm100/tmem_row.cuh"

namespace fae::sm100 {

inline constexpr int kQueryTiles = 2;  // in flight, of kMmaRows rows each

// The first warp of each role.
inline constexpr int kCorrectionWarp = kQueryTiles * kWarpgroupWarps;  // softmax comes before
inline constexpr int kMmaWarp = kCorrectionWarp + kWarpgroupWarps;
inline constexpr int kKeyWarp = kMmaWarp + 1;
inline constexpr int kQueryWarp = kMmaWarp + 2;
inline constexpr int kSpareWarp = kMmaWarp + 3;
inline constexpr int kThreads = 32 * (kSpareWarp + 1);

// Where things lie in tensor memory. A lane holds one query row of each tile.
//
//   column  0     64    128   192   256         384         512
//           | S0  : P0  | S1  : P1  | O0        | O1        |
struct TensorMemory {
  static constexpr int kCols = 512;
  static constexpr int kSlotCols = 128;

  uint32_t base;

  FAE_DEVICE uint32_t scores(int tile) const { return base + tile * kSlotCols; }
  FAE_DEVICE uint32_t probs(int tile) const { return scores(tile) + kSlotCols / 2; }
  FAE_DEVICE uint32_t out(int tile) const { return base + (kQueryTiles + tile) * kSlotCols; }

  FAE_DEVICE TensorMemory lanes_of(int warp) const {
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
  static_assert(Cfg::kTileKv % kRunCols == 0 && Cfg::kTileKv <= TensorMemory::kSlotCols);
  static_assert(Cfg::kHeadDimV % kRunCols == 0 && Cfg::kHeadDimV <= TensorMemory::kSlotCols);
  static_assert(!kIsE4m3 || (FAE_FP8_BLOCK % Cfg::kTileKv == 0 && FAE_FP8_BLOCK == kMmaRows),
                "a tile must have one descale");

  template <int kRows, int kValues>
  using InputTile = SwizzledTile<kRows, kValues * bytes_of(kElement) / 2>;
  using QTile = InputTile<kMmaRows, Cfg::kHeadDim>;
  using KTile = InputTile<Cfg::kTileKv, Cfg::kHeadDim>;
  using VTile = InputTile<Cfg::kTileKv, Cfg::kHeadDimV>;
  using OutTile = SwizzledTile<32, kRunCols>;  // one warp's

  struct Maps {
    TileMap<QTile> q;
    TileMap<KTile> k;
    TileMap<VTile> v;
    TileMap<OutTile> out;
  };

  struct WorkInfo {
    static constexpr int kMaxPerFetch = 4;
    // No later item of the schedule has more keys.
    static FAE_DEVICE bool is_short(WorkTile const& work) { return work.sequence.k.len <= 256; }

    WorkTile work;
    int kv_head;
    Range kv_tiles;  // every role walks them from last to first

    FAE_DEVICE void describe(ForwardParams const& params, WorkTile const& claimed) {
      work = claimed;
      kv_head = floor_div(claimed.head, params.layout.group);
      Mask const mask(params.window, claimed.sequence);
      Range const visible = mask.key_tiles(first_row(0), Cfg::kTileQ, Cfg::kTileKv).visible;
      // An item that sees no key takes one step, fully masked, so that no role has a special case.
      kv_tiles = {visible.begin, max(visible.end, visible.begin + 1)};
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
    float factors[kQueryTiles][kMmaRows];
    Pipeline<1> q_pipeline[kQueryTiles];
    Pipeline<Cfg::kKStages> k_pipeline;
    Pipeline<Cfg::kVStages> v_pipeline;
    Pipeline<1> score_pipeline[kQueryTiles];
    Pipeline<1> factor_pipeline[kQueryTiles];
    Pipeline<1> out_pipeline[kQueryTiles];
    WorkPipeline<WorkInfo> work_pipeline;
    TensorMemory tensor_memory;

    // TMA and a commit each arrive once.
    FAE_DEVICE void init() {
      for (int tile = 0; tile < kQueryTiles; ++tile) {
        q_pipeline[tile].init(1, 1);
        score_pipeline[tile].init(1, kWarpgroupWarps);
        factor_pipeline[tile].init(kWarpgroupWarps, kWarpgroupWarps);
        out_pipeline[tile].init(1, kWarpgroupWarps);
      }
      k_pipeline.init(1, 1);
      v_pipeline.init(1, 1);
      work_pipeline.init(kMmaWarp +
                         2);  // softmax and correction, and the warps for the MMAs and for Q
    }
  };
};

}  // namespace fae::sm100
