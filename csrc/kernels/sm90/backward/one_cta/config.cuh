// What the warps of a backward block share. kernel.cuh draws how they use it.
#pragma once

#include <array>

#include "kernels/sm90/backward/one_cta/stats_mma.cuh"
#include "kernels/sm90/backward/work_tile.cuh"

namespace fae::sm90 {

template <class Cfg>
struct BackwardConfig {
  using WorkInfo = BackwardWorkTile<Cfg>;
  static constexpr int kCtasPerWorkTile = 1;  // blocks
  static constexpr int kConsumers = kKeyHalves;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;

  // A general kernel changes S and dP before it subtracts their statistics.
  static constexpr bool kMmasSubtract = Cfg::kPath == Path::plain;
  using Stats = std::conditional_t<kMmasSubtract, StatsTile<Cfg::kTileQ>, typename WorkInfo::Stats>;
  // The copying warps spill with 24 registers, so they get more unless a math group needs them.
  static constexpr bool kConsumerIsTight = !kMmasSubtract && Cfg::kHeadDim > 96;
  static constexpr int kConsumerRegisters = kConsumerIsTight ? 240 : 232;
  static constexpr int kProducerRegisters = kConsumerIsTight ? 24 : 40;

  // With room for two tiles of K, an item's last dQ waits for the next item's first step, like any
  // other. The groups then never meet, which gains 2 to 4% on short calls at head size 64 (H200).
  static constexpr bool kDefersLastDq = Cfg::kKStages > 1;

  // The groups divide a step's dQ by rows if it has 128, or else by columns.
  static constexpr bool kDqByRows = Cfg::kTileQ == kConsumers * kWarpgroupRows;
  static constexpr int kDqCols = kDqByRows ? Cfg::kHeadDim : Cfg::kHeadDim / kConsumers;
  static FAE_DEVICE TileCoord dq_coord(int warpgroup) {
    return kDqByRows ? TileCoord{warpgroup * kWarpgroupRows, 0} : TileCoord{0, warpgroup * kDqCols};
  }

  using QTile = Tile<Cfg::kTileQ, Cfg::kHeadDim>;
  using DoutTile = Tile<Cfg::kTileQ, Cfg::kHeadDimV>;
  using KTile = Tile<Cfg::kTileKv, Cfg::kHeadDim, panel_cols(kDqCols)>;
  using VTile = Tile<Cfg::kTileKv, Cfg::kHeadDimV>;
  using ScoreTile = Tile<Cfg::kTileKv, Cfg::kTileQ>;
  static_assert(Cfg::kHeadDim == Cfg::kHeadDimV);
  using DkvTile = Tile<kWarpgroupRows, Cfg::kHeadDim>;
  using DqTile = Tile<Accumulator::kSlabRows, kDqCols>;

  struct Maps {
    TileMap<QTile> q;
    TileMap<DoutTile> dout;
    TileMap<KTile> k;
    TileMap<VTile> v;
    TileMap<DqTile> dq;
    TileMap<DkvTile> dk;
    TileMap<DkvTile> dv;

    auto init(BackwardParams const& p) {
      return std::array{q.init(p.q, p.k),  dout.init(p.dout, p.k), k.init(p.k, p.k),
                        v.init(p.v, p.k),  dq.init(p.dq, p.k),     dk.init(p.dk, p.k),
                        dv.init(p.dv, p.k)};
    }
  };

  // A warp's 16 rows of dQ.
  static constexpr int kSlabFloats = Accumulator::kSlabRows * kDqCols;
  union Slab {
    float sum[kSlabFloats];  // as in the Accumulator
    DqTile finished;
  };

  // What a math group hands to its outbox warp: dQ at every step, and dK and dV at an item's end.
  static constexpr int kDkvTilesPerStage = kWarpgroupWarps * sizeof(Slab) / sizeof(DkvTile);
  union EpilogueStage {
    Slab dq[kWarpgroupWarps];
    DkvTile dkv[kDkvTilesPerStage];
  };

  // How both sides pass dK and dV: in one stage of the outbox if they fit. `open` returns the next.
  template <class Open, class PassDk, class PassDv, class Close>
  static FAE_DEVICE void pass_dkv(Open open, PassDk pass_dk, PassDv pass_dv, Close close) {
    auto* stage = &open();
    pass_dk(stage->dkv[0]);
    if constexpr (kDkvTilesPerStage == 1) {
      close();
      stage = &open();
    }
    pass_dv(stage->dkv[kDkvTilesPerStage - 1]);
    close();
  }

  static constexpr int kDqWrittenStages = 4;

  struct SharedStorage {
    // First, because memcheck takes an MMA to read twice the size of a StatsTile.
    Stats stats[Cfg::kQStages];
    Pipeline<Cfg::kKStages> k_pipeline;
    Pipeline<1> v_pipeline;
    Pipeline<Cfg::kQStages> q_pipeline;
    Pipeline<Cfg::kOutStages> epilogue_pipeline[kConsumers];
    // Full when a stage of the outbox holds the other key tiles' sum of dQ.
    Pipeline<Cfg::kOutStages> dq_acc_pipeline[kConsumers];
    Pipeline<kDqWrittenStages> dq_written_pipeline;
    WorkPipeline<WorkInfo> work_pipeline;
    KTile k[Cfg::kKStages];
    VTile v;
    QTile q[Cfg::kQStages];
    DoutTile dout[Cfg::kQStages];
    ScoreTile dscores[2];  // of this step and of the one before
    EpilogueStage epilogue_stages[Cfg::kOutStages][kConsumers];

    FAE_DEVICE void init() {
      k_pipeline.init(1, kConsumerWarps);
      v_pipeline.init(1, kConsumerWarps);
      q_pipeline.init(3, kConsumerWarps);  // Q, dO and the statistics
      for (int warpgroup = 0; warpgroup < kConsumers; ++warpgroup) {
        epilogue_pipeline[warpgroup].init(kWarpgroupWarps, 1);
        dq_acc_pipeline[warpgroup].init(1, 1);
      }
      dq_written_pipeline.init(kConsumers, 1);
      work_pipeline.init(kConsumerWarps + 1 +
                         kConsumers);  // and the ending warp and the outbox warps
    }
  };
};

}  // namespace fae::sm90
