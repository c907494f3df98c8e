// The constants, tiles and shared memory of one CTA of the two-CTA backward kernel. kernel.cuh
// draws how its warps use them.
#pragma once

#include <array>

#include "kernels/sm90/backward/work_tile.cuh"
#include "kernels/sm90/store_rows.cuh"

namespace fae::sm90 {

template <class Cfg>
struct TwoCtaConfig {
  using WorkInfo = BackwardWorkTile<Cfg>;
  static_assert(Cfg::kTileQ == kWarpgroupRows && Cfg::kKStages == 1);
  static constexpr int kCtasPerWorkTile = kKeyHalves;
  static constexpr int kConsumerWarps = 2 * kWarpgroupWarps;
  static constexpr int kThreads = 3 * kWarpgroupThreads;
  static constexpr int kDqCols = Cfg::kHeadDim / kKeyHalves;
  // The consumers share the CTA's columns of dQ as evenly as wide panels of K allow. The dV
  // consumer takes this many, and the dK consumer the rest.
  static constexpr int kDqColsOfDv = kDqCols / 64 * 32;
  static constexpr int kDoutStages = Cfg::kHeadDimV > 192 ? 1 : Cfg::kQStages;  // as space allows

  using QTile = Tile<Cfg::kTileQ, Cfg::kHeadDim>;
  using DoutTile = Tile<Cfg::kTileQ, Cfg::kHeadDimV>;
  using KTile = Tile<kWarpgroupRows, Cfg::kHeadDim, panel_cols(kDqColsOfDv)>;
  using PeerKTile = Tile<kWarpgroupRows, kDqCols>;
  using VTile = Tile<kWarpgroupRows, Cfg::kHeadDimV>;
  using ScoreTile = Tile<kWarpgroupRows, Cfg::kTileQ>;

  // The TMA descriptors.
  struct Maps {
    TileMap<QTile> q;
    TileMap<DoutTile> dout;
    TileMap<KTile> k;
    TileMap<PeerKTile> peer_k;
    TileMap<VTile> v;

    auto init(BackwardParams const& p) {
      return std::array{q.init(p.q, p.k), dout.init(p.dout, p.k), k.init(p.k, p.k),
                        peer_k.init(p.k, p.k), v.init(p.v, p.k)};
    }
  };

  // What a warp of the dV consumer passes to the same warp of the dK consumer: the fp32 weights
  // that turn dP - delta into dS. They are P, times the derivative of the softcap if there is one.
  union Weights {
    float values[16 * Cfg::kTileQ];
    StoreStage<4> stage;  // stages dV at the end of a work tile
  };

  struct SharedStorage {
    KTile k;
    PeerKTile peer_k;  // the other CTA's keys, in this CTA's columns of dQ
    VTile v;
    QTile q[Cfg::kQStages];
    DoutTile dout[kDoutStages];
    ScoreTile dscores[2];
    ScoreTile peer_dscores[2];
    Weights weights[kWarpgroupWarps];
    StoreStage<2> store_stages[kWarpgroupWarps];  // for dK
    typename WorkInfo::Stats stats[Cfg::kQStages];
    Pipeline<1> k_pipeline;
    Pipeline<1> v_pipeline;
    Pipeline<Cfg::kQStages> q_pipeline;
    Pipeline<kDoutStages> dout_pipeline;
    Pipeline<1> weights_pipeline;
    Pipeline<2> dscores_pipeline;
    Pipeline<1> dq_done_pipeline;
    Pipeline<2> semaphore_pipeline;
    Pipeline<2> dq_written_pipeline;
    WorkPipeline<WorkInfo> work_pipeline;
    ClusterFetch cluster_fetch;

    FAE_DEVICE void init() {
      k_pipeline.init(2, kConsumerWarps);  // both tiles
      v_pipeline.init(1, kWarpgroupWarps);
      q_pipeline.init(2, kConsumerWarps);  // Q, and the statistics
      dout_pipeline.init(1, kConsumerWarps);
      weights_pipeline.init(kWarpgroupWarps, kWarpgroupWarps);
      dscores_pipeline.init(kWarpgroupWarps, 1);
      dq_done_pipeline.init(kWarpgroupWarps, 1);
      semaphore_pipeline.init(1, 1);
      dq_written_pipeline.init(kConsumerWarps, 1);
      cluster_fetch.init();
      work_pipeline.init(kConsumerWarps + 3);  // and all producer warps but the query warp
    }
  };

  // Which half of a work tile's keys this CTA has, and which half of the columns of dQ.
  static FAE_DEVICE int half() { return blockIdx.x % kKeyHalves; }
  static FAE_DEVICE int first_key(int warp = 0) { return half() * kWarpgroupRows + 16 * warp; }

  // Stores a warp's 16 rows of dK or dV in `tensor`, or in `partials` if the main loop is split.
  template <int kCols, class Stage>
  static FAE_DEVICE void store_dkv(BackwardParams const& params, WorkInfo const& item, int warp,
                                   Fragment<kCols> const& sum, float scale, Stage& stage,
                                   TensorView const& tensor, Accumulator const& partials) {
    if (params.schedule.splits > 1) return item.store_partial(sum, partials, first_key(warp));
    TileRows const rows = item.keys(first_key(warp));
    store_rows<Cfg::kDType>(sum, {scale, scale}, stage, tensor, rows.batch, rows.span, rows.head,
                            {rows.first_row, 0});
    __syncwarp();
  }
};

}  // namespace fae::sm90
