// The tiles and shared memory of the Hopper backward kernel for wide heads. kernel.cuh says how its
// warps use them.
#pragma once

#include <array>

#include "common/attention/wide_backward_tiles.cuh"
#include "common/pipeline/tma.cuh"
#include "kernels/sm90/store_rows.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace fae::sm90::wide_backward {

using namespace fae::wide_backward;

inline constexpr int kConsumerWarps = kTileRows / 16;
inline constexpr int kThreads = kWarpgroupThreads + 32 * kConsumerWarps;
inline constexpr int kStages = 4;
inline constexpr int kWorkStages = 2;

// A step's part of each operand:
//
//   product       a                   b
//   S', dP'       K or V, KMajorTile  Q or dO, KMajorTile
//   dK, dV        dS' or P', likewise Q or dO, ChannelTile
//   dQ            dS', MMajorTile     K, ChannelTile
using KMajorTile = Tile<kTileRows, kStepDepth>;
using MMajorTile = Tile<kStepDepth, kTileRows>;
using ChannelTile = Tile<kStepDepth, kGradientCols>;

struct Stage {
  union {
    KMajorTile a;
    MMajorTile a_transposed;
  };
  union {
    KMajorTile b;
    ChannelTile b_channels;
  };
};

// The TMA descriptors, one for each tensor and shape of tile.
struct Maps {
  TileMap<KMajorTile> q, k, v, dout, slots;
  TileMap<MMajorTile> slots_transposed;
  TileMap<ChannelTile> q_channels, k_channels, dout_channels;

  auto init(BackwardParams const& p) {
    return std::array{q.init(p.q, p.k),
                      k.init(p.k, p.k),
                      v.init(p.v, p.k),
                      dout.init(p.dout, p.k),
                      slots.init(slots_of(p), p.k),
                      slots_transposed.init(slots_of(p), p.k),
                      q_channels.init(p.q, p.k),
                      k_channels.init(p.k, p.k),
                      dout_channels.init(p.dout, p.k)};
  }
};

// What the consumers are told of a work tile.
struct Work {
  enum Kind { scores, gradient, end };

  Kind kind;
  ScoreTile score_tile;
  bool needs_mask;
  GradientTile gradient_tile;
  int gradient_steps;
};

struct SharedStorage {
  Stage stages[kStages];
  // Each consumer warp has its own, so these two need no barrier.
  Stats stats[kConsumerWarps];
  StoreStage<4> store_stages[kConsumerWarps];
  Work work[kWorkStages];
  Pipeline<kStages> operand_pipeline;
  Pipeline<kWorkStages> work_pipeline;

  FAE_DEVICE void init() {
    operand_pipeline.init(2, kConsumerWarps);  // a and b
    work_pipeline.init(1, kConsumerWarps);
  }
};

}  // namespace fae::sm90::wide_backward
