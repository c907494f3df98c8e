// The constants, tiles and shared memory of the Hopper dbias kernel, and the order of a CTA's work.
// kernel.cuh says how its warps use them.
#pragma once

#include <array>

#include "common/attention/dbias_term.cuh"
#include "kernels/sm90/bias_map.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace fae::sm90 {

// What the consumers are told of a step.
struct DbiasStep {
  dbias::Step step;
  int next_tile;  // that of the work tile's next step, or Step::kEnd
  int q_stage;
};

template <class Cfg>
struct DbiasConfig {
  static constexpr int kConsumers = 2;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroupThreads;
  static constexpr int kConsumerRegisters = 224;
  static constexpr int kProducerRegisters = 56;
  static_assert(Cfg::kTileQ == kConsumers * kWarpgroupRows);

  using Steps = dbias::Steps<Cfg::kTileQ, Cfg::kTileKv>;
  using QTile = Tile<Cfg::kTileQ, Cfg::kHeadDim>;
  using DoutTile = Tile<Cfg::kTileQ, Cfg::kHeadDimV>;
  using KTile = Tile<Cfg::kTileKv, Cfg::kHeadDim>;
  using VTile = Tile<Cfg::kTileKv, Cfg::kHeadDimV>;
  using BiasTile = Tile<Cfg::kTileQ, Cfg::kTileKv>;

  // The TMA descriptors.
  struct Maps {
    TileMap<QTile> q;
    TileMap<DoutTile> dout;
    TileMap<KTile> k;
    TileMap<VTile> v;
    BiasMap<BiasTile> bias;

    auto init(BackwardParams const& p) {
      return std::array{q.init(p.q, p.k), dout.init(p.dout, p.k), k.init(p.k, p.k),
                        v.init(p.v, p.k), bias.init(p)};
    }
  };

  struct SharedStorage {
    RowStats<Cfg::kTileQ> stats[Cfg::kStages];
    DbiasStep steps[Cfg::kStages];
    Pipeline<Cfg::kStages> pipeline;
    Barrier bias_full;
    QTile q[Cfg::kQStages];
    DoutTile dout[Cfg::kQStages];
    KTile k[Cfg::kStages];
    VTile v[Cfg::kStages];
    BiasTile bias;

    FAE_DEVICE void init() {
      pipeline.init(4, kConsumerWarps);  // the step with its Q and dO, K, V and the statistics
      bias_full.init(1);
    }
  };
};

// Calls `visit(tiles, split)` for each of this CTA's work tiles. Its place moves on by one from
// wave to wave, or under a causal mask some CTAs would get the longest rows of every head.
template <class Visit>
FAE_DEVICE void for_each_work_tile(DbiasSchedule const& schedule, Visit visit) {
  int const per_split = schedule.work_tiles_per_split();
  unsigned place = blockIdx.x;
#pragma unroll 1
  for (unsigned wave_begin = 0; wave_begin + place < per_split * schedule.splits;
       wave_begin += gridDim.x, place = place + 1 == gridDim.x ? 0 : place + 1) {
    int const index = wave_begin + place;
    int const split = uniform_by_reduction(floor_div(index, per_split));
    int const first = (index - split * per_split) * schedule.tiles_per_cta;
    visit(Range{first, min(first + schedule.tiles_per_cta, schedule.tiles)}, split);
  }
}

}  // namespace fae::sm90
