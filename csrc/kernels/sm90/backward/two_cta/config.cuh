// What the warps of a block share in the backward kernel for wide heads. kernel.cuh draws
// how they use it.
#pragma once

#include <array>

#include "kernels/sm90/backward/work_tile.cuh"
#include "kernels/sm90/store_rows.cuh"

namespace fae::sm90 {

template <class Row>
struct WideBlock {
  using Item = BackwardItem<Row>;
  static_assert(Row::kTileQ == kGroupRows && Row::kKStages == 1);
  static constexpr int kPerItem = kKeyHalves;  // blocks
  static constexpr int kMathWarps = 2 * kGroupWarps;
  static constexpr int kThreads = 3 * kGroupThreads;
  static constexpr int kDqCols = Row::kHeadDim / kKeyHalves;
  // The groups share the block's columns of dQ as evenly as wide panels of K allow.
  static constexpr int kValueDqCols = kDqCols / 64 * 32;
  static constexpr int kDoutStages = Row::kHeadDimV > 192 ? 1 : Row::kQStages;  // as room allows

  using QTile = Tile<Row::kTileQ, Row::kHeadDim>;
  using DoutTile = Tile<Row::kTileQ, Row::kHeadDimV>;
  using KTile = Tile<kGroupRows, Row::kHeadDim, panel_cols(kValueDqCols)>;
  using PeerKTile = Tile<kGroupRows, kDqCols>;
  using VTile = Tile<kGroupRows, Row::kHeadDimV>;
  using ScoreTile = Tile<kGroupRows, Row::kTileQ>;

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
    float values[16 * Row::kTileQ];
    StoreStage<4> stage;  // for dV, between items
  };

  struct Shared {
    KTile k;
    PeerKTile peer_k;  // the other block's keys, in this block's columns of dQ
    VTile v;
    QTile q[Row::kQStages];
    DoutTile dout[kDoutStages];
    ScoreTile dscores[2];
    ScoreTile peer_dscores[2];
    Weights weights[kGroupWarps];
    StoreStage<2> store_stages[kGroupWarps];  // for dK
    typename Item::Stats stats[Row::kQStages];
    Ring<1> k_ring;
    Ring<1> v_ring;
    Ring<Row::kQStages> q_ring;
    Ring<kDoutStages> dout_ring;
    Ring<1> weights_ring;
    Ring<2> dscores_ring;
    Ring<1> dq_done_ring;
    Ring<2> turn_ring;
    Ring<2> added_ring;
    ItemFeed<Item> feed;
    PairedDraws draws;

    FAE_DEVICE void init() {
      k_ring.init(2, kMathWarps);  // both tiles
      v_ring.init(1, kGroupWarps);
      q_ring.init(2, kMathWarps);  // Q, and the statistics
      dout_ring.init(1, kMathWarps);
      weights_ring.init(kGroupWarps, kGroupWarps);
      dscores_ring.init(kGroupWarps, 1);
      dq_done_ring.init(kGroupWarps, 1);
      turn_ring.init(1, 1);
      added_ring.init(kMathWarps, 1);
      draws.init();
      feed.init(kMathWarps + 3);  // and the helping warps but the first
    }
  };

  // Which half of an item's keys this block has, and which half of the columns of dQ.
  static FAE_DEVICE int half() { return blockIdx.x % kKeyHalves; }
  static FAE_DEVICE int first_key(int warp = 0) { return half() * kGroupRows + 16 * warp; }

  // A warp's rows of dK or dV go to the tensor, or to `parts` if the walk is split.
  template <int kCols, class Stage>
  static FAE_DEVICE void store_key_sum(BackwardParams const& params, Item const& item, int warp,
                                       Fragment<kCols> const& sum, float scale, Stage& stage,
                                       Rows const& tensor, Accumulator const& parts) {
    if (params.schedule.splits > 1) return item.store_part(sum, parts, first_key(warp));
    TileRows const rows = item.keys(first_key(warp));
    store_rows<Row::kDType>(sum, {scale, scale}, stage, tensor, rows.batch, rows.span, rows.head,
                            {rows.first_row, 0});
    __syncwarp();
  }
};

}  // namespace fae::sm90
