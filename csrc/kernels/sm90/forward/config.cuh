// What the warps of a forward block share. kernel.cuh draws how they use it.
#pragma once

#include "common/pipeline/work_pipeline.cuh"
#include "kernels/sm90/forward/loads.cuh"
#include "kernels/sm90/forward/work_tile.cuh"

namespace fae::sm90 {

template <class Row>
struct ForwardBlock : ForwardRoles<Row> {
  using ForwardRoles<Row>::kMathGroups;
  using ForwardRoles<Row>::kMathWarps;
  static constexpr bool kReadsCache = Row::kPass == Pass::prefill;

  using QTile = Tile<kGroupRows, Row::kHeadDim>;
  using KTile = Tile<Row::kTileKv, Row::kHeadDim>;
  using VTile = Tile<Row::kTileKv, Row::kHeadDimV>;
  using OutTile = Tile<kGroupRows, Row::kHeadDimV>;

  struct Maps : InputMaps<QTile, KTile, VTile> {
    TileMap<OutTile> out;
  };

  using Item = ForwardItem<Row>;

  // With wide heads the groups share one tile for their outputs.
  static constexpr int kSpareBytes = kMaxSmemBytes - Row::kQStages * kMathGroups * QTile::kBytes -
                                     Row::kKStages * KTile::kBytes - Row::kVStages * VTile::kBytes;
  static constexpr int kOutTiles = kSpareBytes > OutTile::kBytes* kMathGroups ? kMathGroups : 1;

  struct Shared {
    QTile q[kMathGroups][Row::kQStages];
    KTile k[Row::kKStages];
    VTile v[Row::kVStages];
    OutTile out[kOutTiles];
    Ring<Row::kQStages> q_ring[kMathGroups];
    Ring<Row::kKStages> k_ring;
    Ring<Row::kVStages> v_ring;
    Ring<1> out_ring[kMathGroups];
    Barrier peer_has_room[greater(Row::kKStages, Row::kVStages)];  // see Pairing
    PairedDraws draws;
    Barrier item_nearly_loaded;  // from K's warp to the one that claims: a phase for each item
    ItemFeed<Item> feed;

    FAE_DEVICE void init() {
      for (int group = 0; group < kMathGroups; ++group) {
        q_ring[group].init(1, kGroupWarps);
        out_ring[group].init(kGroupWarps, 1);
      }
      k_ring.init(kReadsCache ? kCacheWriters : 1, kMathWarps);
      v_ring.init(kReadsCache ? kCacheWriters : 1, kMathWarps);
      for (Barrier& barrier : peer_has_room) barrier.init(1);
      draws.init();
      item_nearly_loaded.init(1);
      feed.init(kMathWarps + 3);  // and the warps for K, V and the output
    }
  };
};

}  // namespace fae::sm90
