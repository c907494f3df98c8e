// What the warps of an e4m3 block share. kernel.cuh draws how they use it.
#pragma once

#include "common/pipeline/work_pipeline.cuh"
#include "kernels/sm90/forward/fp8/work_tile.cuh"
#include "kernels/sm90/forward/loads.cuh"

namespace fae::sm90 {

template <class Row>
struct Fp8Block : ForwardRoles<Row> {
  static_assert(FAE_FP8_BLOCK % kGroupRows == 0 && Row::kTileKv == FAE_FP8_BLOCK);

  using ForwardRoles<Row>::kMathGroups;
  using ForwardRoles<Row>::kMathWarps;
  static constexpr int kTransposingWarps = 2;

  // Their columns are 16-bit words.
  using QTile = Tile<kGroupRows, Row::kHeadDim / 2>;
  using KTile = Tile<Row::kTileKv, Row::kHeadDim / 2>;
  using RawTile = Tile<Row::kTileKv, Row::kHeadDimV / 2>;
  using VTile = Tile<Row::kHeadDimV, Row::kTileKv / 2>;

  // With slots, V is transposed in strips of channels. That leaves room for strips of the output.
  static constexpr int kStrips = Row::kHeadDimV / Row::kStripCols;
  using OutStrip = Tile<kGroupRows, Row::kStripCols>;
  using RawStrip = Tile<Row::kTileKv, Row::kStripCols / 2>;
  using VStrip = Tile<Row::kStripCols, Row::kTileKv / 2>;

  struct Maps : InputMaps<QTile, KTile, RawTile> {
    // Only with slots.
    TileMap<RawStrip> v_strips;
    TileMap<VStrip> slot_strips;
    TileMap<VTile> slot_tiles;
    TileMap<OutStrip> out;
  };

  using Item = ForwardItem<Row>;

  struct Shared {
    QTile q[kMathGroups][Row::kQStages];
    KTile k[Row::kKStages];
    union {
      RawTile raw[Row::kRawStages];
      struct {
        RawStrip raw;
        VStrip transposed;
        OutStrip out[kStrips];
      } strips;  // with slots
    };
    VTile v[Row::kVStages];
    TileDescales descales[Row::kKStages][kMathGroups];
    Ring<Row::kQStages> q_ring[kMathGroups];
    Ring<Row::kKStages> k_ring;
    Ring<Row::kRawStages> raw_ring;
    Ring<Row::kVStages> v_ring;
    Ring<kStrips> out_ring[kMathGroups];
    Barrier peer_has_room[greater(Row::kKStages,
                                  greater(Row::kRawStages, Row::kVStages))];  // see Pairing
    PairedDraws draws;
    ItemFeed<Item> feed;

    FAE_DEVICE void init(bool is_cache, bool uses_slots) {
      int const copies = is_cache ? kCacheWriters : 1;
      for (auto& ring : q_ring) ring.init(1, kGroupWarps);
      for (auto& ring : out_ring) ring.init(kGroupWarps, 1);
      k_ring.init(copies + 1, kMathWarps);  // and the descales
      raw_ring.init(copies, kTransposingWarps);
      v_ring.init(uses_slots ? 1 : kTransposingWarps, kMathWarps);
      for (Barrier& barrier : peer_has_room) barrier.init(1);
      draws.init();
      feed.init(kMathWarps + (uses_slots ? 2 : 3));  // and the copying warps that follow it
    }
  };
};

}  // namespace fae::sm90
