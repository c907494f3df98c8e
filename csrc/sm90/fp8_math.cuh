// An e4m3 math warpgroup: 64 query rows, from the scores to the output.
#pragma once

#include "sm90/forward_scores.cuh"
#include "sm90/fp8_block.cuh"
#include "sm90/fp8_softmax.cuh"
#include "sm90/fp8_transpose.cuh"
#include "sm90/wgmma.cuh"

namespace fae::sm90 {

template <class Row>
class Fp8Math {
  using Block = Fp8Block<Row>;
  using Turn = Turns<Block::kMathGroups>;
  using Scores = Fragment<Row::kTileKv>;
  using Piece = Fragment<Row::kPvCols>;  // of one tile's PV
  static constexpr int kPieces = Row::kHeadDimV / Row::kPvCols;

 public:
  // `warp` counts the math warps.
  FAE_DEVICE Fp8Math(InferenceParams const& params, typename Block::Maps const& maps,
                     typename Block::Shared& shared, int warp)
      : params_(params),
        maps_(maps),
        shared_(shared),
        warp_(warp),
        group_(div_down(warp, kGroupWarps)),
        items_(shared.feed) {}

  FAE_DEVICE void run() {
    if (group_ == Block::kMathGroups - 1) Turn::pass(group_);
    if (!start_item()) return;
    wait_for_qk_operands(Tiles::any);
    make_probs<Tiles::any>();
    ++steps_;
    while (true) {
      for (uint32_t const end = steps_ + uncut_tiles_ahead(); steps_ != end; ++steps_) {
        step<Tiles::uncut>();
      }
      bool const opens_item = steps_ == last_step_ + 1;
      if (opens_item && !start_item()) break;
      step<Tiles::any>();
      ++steps_;
      if (opens_item) store_previous_item();
    }
    add_pv([] {});
    store_previous_item();
  }

 private:
  // The main loop has no registers to spare, so it neither masks a tile nor opens an item.
  enum class Tiles { uncut, any };

  // Adds the PV of the tile before, and leaves this tile's P in `probs_`.
  template <Tiles kTiles>
  FAE_DEVICE void step() {
    if constexpr (kPieces == 1) {
      wait_for_qk_operands(kTiles);
      make_probs_beside_pv<kTiles>();
    } else {
      add_pv([&] { wait_for_qk_operands(kTiles); });
      compute_now(joined_.out());  // or the pieces outlive the start of QK, and O spills
      make_probs<kTiles>();
    }
  }

  template <Tiles kTiles>
  FAE_DEVICE void make_probs_beside_pv() {
    Scores scores;
    Piece pv;
    v_ring().wait_full();
    Turn::wait(group_);
    float const v_descale = descales_.values;
    start_qk(scores);
    start_pv(pv, 0);
    Turn::pass(group_);
    RowPair const weights = joined_.admit(tile_, v_descale);
    ScoreEdits<Row> const edits = prepare_edits(kTiles);
    finish_qk<1>(scores);
    start_softmax(scores, edits);
    // Finding the maximum and these few exponentials should outlast PV. Adding it and packing P
    // then fill the gaps between the other exponentials.
    constexpr int kBesidePv = Row::kHeadDimV / 16;
    tile_.exponentiate<0, kBesidePv>(scores);
    compute_now(__float_as_uint(tile_.sum()[0] + tile_.sum()[1]));
    finish_mmas<0>(pv);
    v_ring().release();
    joined_.add(pv, weights, 0);
    finish_softmax<kBesidePv>(scores);
  }

  template <Tiles kTiles>
  FAE_DEVICE void make_probs() {
    Scores scores;
    start_qk(scores);
    ScoreEdits<Row> const edits = prepare_edits(kTiles);
    finish_qk<0>(scores);
    Turn::wait(group_);
    start_softmax(scores, edits);
    finish_softmax<0>(scores);
    Turn::pass(group_);
  }

  // As many pieces are in flight as fit the registers of the scores. `meanwhile` runs beside the
  // last.
  template <class Meanwhile>
  FAE_DEVICE void add_pv(Meanwhile meanwhile) {
    constexpr int kInFlight = lesser(Scores::kSize / Piece::kSize, kPieces);
    Piece pieces[kInFlight];
    v_ring().wait_full();
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) start_pv(pieces[i], i);
    RowPair const weights = joined_.admit(tile_, descales_.values);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      Piece& piece = pieces[i % kInFlight];
      if (i + 1 < kPieces) {
        finish_mmas<kInFlight - 1>(piece);
      } else {
        meanwhile();
        finish_mmas<0>(piece);
        v_ring().release();
      }
      joined_.add(piece, weights, i * Row::kPvCols);
      if (i + kInFlight < kPieces) start_pv(piece, i + kInFlight);
    }
  }

  // The parts of a step.

  FAE_DEVICE void wait_for_qk_operands(Tiles tiles) const {
    if (tiles == Tiles::any) q_ring().wait_full();
    k_ring().wait_full();
    if (maps_.go_by_rows()) fence_async_proxy();  // cp.async is an ordinary write
  }

  FAE_DEVICE void start_qk(Scores& scores) {
    descales_ = shared_.descales[k_ring().stage()];
    auto const& q = shared_.q[group_][q_ring().stage()];
    auto const& k = shared_.k[k_ring().stage()];
    start_mmas<Fp8::e4m3>(Into::fresh, scores, q.template operand<Sum::over_cols, kGroupRows>(),
                          k.template operand<Sum::over_cols, Row::kTileKv>());
  }

  template <int kLater>
  FAE_DEVICE void finish_qk(Scores& scores) {
    finish_mmas<kLater>(scores);
    k_ring().release();
    if (steps_ == last_step_) q_ring().release();
  }

  FAE_DEVICE void start_pv(Piece& pv, int piece) {
    auto const& v = shared_.v[v_ring().stage()];
    start_mmas<Fp8::e4m3>(Into::fresh, pv, probs_,
                          v.template operand<Sum::over_cols, Row::kPvCols>(piece * Row::kPvCols));
  }

  FAE_DEVICE ScoreEdits<Row> prepare_edits(Tiles tiles) const {
    auto const& item = items_.current();
    bool const cut = tiles == Tiles::any && uniform(!item.uncut[group_].contains(kv_tile()));
    return {params_, item, int(warp_), kv_tile(), cut};
  }

  // A plain kernel leaves the descale to the exponent's FMA, unless it would upset the maximum.
  FAE_DEVICE void start_softmax(Scores& scores, ScoreEdits<Row> const& edits) {
    ScoreParams score = params_.score;
    float c = score.unit_log2;
    if constexpr (Row::kPath == Path::general) {
      score.prescale *= descales_.scores;
    } else {
      c *= descales_.scores;
      if (__builtin_expect(__any_sync(kWholeWarp, !(c > 0.f)), false)) {
        scores.scale_rows({c, c});
        c = 1.f;
      }
    }
    edits.apply(scores, score);
    tile_.start(scores, c);
  }

  template <int kDone>
  FAE_DEVICE void finish_softmax(Scores& scores) {
    tile_.exponentiate<kDone, Scores::kSize>(scores);
    probs_ = pack_in_key_order(scores);
    pin(probs_);
  }

  // An item's beginning and end.

  FAE_DEVICE bool start_item() {
    if (!items_.next()) return false;
    last_step_ = steps_ + uniform(items_.current().kv_tiles.size()) - 1;
    return true;
  }

  FAE_DEVICE int kv_tile() const { return items_.current().kv_tiles.begin + (last_step_ - steps_); }

  FAE_DEVICE int uncut_tiles_ahead() const {
    auto const& item = items_.current();
    Range const uncut = item.uncut[group_].clamped(item.kv_tiles);
    return uniform(uncut.contains(kv_tile()) ? kv_tile() + 1 - uncut.begin : 0);
  }

  FAE_DEVICE void store_previous_item() {
    Work const& work = items_.previous().work;
    int const row = work.tile * Row::kTileQ + 16 * warp_;
    RowPair const factor = joined_.finish(params_, work, row);
    store_rows<Row::kDType>(joined_.out(), factor, shared_.out[warp_], params_.out,
                            work.sequence.batch, work.sequence.q, work.head, {row, 0});
    items_.release_previous();
    joined_ = {};
  }

  // Cursors of their own would take six registers.
  FAE_DEVICE auto q_ring() const {
    return nth_use(shared_.q_ring[group_], items_.before_current());
  }
  FAE_DEVICE auto k_ring() const { return nth_use(shared_.k_ring, steps_); }
  FAE_DEVICE auto v_ring() const { return nth_use(shared_.v_ring, steps_ - 1); }

  InferenceParams const& params_;
  typename Block::Maps const& maps_;
  typename Block::Shared& shared_;
  unsigned const warp_;
  int const group_;
  ItemFollower<typename Block::Item> items_;
  uint32_t steps_ = 0;  // of the whole block so far
  uint32_t last_step_;  // of the current item

  // Of the newest tile, until the next step has added it.
  TileDescales descales_;
  TileSoftmax tile_;
  PackedFragment<Row::kTileKv / 2> probs_;

  JoinedTiles<Row::kHeadDimV> joined_;
};

}  // namespace fae::sm90
