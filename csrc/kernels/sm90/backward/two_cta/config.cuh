// What the warps of a block share in the backward kernel for wide heads. kernel.cuh draws
// how they use it.
#pragma once

#include <array>

#include "kernels/sm90/backward/work_tile.cuh"
#include "kernels/sm90/store_rows.cuh"

namespace fae::sm90 {

template <class Cfg>
struct TwoCtaConfig {
  using WorkInfo = BackwardWorkTile<Cfg>;
  static_assert(Cfg::kTileQ == kWarpgroupRows && Cfg::kKStages == 1);
  static constexpr int kCtasPerWorkTile = kKeyHalves;  // blocks
  static constexpr int kConsumerWarps = 2 * kWarpgroupWarps;
  static constexpr int kThreads = 3 * kWarpgroupThreads;
  static constexpr int kDqCols = Cfg::kHeadDim / kKeyHalves;
  // The groups share the block's columns of dQ as evenly as wide panels of K allow.
  static constexpr int kDqColsOfDv = kDqCols / 64 * 32;
  static constexpr int kDoutStages = Cfg::kHeadDimV > 192 ? 1 : Cfg::kQStages;  // as room allows

  using QTile = Tile<Cfg::kTileQ, Cfg::kHeadDim>;
  using DoutTile = Tile<Cfg::kTileQ, Cfg::kHeadDimV>;
  using KTile = Tile<kWarpgroupRows, Cfg::kHeadDim, panel_cols(kDqColsOfDv)>;
  using PeerKTile = Tile<kWarpgroupRows, kDqCols>;
  using VTile = Tile<kWarpgroupRows, Cfg::kHeadDimV>;
  using ScoreTile = Tile<kWarpgroupRows, Cfg::kTileQ>;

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

  // From a warp of the first group to the same warp of the second.
  union Weights {
    float values[16 * Cfg::kTileQ];
    StoreStage<4> stage;  // for dV, between items
  };

  struct SharedStorage {
    KTile k;
    PeerKTile peer_k;  // the other block's keys, in this block's columns of dQ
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
      work_pipeline.init(kConsumerWarps + 3);  // and the helping warps but the first
    }
  };

  // Which half of an item's keys this block has, and which half of the columns of dQ.
  static FAE_DEVICE int half() { return blockIdx.x % kKeyHalves; }
  static FAE_DEVICE int first_key(int warp = 0) { return half() * kWarpgroupRows + 16 * warp; }

  // A warp's rows of dK or dV go to the tensor, or to `partials` if the walk is split.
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
