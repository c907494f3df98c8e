// What the warps of a backward block share. backward.cuh draws how they use it.
#pragma once

#include "common/backward_walk.h"
#include "common/softmax_gradient.cuh"
#include "sm90/item_feed.cuh"
#include "sm90/store.cuh"
#include "sm90/tma.cuh"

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

  struct Loaders {
    TileLoader<QTile> q;
    TileLoader<DoutTile> dout;
    TileLoader<KTile> k;
    TileLoader<VTile> v;
  };

  struct Item {
    Work work;
    BackwardWalk walk;
    Range uncut[kMathGroups];  // the query tiles that a group need not mask

    FAE_DEVICE void describe(BackwardParams const& params, Work const& claimed) {
      work = claimed;
      Mask const mask(params.window, claimed.sequence);
      walk = BackwardWalk(mask, claimed, params.geometry.group, params.schedule.splits, Row::kTileQ,
                          Row::kTileKv);
#pragma unroll 1
      for (int group = 0; group < kMathGroups; ++group) {
        int const first_key = claimed.tile * Row::kTileKv + ScoreShare::of_group(group).row;
        uncut[group] = mask.query_tiles(first_key, kGroupRows, Row::kTileQ).uncut;
      }
    }
  };

  // A warp's 16 rows of dQ, as they are added to the Accumulator.
  static constexpr int kSlabFloats = Accumulator::kSlabRows * DqShare::kCols;
  // At head size 256 they have no room of their own, and overwrite the step's Q and dO.
  static constexpr bool kDqOverwrites = Row::kHeadDim == 256;
  static constexpr int kDqStages = kDqOverwrites ? Row::kQStages : 1;
  static constexpr int kScoreStages =
      2;  // one group may write the next while the other still reads

  struct Shared {
    KTile k[Row::kKStages];
    VTile v[Row::kVStages];
    QTile q[Row::kQStages];
    DoutTile dout[Row::kQStages];
    ScoreTile scores[kScoreStages][kOwnKeys ? 1 : 2];  // dS, and P if it is exchanged
    alignas(16) float dq[kDqOverwrites ? 1 : kMathWarps * kSlabFloats];
    RowStats<Row::kTileQ> stats[Row::kQStages];
    Ring<Row::kKStages> k_ring;
    Ring<Row::kVStages> v_ring;
    Ring<Row::kQStages> q_ring;
    Ring<kDqStages> dq_ring[kMathGroups];
    ItemFeed<Item> feed;

    FAE_DEVICE void init() {
      k_ring.init(1, kMathWarps);
      v_ring.init(1, kMathWarps);
      q_ring.init(3, kDqOverwrites ? kMathGroups : kMathWarps);  // Q, dO and the statistics
      for (int group = 0; group < kMathGroups; ++group) dq_ring[group].init(kGroupWarps, 1);
      feed.init(kMathWarps + 1 + kMathGroups);  // and the warps for K and V and for dQ
    }

    FAE_DEVICE float* dq_slab(int warp, int stage) {
      if constexpr (kDqOverwrites) {
        // Only over the columns that the warp's own group read last.
        int const offset = QTile::offset(0, DkShare::of_warp(warp).col);
        uint16_t* const half = (warp & 2 ? dout[stage].values : q[stage].values) + offset;
        return reinterpret_cast<float*>(half) + (warp & 1) * kSlabFloats;
      } else {
        return dq + warp * kSlabFloats;
      }
    }
  };
};

}  // namespace fae::sm90
