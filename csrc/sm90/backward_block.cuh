// What the warps of a backward block share. backward.cuh draws how they use it.
#pragma once

#include "async/item_feed.cuh"
#include "async/tma.cuh"
#include "common/backward_walk.h"
#include "common/softmax_gradient.cuh"
#include "sm90/store.cuh"

namespace fae::sm90 {

template <class Row>
struct BackwardBlock {
  static constexpr int kMathGroups = 2;
  static constexpr int kMathWarps = kMathGroups * kGroupWarps;
  static constexpr int kThreads = (1 + kMathGroups) * kGroupThreads;
  static_assert(kMathGroups <= BackwardParams::kTurnsPerTile);

  // How the two math groups divide a matrix: by rows if it has 128, or else by columns.
  template <int kRows, int kCols_>
  struct Share {
    static constexpr bool kByRows = kRows == kMathGroups * kGroupRows;
    static constexpr int kCols = kByRows ? kCols_ : kCols_ / kMathGroups;

    static FAE_DEVICE Corner of_group(int group) {
      return kByRows ? Corner{group * kGroupRows, 0} : Corner{0, group * kCols};
    }
    static FAE_DEVICE Corner of_warp(int warp) {
      Corner const corner = of_group(div_down(warp, kGroupWarps));
      return {corner.row + 16 * (warp & (kGroupWarps - 1)), corner.col};
    }
  };
  using ScoreShare = Share<Row::kTileKv, Row::kTileQ>;
  using DkShare = Share<Row::kTileKv, Row::kHeadDim>;
  using DvShare = Share<Row::kTileKv, Row::kHeadDimV>;
  using DqShare = Share<Row::kTileQ, Row::kHeadDim>;

  // With 128 keys, a group has all the scores of its own 64, and multiplies them from registers.
  // Heads over 128 leave room for only 64 keys in all, and the groups exchange their scores.
  static constexpr bool kOwnKeys = ScoreShare::kByRows;

  using QTile = Tile<Row::kTileQ, Row::kHeadDim, panel_cols(DkShare::kCols)>;
  using DoutTile = Tile<Row::kTileQ, Row::kHeadDimV, panel_cols(DvShare::kCols)>;
  using KTile = Tile<Row::kTileKv, Row::kHeadDim, panel_cols(DqShare::kCols)>;
  using VTile = Tile<Row::kTileKv, Row::kHeadDimV>;
  using ScoreTile = Tile<Row::kTileKv, Row::kTileQ, panel_cols(ScoreShare::kCols)>;

  using DkTile = Tile<kGroupRows, DkShare::kCols>;
  using DvTile = Tile<kGroupRows, DvShare::kCols>;

  struct Maps {
    TileMap<QTile> q;
    TileMap<DoutTile> dout;
    TileMap<KTile> k;
    TileMap<VTile> v;
    TileMap<DkTile> dk;
    TileMap<DvTile> dv;
  };

  struct Item {
    static constexpr int kBatch = 1;
    static FAE_DEVICE bool is_short(Work const&) { return false; }

    Work work;
    BackwardWalk walk;
    Range uncut[kMathGroups];  // the query tiles that a group need not mask

    FAE_DEVICE void describe(BackwardParams const& params, Work const& claimed) {
      work = claimed;
      Mask const mask(params.window, claimed.sequence);
      walk = BackwardWalk(mask, claimed, params.geometry.group, params.schedule.splits, Row::kTileQ,
                          Row::kTileKv, !mask.slides());
#pragma unroll 1
      for (int group = 0; group < kMathGroups; ++group) {
        int const first_key = claimed.tile * Row::kTileKv + ScoreShare::of_group(group).row;
        uncut[group] = mask.query_tiles(first_key, kGroupRows, Row::kTileQ).uncut;
      }
    }
  };

  // A warp's 16 rows of dQ, as they are added to the Accumulator.
  static constexpr int kSlabFloats = Accumulator::kSlabRows * DqShare::kCols;

  // What a math group hands to its storing warp: dQ at every step, then dV and dK.
  union Outbox {
    float dq[kGroupWarps][kSlabFloats];
    DkTile dk;
    DvTile dv;
  };
  // Head size 256 leaves no room for one. dQ then overwrites the step's Q and dO, and the math
  // warps store dK and dV themselves.
  static constexpr bool kHasOutbox = Row::kOutStages > 0;
  static constexpr int kOutStages = kHasOutbox ? Row::kOutStages : Row::kQStages;
  struct NoOutbox {};

  static constexpr int kScoreStages =
      2;  // one group may write the next while the other still reads

  struct Shared {
    KTile k[Row::kKStages];
    VTile v[Row::kVStages];
    QTile q[Row::kQStages];
    DoutTile dout[Row::kQStages];
    ScoreTile scores[kScoreStages][kOwnKeys ? 1 : 2];  // dS, and P if it is exchanged
    std::conditional_t<kHasOutbox, Outbox[kOutStages][kMathGroups], NoOutbox> outbox;
    RowStats<Row::kTileQ> stats[Row::kQStages];
    Ring<Row::kKStages> k_ring;
    Ring<Row::kVStages> v_ring;
    Ring<Row::kQStages> q_ring;
    Ring<Row::kQStages> dout_ring;
    Ring<kOutStages> out_ring[kMathGroups];
    ItemFeed<Item> feed;

    FAE_DEVICE void init() {
      constexpr int kLastReaders = kHasOutbox ? kMathWarps : kMathGroups;
      k_ring.init(1, kMathWarps);
      v_ring.init(1, kMathWarps);
      q_ring.init(2, kLastReaders);  // Q, and the statistics
      dout_ring.init(1, kLastReaders);
      for (int group = 0; group < kMathGroups; ++group) out_ring[group].init(kGroupWarps, 1);
      feed.init(kMathWarps + 1 + kMathGroups);  // and the key warp and the storing warps
    }

    // Without an outbox, a group's first two warps take its half of Q, and the others that of dO.
    FAE_DEVICE float* dq_slab(int stage, int group, int nth) {
      if constexpr (kHasOutbox) {
        return outbox[stage][group].dq[nth];
      } else {
        static_assert(QTile::kBytes == DoutTile::kBytes && QTile::kBytes == 16 * kSlabFloats);
        uint16_t* const tile = nth < 2 ? q[stage].values : dout[stage].values;
        return reinterpret_cast<float*>(tile) + (2 * group + nth % 2) * kSlabFloats;
      }
    }
  };
};

}  // namespace fae::sm90
