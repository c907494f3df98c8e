// The constants, tiles and shared memory of the one-CTA backward kernel. kernel.cuh draws how its
// warps use them.
#pragma once

#include <array>

#include "kernels/sm90/backward/one_cta/stats_mma.cuh"
#include "kernels/sm90/backward/work_tile.cuh"
#include "kernels/sm90/bias_map.cuh"

namespace fae::sm90 {

template <class Cfg>
struct BackwardConfig {
  using WorkInfo = BackwardWorkTile<Cfg>;
  static constexpr int kCtasPerWorkTile = 1;
  static constexpr int kConsumers = kKeyHalves;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;

  // In a plain kernel the tensor cores subtract lse and delta (stats_mma.cuh). A general kernel
  // cannot do that, because it must modify S and dP before the subtraction.
  static constexpr bool kMmasSubtract = Cfg::kPath == Path::plain;
  using Stats = std::conditional_t<kMmasSubtract, StatsTile<Cfg::kTileQ>, typename WorkInfo::Stats>;
  // The producer warps spill with 24 registers, so they get 40 unless the consumers need the rest.
  static constexpr bool kConsumerIsTight = !kMmasSubtract && Cfg::kHeadDim > 96;
  static constexpr int kConsumerRegisters = kConsumerIsTight ? 240 : 232;
  static constexpr int kProducerRegisters = kConsumerIsTight ? 24 : 40;

  // With two stages of K, the last dQ of a work tile is deferred to the first step of the next,
  // just as any other dQ is deferred by a step. The consumers then never wait for each other, which
  // gains 2 to 4% on short calls at head size 64 (H200).
  static constexpr bool kDefersLastDq = Cfg::kKStages > 1;

  // The two consumers divide a step's dQ by rows if it has 128 of them, and otherwise by columns.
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
  using BiasTile = Tile<Cfg::kTileQ, Cfg::kTileKv>;
  static_assert(Cfg::kBiasStages == 0 || Cfg::kBiasStages == Cfg::kQStages, "it comes with Q");
  using DqTile = Tile<Accumulator::kSlabRows, kDqCols>;

  // The TMA descriptors.
  struct Maps {
    TileMap<QTile> q;
    TileMap<DoutTile> dout;
    TileMap<KTile> k;
    TileMap<VTile> v;
    TileMap<DqTile> dq;
    TileMap<DkvTile> dk;
    TileMap<DkvTile> dv;
    [[no_unique_address]] IfBiasStages<Cfg, BiasMap<BiasTile>> bias;

    auto init(BackwardParams const& p) {
      return std::array{
          q.init(p.q, p.k),   dout.init(p.dout, p.k), k.init(p.k, p.k),   v.init(p.v, p.k),
          dq.init(p.dq, p.k), dk.init(p.dk, p.k),     dv.init(p.dv, p.k), bias.init(p)};
    }
  };

  // A warp's 16 rows of dQ.
  static constexpr int kSlabFloats = Accumulator::kSlabRows * kDqCols;
  union Slab {
    float sum[kSlabFloats];  // fp32, in the layout of dq_acc
    DqTile finished;         // 16-bit and scaled, if this key tile writes dq itself
  };

  // The staging buffer through which a consumer passes results to its epilogue warp: dQ at every
  // step, and dK and dV at the end of a work tile.
  static constexpr int kDkvTilesPerStage = kWarpgroupWarps * sizeof(Slab) / sizeof(DkvTile);
  union EpilogueStage {
    Slab dq[kWarpgroupWarps];
    DkvTile dkv[kDkvTilesPerStage];
  };

  // The consumer and its epilogue warp both pass dK and dV with this, so that they agree on the
  // stages: one if both tiles fit in it, and otherwise two. `open` waits for the next stage and
  // returns it, and `close` hands it to the other side.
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
    // This comes first, because compute-sanitizer's memcheck takes an MMA to read twice the size of
    // a StatsTile.
    Stats stats[Cfg::kQStages];
    Pipeline<Cfg::kKStages> k_pipeline;
    Pipeline<1> v_pipeline;
    Pipeline<Cfg::kQStages> q_pipeline;
    Pipeline<Cfg::kOutStages> epilogue_pipeline[kConsumers];
    // Full when an epilogue stage holds what the earlier key tiles have summed in dq_acc.
    Pipeline<Cfg::kOutStages> dq_acc_pipeline[kConsumers];
    Pipeline<kDqWrittenStages> dq_written_pipeline;
    WorkPipeline<WorkInfo> work_pipeline;
    KTile k[Cfg::kKStages];
    VTile v;
    QTile q[Cfg::kQStages];
    DoutTile dout[Cfg::kQStages];
    ScoreTile dscores[2];  // of this step and of the one before
    EpilogueStage epilogue_stages[Cfg::kOutStages][kConsumers];
    [[no_unique_address]] IfBiasStages<Cfg, BiasTile[Cfg::kQStages]> bias;

    FAE_DEVICE void init() {
      k_pipeline.init(1, kConsumerWarps);
      v_pipeline.init(1, kConsumerWarps);
      q_pipeline.init(3 + (Cfg::kBiasStages > 0), kConsumerWarps);  // Q, dO, statistics and bias
      for (int warpgroup = 0; warpgroup < kConsumers; ++warpgroup) {
        epilogue_pipeline[warpgroup].init(kWarpgroupWarps, 1);
        dq_acc_pipeline[warpgroup].init(1, 1);
      }
      dq_written_pipeline.init(kConsumers, 1);
      // The consumers, the semaphore warp and the epilogue warps.
      work_pipeline.init(kConsumerWarps + 1 + kConsumers);
    }
  };
};

}  // namespace fae::sm90
