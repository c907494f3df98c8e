// What the warps of a forward block share. forward.cuh draws how they use it.
#pragma once

#include "async/item_feed.cuh"
#include "common/inference_params.h"
#include "sm90/forward_item.cuh"
#include "sm90/store.cuh"

namespace fae::sm90 {

template <class Row>
struct ForwardBlock {
  static constexpr int kMathGroups = Row::kTileQ / kGroupRows;
  static constexpr int kMathWarps = kMathGroups * kGroupWarps;
  static constexpr int kThreads = (1 + kMathGroups) * kGroupThreads;
  static constexpr bool kReadsCache = Row::kPass == Pass::prefill;
  static constexpr int kCopyRegisters = kMathGroups == 3 ? 32 : kReadsCache ? 40 : 24;
  static constexpr int kMathRegisters = kMathGroups == 3 ? 160 : kReadsCache ? 232 : 240;

  using QTile = Tile<kGroupRows, Row::kHeadDim>;
  using KTile = Tile<Row::kTileKv, Row::kHeadDim>;
  using VTile = Tile<Row::kTileKv, Row::kHeadDimV>;

  using OutTile = Tile<kGroupRows, Row::kHeadDimV>;

  struct Maps {
    TileMap<QTile> q;
    TileMap<KTile> k;
    TileMap<VTile> v;
    TileMap<OutTile> out;
    int box_rows;  // of a cache's maps

    FAE_PORTABLE bool go_by_rows() const { return kReadsCache && box_rows == 0; }
  };

  using Item = ForwardItem<Row>;

  // Output leaves by TMA where it has room. With wide heads the math warps store it themselves.
  static constexpr int kSpareBytes = kMaxSmemBytes - kMathGroups * QTile::kBytes -
                                     Row::kKStages * KTile::kBytes - Row::kVStages * VTile::kBytes;
  static constexpr bool kStoresByTma = kSpareBytes > kMathGroups* OutTile::kBytes;
  using WarpStage = StoreStage<(kSpareBytes > kMathWarps * sizeof(StoreStage<4>) ? 4 : 2)>;

  struct Shared {
    QTile q[kMathGroups];
    KTile k[Row::kKStages];
    VTile v[Row::kVStages];
    std::conditional_t<kStoresByTma, OutTile[kMathGroups], WarpStage[kMathWarps]> out;
    Ring<1> q_ring[kMathGroups];
    Ring<Row::kKStages> k_ring;
    Ring<Row::kVStages> v_ring;
    Ring<1> out_ring[kMathGroups];
    // In a pair, block 0 loads K for both and block 1 loads V. Each hears here that the other has
    // room.
    Barrier peer_has_room[greater(Row::kKStages, Row::kVStages)];
    ItemFeed<Item> feed;

    FAE_DEVICE void init() {
      for (int group = 0; group < kMathGroups; ++group) {
        q_ring[group].init(1, kGroupWarps);
        out_ring[group].init(kGroupWarps, 1);
      }
      k_ring.init(kReadsCache ? 32 : 1, kMathWarps);  // each lane's cp.async arrives for itself
      v_ring.init(kReadsCache ? 32 : 1, kMathWarps);
      for (Barrier& barrier : peer_has_room) barrier.init(1);
      feed.init(kMathWarps + 2 + kStoresByTma);  // and the warps for Q, V and the output
    }
  };
};

}  // namespace fae::sm90
