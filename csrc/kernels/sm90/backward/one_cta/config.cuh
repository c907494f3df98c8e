// What the warps of a backward block share. kernel.cuh draws how they use it.
#pragma once

#include <array>

#include "kernels/sm90/backward/one_cta/stats_mma.cuh"
#include "kernels/sm90/backward/work_tile.cuh"

namespace fae::sm90 {

template <class Row>
struct BackwardBlock {
  using Item = BackwardItem<Row>;
  static constexpr int kPerItem = 1;  // blocks
  static constexpr int kMathGroups = kKeyHalves;
  static constexpr int kMathWarps = kMathGroups * kGroupWarps;
  static constexpr int kThreads = (1 + kMathGroups) * kGroupThreads;

  // A general kernel changes S and dP before it subtracts their statistics.
  static constexpr bool kMmasSubtract = Row::kPath == Path::plain;
  using Stats = std::conditional_t<kMmasSubtract, StatsTile<Row::kTileQ>, typename Item::Stats>;
  // The copying warps spill with 24 registers, so they get more unless a math group needs them.
  static constexpr bool kMathIsTight = !kMmasSubtract && Row::kHeadDim > 96;
  static constexpr int kMathRegisters = kMathIsTight ? 240 : 232;
  static constexpr int kCopyRegisters = kMathIsTight ? 24 : 40;

  // With room for two tiles of K, an item's last dQ waits for the next item's first step, like any
  // other. The groups then never meet, which gains 2 to 4% on short calls at head size 64 (H200).
  static constexpr bool kDqCrossesItems = Row::kKStages > 1;

  // The groups divide a step's dQ by rows if it has 128, or else by columns.
  static constexpr bool kDqByRows = Row::kTileQ == kMathGroups * kGroupRows;
  static constexpr int kDqCols = kDqByRows ? Row::kHeadDim : Row::kHeadDim / kMathGroups;
  static FAE_DEVICE Corner dq_corner(int group) {
    return kDqByRows ? Corner{group * kGroupRows, 0} : Corner{0, group * kDqCols};
  }

  using QTile = Tile<Row::kTileQ, Row::kHeadDim>;
  using DoutTile = Tile<Row::kTileQ, Row::kHeadDimV>;
  using KTile = Tile<Row::kTileKv, Row::kHeadDim, panel_cols(kDqCols)>;
  using VTile = Tile<Row::kTileKv, Row::kHeadDimV>;
  using ScoreTile = Tile<Row::kTileKv, Row::kTileQ>;
  static_assert(Row::kHeadDim == Row::kHeadDimV);
  using KeySumTile = Tile<kGroupRows, Row::kHeadDim>;
  using DqTile = Tile<Accumulator::kSlabRows, kDqCols>;

  struct Maps {
    TileMap<QTile> q;
    TileMap<DoutTile> dout;
    TileMap<KTile> k;
    TileMap<VTile> v;
    TileMap<DqTile> dq;
    TileMap<KeySumTile> dk;
    TileMap<KeySumTile> dv;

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
  static constexpr int kKeySumsPerOutbox = kGroupWarps * sizeof(Slab) / sizeof(KeySumTile);
  union Outbox {
    Slab dq[kGroupWarps];
    KeySumTile key_sums[kKeySumsPerOutbox];
  };

  // How both sides pass dK and dV: in one stage of the outbox if they fit. `open` returns the next.
  template <class Open, class PassDk, class PassDv, class Close>
  static FAE_DEVICE void pass_key_sums(Open open, PassDk pass_dk, PassDv pass_dv, Close close) {
    auto* outbox = &open();
    pass_dk(outbox->key_sums[0]);
    if constexpr (kKeySumsPerOutbox == 1) {
      close();
      outbox = &open();
    }
    pass_dv(outbox->key_sums[kKeySumsPerOutbox - 1]);
    close();
  }

  static constexpr int kAddedStages = 4;

  struct Shared {
    // First, because memcheck takes an MMA to read twice the size of a StatsTile.
    Stats stats[Row::kQStages];
    Ring<Row::kKStages> k_ring;
    Ring<1> v_ring;
    Ring<Row::kQStages> q_ring;
    Ring<Row::kOutStages> out_ring[kMathGroups];
    // Full when a stage of the outbox holds the other key tiles' sum of dQ.
    Ring<Row::kOutStages> sum_ring[kMathGroups];
    Ring<kAddedStages> added_ring;
    ItemFeed<Item> feed;
    KTile k[Row::kKStages];
    VTile v;
    QTile q[Row::kQStages];
    DoutTile dout[Row::kQStages];
    ScoreTile dscores[2];  // of this step and of the one before
    Outbox outbox[Row::kOutStages][kMathGroups];

    FAE_DEVICE void init() {
      k_ring.init(1, kMathWarps);
      v_ring.init(1, kMathWarps);
      q_ring.init(3, kMathWarps);  // Q, dO and the statistics
      for (int group = 0; group < kMathGroups; ++group) {
        out_ring[group].init(kGroupWarps, 1);
        sum_ring[group].init(1, 1);
      }
      added_ring.init(kMathGroups, 1);
      feed.init(kMathWarps + 1 + kMathGroups);  // and the ending warp and the outbox warps
    }
  };
};

}  // namespace fae::sm90
