// A consumer's place among the steps of a work tile, and the kind of each step (consumer.cuh).
// BandSteps serves a window, and ListedSteps a TileList. Both have:
//
//   index()             counts down, by one for each step
//   tile()              the step's KV tile
//   count_down()        moves to the next step
//   look_ahead()        finds the step after it. Each step calls this once, while its MMAs run.
//   may_run_unmasked()  whether unmasked steps may follow this step
//   last_unmasked()     the lowest index that they may have
//   next_is_unmasked()  whether one more does follow
#pragma once

#include "kernels/sm90/forward/work_tile.cuh"

namespace fae::sm90 {

template <class Cfg>
class BandSteps {
  static constexpr int kKeys = Cfg::kTileKv;

 public:
  FAE_DEVICE void start(ForwardWorkTile<Cfg> const& item, int consumer) {
    last_tile_ = uniform(item.kv_tiles.range().begin);
    tile_ = uniform(item.kv_tiles.range().end) - 1;
    visible_keys_ = {uniform(item.visible_keys[consumer].begin),
                     uniform(item.visible_keys[consumer].end)};
    unmasked_tiles_ = {uniform(item.unmasked_tiles[consumer].begin),
                       uniform(item.unmasked_tiles[consumer].end)};
  }

  FAE_DEVICE int index() const { return tile_; }
  FAE_DEVICE int tile() const { return tile_; }
  FAE_DEVICE bool is_last() const { return tile_ == last_tile_; }
  FAE_DEVICE void count_down(int) { --tile_; }
  FAE_DEVICE void look_ahead() {}

  FAE_DEVICE bool sees_tile() const {
    Range const seen = visible_keys_.shifted(-tile_ * kKeys);
    return seen.end > 0 && seen.begin < kKeys;
  }
  FAE_DEVICE bool masks_first_step() const { return true; }
  FAE_DEVICE bool may_see_second_half() const {
    return visible_keys_.end > tile_ * kKeys + kKeys / 2;
  }

  // A function that gives the first key of the tile that may need the mask. This reads shared
  // memory, so the result is asked for later.
  FAE_DEVICE auto mask_begin(ForwardWorkTile<Cfg> const& item, int consumer) const {
    Range const common_keys = item.common_keys[consumer].shifted(-tile_ * kKeys);
    return [=] { return uniform(common_keys.begin > 0 ? 0 : common_keys.end); };
  }

  FAE_DEVICE bool may_run_unmasked(bool) const { return tile_ <= unmasked_tiles_.end; }
  FAE_DEVICE int last_unmasked() const { return unmasked_tiles_.begin; }
  FAE_DEVICE bool next_is_unmasked(int last_index, int) const { return tile_ > last_index; }

 private:
  int tile_ = 0;
  int last_tile_;
  Range visible_keys_;
  Range unmasked_tiles_;
};

// Moves a word that is the same in all lanes to a uniform register. The main loop has no other
// register to spare for a TileCursor.
struct ToUniform {
  FAE_DEVICE uint32_t operator()(uint32_t word) const { return uniform_by_reduction(word); }
};

FAE_DEVICE void advance_uniform(TileCursor& cursor) {
  if_rarely(cursor.pop(), [&] { cursor.load_group(ToUniform{}); });
}

template <class Cfg>
class ListedSteps {
 public:
  FAE_DEVICE void start(ListedWorkTile<Cfg> const& item, int consumer) {
    index_ = uniform(item.steps);
    cursor_ = item.cursor.with(ToUniform{});
    count_down(consumer);
  }

  FAE_DEVICE int index() const { return index_; }
  FAE_DEVICE int tile() const { return tile_; }
  FAE_DEVICE bool is_last() const { return index_ == 0; }
  FAE_DEVICE void count_down(int consumer) {
    TileStep const step = cursor_.peek();
    --index_;
    tile_ = step.tile;
    is_seen_ = step.is_seen_by(ListedWorkTile<Cfg>::half_of(consumer));
    is_partial_ = step.is_partial;
  }
  FAE_DEVICE void look_ahead() { advance_uniform(cursor_); }

  FAE_DEVICE bool sees_tile() const { return is_seen_; }
  // A full tile must set its rows' limits as it does in a masked step, or the bits would depend on
  // which work tile a CTA happens to get first.
  FAE_DEVICE bool masks_first_step() const { return is_partial_ || !is_seen_; }
  FAE_DEVICE bool may_see_second_half() const { return true; }
  FAE_DEVICE auto mask_begin(ListedWorkTile<Cfg> const&, int) const {
    return [begin = is_partial_ ? 0 : Cfg::kTileKv] { return begin; };
  }

  // An unmasked step multiplies the P of the step before by V, without asking if there is one.
  FAE_DEVICE bool may_run_unmasked(bool has_probs) const { return has_probs; }
  FAE_DEVICE int last_unmasked() const { return 0; }
  FAE_DEVICE bool next_is_unmasked(int last_index, int consumer) const {
    return (index_ > last_index) & cursor_.is_full_for(ListedWorkTile<Cfg>::half_of(consumer));
  }

 private:
  TileCursor cursor_;
  int index_ = 0;
  int tile_;
  bool is_seen_;
  bool is_partial_;
};

template <class Cfg>
using StepsOf = std::conditional_t<Cfg::kListsTiles, ListedSteps<Cfg>, BandSteps<Cfg>>;

}  // namespace fae::sm90
