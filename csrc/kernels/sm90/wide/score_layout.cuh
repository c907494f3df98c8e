// The wide kernel's layout for ScoreMod (common/attention/score_layout.cuh). Each row of a fragment
// may be another query and another head.
#pragma once

#include "common/attention/softmax.cuh"
#include "kernels/sm90/wide/work_tile.cuh"

namespace fae::sm90::wide {

// Follows a warp's rows through the KV tiles of one work tile, from the last to the first.
template <class Cfg>
class ScoreLayout {
  using Flags = FragmentFlags<kKeys>;
  using RowSoftmax = Softmax<Cfg::kDType>;

 public:
  using Scores = Fragment<kKeys>;

  FAE_DEVICE ScoreLayout(InferenceParams const& params, WorkInfo const& info, int warp)
      : list_(params, info), full_tiles_(uniform(info.full_tiles)) {
    Sequence const& sequence = info.work.sequence;
    Mask const mask(params.window, sequence);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int const row = TileCoord{info.first_row(warp), 0}.lane_row(half);
      auto const [token, head] = params.schedule.query_in(row, info.work.head);
      keys_[half] = mask.keys_of(token).clamped(info.keys);
      if constexpr (Cfg::kPath == Path::general) {
        positions_[half] = mask.position(token);
        slopes_[half] = alibi_slope_of(params.score, sequence.batch, head);
      }
    }
    if (list_) read_slots(info.kv_tiles.end - 1);
  }

  // Call this for each tile while its QK runs, so that the index arithmetic is hidden.
  FAE_DEVICE void go_to(int tile) {
    first_key_ = tile * kKeys;
    needs_mask_ = false;
    limit_slopes_ = RowSoftmax::template limit_slopes<kKeys>();
    if (list_) {
      find_listed_keys();
      read_slots(tile - 1);
    } else if (!full_tiles_.contains(tile)) {
      find_keys_in_window();
    }
  }

  FAE_DEVICE float alibi_slope(int i) const { return slopes_[half_of(i)]; }
  FAE_DEVICE float distance(int i) const {
    return float(positions_[half_of(i)] - lane_key()) + float(-col_of(i));
  }

  FAE_DEVICE bool needs_mask() const { return needs_mask_; }
  FAE_DEVICE void mask(Scores& scores) const { visible_.fill_others(scores, -kInfinity); }

  // For Softmax::update.
  FAE_DEVICE RowPair limit_slopes() const { return limit_slopes_; }

 private:
  FAE_DEVICE int lane_key() const { return first_key_ + fresh_lane_index() % 4 * 2; }

  FAE_DEVICE void find_keys_in_window() {
    auto const seen = [&](int half) {
      return keys_[half].shifted(-first_key_).clamped({0, kKeys});
    };
    needs_mask_ = true;
    visible_ = {{Flags::within(keys_[0].shifted(-lane_key())),
                 Flags::within(keys_[1].shifted(-lane_key()))}};
    limit_slopes_ = RowSoftmax::template limit_slopes<kKeys>(seen(0).size(), seen(1).size());
  }

  // In sparse attention each lane reads two of a tile's slots. They are chosen such that the two
  // ballots hold the FragmentFlags of a quad's four lanes, 16 bits each.
  FAE_DEVICE void read_slots(int tile) {
    unsigned const lane = fresh_lane_index(), bit = lane % 16;
    int const key = tile * kKeys + bit / 2 * 8 + lane / 16 * 2 + bit % 2;
    slots_[0] = list_[key];
    slots_[1] = list_[key + 4];
  }

  FAE_DEVICE void find_listed_keys() {
    uint32_t const low = __ballot_sync(kWholeWarp, slots_[0] != kNoSlot);
    uint32_t const high = __ballot_sync(kWholeWarp, slots_[1] != kNoSlot);
    unsigned const lane = fresh_lane_index();
    uint32_t const own = (lane & 2 ? high : low) >> lane % 2 * 16;
    int const seen = count_ones(low) + count_ones(high);
    needs_mask_ = seen < kKeys;
    visible_ = {{own, own}};
    limit_slopes_ = RowSoftmax::template limit_slopes<kKeys>(seen, seen);
  }

  SlotList const list_;
  Range const full_tiles_;
  // Of the lane's two rows.
  Range keys_[2];
  int positions_[2];
  RowPair slopes_;
  // Of the current tile.
  int first_key_;
  bool needs_mask_;
  Flags visible_ = {};
  RowPair limit_slopes_;
  int slots_[2] = {};  // of the next tile
};

}  // namespace fae::sm90::wide
