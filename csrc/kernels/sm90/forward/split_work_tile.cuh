// The work tile of the sm90 prefill and FP8 kernels. It may be one split of a tile's keys
// (schedule/split_kv.h), and in prefill its rows may interleave the heads of a group.
#pragma once

#include "common/attention/split_rows.cuh"
#include "kernels/sm90/forward/work_tile.cuh"

namespace fae::sm90 {

template <class Cfg>
struct SplitForwardWorkTile : ForwardWorkTile<Cfg> {
  using Base = ForwardWorkTile<Cfg>;
  using Base::first_rows, Base::kConsumers, Base::kLanes, Base::kv_head, Base::kv_tiles, Base::work;

  int partial;  // for SplitRows
  // Such a split takes one step like any other, so that no role needs a special case. Its result
  // counts for nothing.
  bool is_empty_split;
  float k_descale, v_descale;  // only with an e4m3 cache

  FAE_DEVICE void describe(InferenceParams const& params, SplitWorkTile const& fetched) {
    Base::describe(params, fetched);
    partial = SplitRows::partial_of(params.layout, fetched);
    is_empty_split = false;
    if (fetched.splits > 1) narrow_to_split(params, fetched);
    if constexpr (kWidensKv<Cfg>) {
      k_descale = params.k_descale.at(fetched.sequence.batch, kv_head, 0, params.error_word);
      v_descale = params.v_descale.at(fetched.sequence.batch, kv_head, 0, params.error_word);
    }
  }

  // Where one of a consumer's interleaved rows lies in q or out, or null past the sequence's end.
  FAE_DEVICE uint16_t* locate(TensorView const& tensor, Schedule const& schedule, int consumer,
                              int row) const {
    auto const [token, head] = schedule.query_in(first_rows[consumer] + row, work.head);
    auto const [batch, queries, keys] = work.sequence;
    return token < queries.len ? tensor.at(batch, queries.start + token, head) : nullptr;
  }

 private:
  FAE_DEVICE void narrow_to_split(InferenceParams const& params, SplitWorkTile const& fetched) {
    this->sync_lanes();
    Range const whole = kv_tiles.range();
    Range tiles = params.split_kv.tiles_of(Mask(params.window, fetched.sequence), fetched, whole);
    this->sync_lanes();
    is_empty_split = tiles.empty();
    if (tiles.empty()) tiles = {whole.begin, whole.begin + 1};
    kv_tiles = BandTiles(tiles);
#pragma unroll 1
    for (int consumer = lane_index() % kLanes; consumer < kConsumers; consumer += kLanes) {
      Range& keys = this->visible_keys[consumer];
      Range& full = this->full_tiles[consumer];
      Range& unmasked = this->unmasked_tiles[consumer];
      keys = keys.clamped({tiles.begin * Cfg::kTileKv, tiles.end * Cfg::kTileKv});
      full = full.clamped(tiles);
      unmasked = {max(unmasked.begin, tiles.begin), min(unmasked.end, tiles.end - 1)};
    }
  }
};

}  // namespace fae::sm90
