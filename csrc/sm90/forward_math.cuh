// A forward math warpgroup: 64 query rows, from the scores to the output.
//
// A step lasts as long as its chain of instructions, in which a branch or a barrier counts as
// dozens. And the instruction cache holds about 2,000, for all roles: with a body for each width of
// step, the warps waited for it a fifth of the time (H200). So the steps have few bodies.
#pragma once

#include "common/softmax.cuh"
#include "sm90/forward_products.cuh"
#include "sm90/forward_scores.cuh"

namespace fae::sm90 {

template <class Row>
class ForwardMath {
  using Block = ForwardBlock<Row>;
  using Probs = typename ForwardProducts<Row>::Probs;
  using Scores = Fragment<Row::kTileKv>;
  using RowSoftmax = Softmax<Row::kDType>;
  static constexpr DType kDType = Row::kDType;
  static constexpr int kKeys = Row::kTileKv;
  // A careful step has two halves, and skips the second if the group sees none of its keys.
  static constexpr int kFirstKeys = kKeys / 2;

 public:
  // `warp` counts the math warps.
  FAE_DEVICE ForwardMath(ForwardParams const& params, typename Block::Shared& shared, int warp,
                         bool keys_need_fence)
      : params_(params),
        shared_(shared),
        warp_(warp),
        group_(div_down(warp, kGroupWarps)),
        items_(shared.feed),
        out_ring_(shared.out_ring[group_], /*lap=*/group_ >= Block::kOutTiles),
        products_(shared, group_, keys_need_fence) {}

  FAE_DEVICE void run() {
    if (!start_item()) return;
    opening_step();
    while (true) {
      steady_steps();
      bool const opens_item = kv_tile_-- == first_kv_tile_;
      if (opens_item && !start_item()) break;
      bool const is_wide = seen_.end > kv_tile_ * kKeys + kFirstKeys;
      RowPair const out_factor =
          sees_tile() ? careful_step(opens_item, is_wide) : idle_step(opens_item);
      if (opens_item) store_previous_item(out_factor);
    }
    products_.start_last_pv();
    RowPair const out_factor = close_previous_item();
    products_.finish_pv();
    store_previous_item(out_factor);
  }

 private:
  // The steps. Each ends with P in `products_`, for the next one to multiply by V. One that
  // opens an item has the last PV of the item before, closes that item, and returns its factors.

  // The block's very first has no PV to start.
  FAE_DEVICE void opening_step() {
    Scores scores;
    products_.take_first_turn(scores);
    finish_step_alone(scores, /*cut=*/true);
    // As after an idle step, or NaN in V would reach other rows in a block's first item.
    products_.has_probs = sees_tile();
  }

  // For a tile of which the group sees nothing.
  FAE_DEVICE RowPair idle_step(bool opens_item) {
    products_.take_turn_without_qk();
    release_keys();
    RowPair const out_factor = opens_item ? close_previous_item() : RowPair{};
    products_.finish_pv();
    products_.has_probs = uniform(false);
    return out_factor;
  }

  // Masks if need be, and finds the maximum.
  FAE_DEVICE RowPair careful_step(bool opens_item, bool is_wide) {
    WarpRows const rows = items_.current().rows_of(warp_);
    Range const seen_by_all = items_.current().keys_of_all[group_].shifted(-kv_tile_ * kKeys);
    Scores scores;
    products_.template take_turn<Probs::maybe>(scores);
    int const uncut_keys = uniform(seen_by_all.begin > 0 ? 0 : seen_by_all.end);
    ScoreEdits<Row> const edits(params_, rows, kv_tile_, uncut_keys < kKeys);
    RowPair const out_factor = opens_item ? close_previous_item() : RowPair{};
    finish_mmas<1>(scores);
    release_keys();

    edits.change(scores, params_.score);
    RowPair highest;
    search<0, kFirstKeys>(scores, edits, uncut_keys, highest);
    if (is_wide) search<kFirstKeys, kKeys>(scores, edits, uncut_keys, highest);
    auto const move = softmax_.move_references(scores, highest, params_.score);
    products_.finish_pv();

    RowPair sums;
    make_probs<0, kFirstKeys>(scores, move.offset, sums);
    if (is_wide) {
      make_probs<kFirstKeys, kKeys>(scores, move.offset, sums);
    } else {
      clear_later_probs();
    }
    softmax_.accept(sums, move.factor);
    if (!opens_item) rescale(products_.out, move.factor);
    edits.drop(products_.probs);
    products_.has_probs = true;
    return out_factor;
  }

  FAE_DEVICE void steady_steps() {
    while (steady_.contains(kv_tile_ - 1)) {
      bool in_range;
      do {
        --kv_tile_;
        in_range = steady_step();
      } while (in_range & (kv_tile_ > steady_.begin));
      if (__builtin_expect(in_range, true)) return;
      Scores scores;
      products_.start_qk(scores);
      rescale(products_.out, finish_step_alone(scores, /*cut=*/false));
    }
  }

  // No mask, no maximum and no rescaling. If the result is out of range, this fails and keeps K.
  FAE_DEVICE bool steady_step() {
    Scores scores;
    products_.template take_turn<Probs::some>(scores);
    ScoreEdits<Row> const edits(params_, items_.current(), warp_, kv_tile_, false);
    finish_mmas<1>(scores);
    RowPair const sums = attempt_softmax(scores, edits);
    // A wgmma takes the whole group, so its warps must agree.
    bool const in_range = group_barrier().all(RowSoftmax::in_range(sums));
    softmax_.accept({in_range ? sums[0] : 0.f, in_range ? sums[1] : 0.f});
    release_keys(in_range);
    edits.drop(products_.probs);
    return in_range;
  }

  // The parts of a step.

  FAE_DEVICE bool sees_tile() const {
    Range const seen = seen_.shifted(-kv_tile_ * kKeys);
    return seen.end > 0 && seen.begin < kKeys;
  }

  // For a QK without a PV beside it. Returns the factors for the output so far.
  FAE_DEVICE RowPair finish_step_alone(Scores& scores, bool cut) {
    ScoreEdits<Row> const edits(params_, items_.current(), warp_, kv_tile_, cut);
    finish_mmas<0>(scores);
    release_keys();
    edits.apply(scores);
    RowPair const factor = softmax_.update(scores, params_.score);
    products_.probs = pack<kDType>(scores);
    edits.drop(products_.probs);
    return factor;
  }

  FAE_DEVICE void release_keys(bool is_final = true) {
    products_.release_keys(kv_tile_ == first_kv_tile_, is_final);
  }

  // These two take keys kBegin to kEnd of the tile.
  template <int kBegin, int kEnd>
  static FAE_DEVICE void search(Scores& scores, ScoreEdits<Row> const& edits, int uncut_keys,
                                RowPair& highest) {
    if (uncut_keys < kEnd) edits.template mask<kBegin, kEnd>(scores);
    find_highest<kBegin / 2, kEnd / 2>(scores, highest);
  }

  template <int kBegin, int kEnd>
  FAE_DEVICE void make_probs(Scores& scores, RowPair offset, RowPair& sums) {
    exponentiate<kBegin / 2, kEnd / 2>(scores, params_.score.unit_log2, offset, sums);
    auto const packed = pack<kDType>(scores);
#pragma unroll
    for (int i = kBegin / 4; i < kEnd / 4; ++i) products_.probs.v[i] = packed.v[i];
  }

  // The compiler would put plain zeros between the next MMAs, which serialises them.
  FAE_DEVICE void clear_later_probs() {
#pragma unroll
    for (int i = kFirstKeys / 4; i < kKeys / 4; ++i) {
      asm volatile("mov.b32 %0, 0;" : "=r"(products_.probs.v[i]));
    }
  }

  // Also finishes PV, and leaves the attempt's P in `products_`.
  FAE_DEVICE RowPair attempt_softmax(Scores& scores, ScoreEdits<Row> const& edits) {
    if (edits.is_only_a_cap()) {
      // With no branch between tanh and exp, all else runs in the shadow of the unit that does
      // both. That gains 5%; moving some exponentials to a polynomial gains nothing (H200).
      edits.apply_cap(scores);
      RowPair const sums = exponentiate_beside_pv<Scores::kSize / 4>(scores);
      asm volatile("// keeps the compiler from merging the two branches' ends");
      return sums;
    }
    edits.apply(scores);
    // PV takes about as long as this many exponentials.
    constexpr int kBesidePv = Scores::kSize * Row::kHeadDimV / 224 / 4 * 4;
    return exponentiate_beside_pv<lesser(kBesidePv, Scores::kSize)>(scores);
  }

  // Once PV has ended, packing P fills the gaps between the remaining exponentials. Waiting for it
  // before the first one costs 7% at head size 128 (H200).
  template <int kBesidePv>
  FAE_DEVICE RowPair exponentiate_beside_pv(Scores& scores) {
    RowPair const sums =
        softmax_.template attempt<kBesidePv>(scores, params_.score, [&](RowPair so_far) {
          compute_now(__float_as_uint(so_far[0] + so_far[1]));
          products_.finish_pv();
        });
    products_.probs = pack<kDType>(scores);
    pin(products_.probs);
    return sums;
  }

  FAE_DEVICE NamedBarrier group_barrier() const {
    return {1 + Block::kMathGroups + group_, kGroupThreads};
  }

  // An item's beginning and end.

  FAE_DEVICE bool start_item() {
    if (!items_.next()) return false;
    auto const& item = items_.current();
    first_kv_tile_ = uniform(item.kv_tiles.begin);
    kv_tile_ = uniform(item.kv_tiles.end) - 1;
    seen_ = {uniform(item.keys_of_any[group_].begin), uniform(item.keys_of_any[group_].end)};
    steady_ = {uniform(item.steady[group_].begin), uniform(item.steady[group_].end)};
    products_.take_queries(row_in_group());
    return true;
  }

  // Returns the factors that turn its O into the output.
  FAE_DEVICE RowPair close_previous_item() {
    WarpRows const rows = items_.previous().rows_of(warp_);
    RowPair const factor = softmax_.finish(params_, rows.work, rows.first_row);
    softmax_ = {};
    return factor;
  }

  FAE_DEVICE void store_previous_item(RowPair factor) {
    out_ring_.wait_empty();
    shared_.out[group_ % Block::kOutTiles].write(pack<kDType>(products_.out, factor),
                                                 row_in_group(), 0);
    out_ring_.publish();
    items_.release_previous();
    products_.forget_out();
  }

  FAE_DEVICE int row_in_group() const { return warp_ % kGroupWarps * 16; }

  ForwardParams const& params_;
  typename Block::Shared& shared_;
  unsigned const warp_;
  int const group_;
  ItemFollower<typename Block::Item> items_;
  Cursor<1> out_ring_;
  ForwardProducts<Row> products_;

  int kv_tile_;
  int first_kv_tile_;
  Range seen_;    // keys
  Range steady_;  // tiles
  RowSoftmax softmax_;
};

}  // namespace fae::sm90
