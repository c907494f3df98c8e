// An e4m3 math warpgroup: 64 query rows, from the scores to the output.
#pragma once

#include "kernels/sm90/forward/fp8/config.cuh"
#include "kernels/sm90/forward/fp8/softmax.cuh"
#include "kernels/sm90/forward/fp8/transpose_v.cuh"
#include "kernels/sm90/forward/scores.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace fae::sm90 {

template <class Row>
class Fp8Math {
  using Block = Fp8Block<Row>;
  using Scores = Fragment<Row::kTileKv>;
  using Probs = PackedFragment<Row::kTileKv / 2>;
  using Out = Fragment<Row::kHeadDimV>;
  using Softmax = TileSoftmax<Row::kHeadDimV>;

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
    if (group_ == Block::kMathGroups - 1) pass_turn();
    // With the wait at the loop's head, ptxas would take all of it for divergent.
    if (!items_.next()) return;
    do {
      Softmax softmax;
      walk_keys(softmax);
      store(softmax);
      items_.release_current();
    } while (items_.next());
  }

 private:
  // A single buffer must come free with the item's last QK.
  static constexpr bool kFreesQEarly = Row::kQStages == 1;

  // An inner tile needs no mask and no fence, and does not free Q.
  enum class Tiles { inner, any };

  // The item's tiles, those that this group sees, and the inner ones among them.
  struct Walk {
    Range all, seen, inner;
  };

  FAE_DEVICE Walk plan_walk() const {
    auto const& item = items_.current();
    Range const keys = item.keys_of_any[group_];
    Range const seen = {div_down(keys.begin, Row::kTileKv), div_up(keys.end, Row::kTileKv)};
    Range inner = maps_.go_by_rows() ? Range{} : item.uncut[group_];
    if constexpr (kFreesQEarly) inner.begin = greater(inner.begin, seen.begin + 1);
    auto const in_all_lanes = [](Range r) { return Range{uniform(r.begin), uniform(r.end)}; };
    return {in_all_lanes(item.kv_tiles), in_all_lanes(seen), in_all_lanes(inner)};
  }

  FAE_DEVICE void walk_keys(Softmax& softmax) {
    auto const [all, seen, inner] = plan_walk();
    q_ring().wait_full();
    for (int tile = all.end - 1; tile >= all.begin; --tile, ++steps_) {
      if (inner.contains(tile)) {
        for (; tile >= inner.begin; --tile, ++steps_) step<Tiles::inner>(softmax, tile, false);
        if (tile < all.begin) break;
      }
      if (seen.contains(tile)) {
        step<Tiles::any>(softmax, tile, kFreesQEarly && tile == seen.begin);
      } else {
        skip_step();
      }
    }
    if (!kFreesQEarly || seen.empty()) q_ring().release();
  }

  template <Tiles kTiles>
  FAE_DEVICE void step(Softmax& softmax, int tile, bool frees_q) {
    TileDescales const descales = shared_.descales[k_ring().wait_full()][group_];
    // cp.async is an ordinary write.
    if (kTiles == Tiles::any && maps_.go_by_rows()) fence_async_proxy();
    Scores scores;
    start_qk(scores);
    auto const& item = items_.current();
    bool const cut = kTiles == Tiles::any && uniform(!item.uncut[group_].contains(tile));
    ScoreEdits<Row> const edits(params_, item, int(warp_), tile, cut);
    finish_mmas<0>(scores);
    k_ring().release();
    if (frees_q) q_ring().release();

    wait_turn();
    float const c = edit<kTiles>(scores, edits, descales.scores);
    TileScale const scale = softmax.admit(scores, c, descales.values);
    RowPair const weights = softmax.exponentiate(scores, scale);
    Probs probs = pack_in_key_order(scores);
    if constexpr (kTiles == Tiles::any) softmax.sum_now();
    add_pv(softmax, probs, weights);
  }

  // For a tile that only other groups see.
  FAE_DEVICE void skip_step() {
    k_ring().wait_full();
    k_ring().release();
    wait_turn();
    pass_turn();
    v_ring().wait_full();
    v_ring().release();
  }

  FAE_DEVICE void start_qk(Scores& scores) {
    auto const& q = shared_.q[group_][q_ring().stage()];
    auto const& k = shared_.k[k_ring().stage()];
    start_mmas<Fp8::e4m3>(Into::fresh, scores, q.template operand<Sum::over_cols, kGroupRows>(),
                          k.template operand<Sum::over_cols, Row::kTileKv>());
  }

  // Returns the factor that takes the edited scores to powers of two. A plain kernel leaves the
  // descale to it.
  template <Tiles kTiles>
  FAE_DEVICE float edit(Scores& scores, ScoreEdits<Row> const& edits, float descale) const {
    ScoreParams score = params_.score;
    float c = score.unit_log2;
    if constexpr (Row::kPath == Path::general) {
      if (score.capped && params_.score_offsets) add_offsets(scores, descale);
      score.prescale *= descale;
    } else {
      c *= descale;
      if constexpr (kTiles == Tiles::any) make_positive(c, scores);
    }
    edits.apply(scores, score);
    return c;
  }

  // Only a softcap needs the offsets in the scores. Without one they concern the sink alone.
  FAE_DEVICE RowPair score_offsets() const {
    Work const& work = items_.current().work;
    return {params_.score_offset(work.sequence, work.head, query_of(work, 0)),
            params_.score_offset(work.sequence, work.head, query_of(work, 1))};
  }

  FAE_DEVICE void add_offsets(Scores& scores, float& descale) const {
    RowPair const offsets = score_offsets();
    if (__all_sync(kWholeWarp, offsets[0] == 0.f && offsets[1] == 0.f)) return;
    scores.scale_and_add(descale, offsets);
    descale = 1.f;
  }

  FAE_DEVICE RowPair sinks() const {
    float const sink = params_.sinks(items_.current().work.head);
    RowPair const left_out = params_.score.capped ? RowPair{0.f, 0.f} : score_offsets();
    return {fmaf(-params_.score.scale, left_out[0], sink),
            fmaf(-params_.score.scale, left_out[1], sink)};
  }

  FAE_DEVICE int query_of(Work const& work, int half) const {
    return Corner{int(work.tile * Row::kTileQ + 16 * warp_), 0}.lane_row(half);
  }

  // As many pieces are in flight as fit the registers of the scores.
  FAE_DEVICE void add_pv(Softmax& softmax, Probs& probs, RowPair weights) {
    using Piece = Fragment<Row::kPvCols>;
    constexpr int kPieces = Row::kHeadDimV / Row::kPvCols;
    constexpr int kInFlight = lesser(Scores::kSize / Piece::kSize, kPieces);
    Piece pieces[kInFlight];
    auto const& v = shared_.v[v_ring().wait_full()];
    auto const start = [&](int i) {
      start_mmas<Fp8::e4m3>(Into::fresh, pieces[i % kInFlight], probs,
                            v.template operand<Sum::over_cols, Row::kPvCols>(i * Row::kPvCols));
    };
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) start(i);
    pass_turn();
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      Piece& piece = pieces[i % kInFlight];
      if (i + 1 < kPieces) {
        finish_mmas<kInFlight - 1>(piece);
      } else {
        finish_mmas<0>(piece);
        v_ring().release();
      }
      softmax.add(piece, weights, i * Row::kPvCols);
      if (i + kInFlight < kPieces) start(i + kInFlight);
    }
  }

  FAE_DEVICE void store(Softmax const& softmax) {
    Work const& work = items_.current().work;
    RowPair const factor = softmax.finish(bool(params_.sinks), [&] { return sinks(); });
    if (params_.value_slots.are_used()) {
      hand_over(softmax.out(), factor);
    } else {
      store_directly(softmax.out(), factor, work);
    }
  }

  FAE_DEVICE void hand_over(Out const& out, RowPair factor) {
    // Only the first group finds the strips free in the first lap.
    Cursor ring(shared_.out_ring[group_], (items_.before_current() + (group_ > 0)) % 2);
#pragma unroll
    for (int strip = 0; strip < Block::kStrips; ++strip) {
      write_in_channel_order<Row::kDType>(out, strip * Row::kStripCols, factor,
                                          shared_.strips.out[ring.wait_empty()],
                                          warp_ % kGroupWarps * 16);
      ring.publish();
    }
  }

  FAE_DEVICE void store_directly(Out const& out, RowPair factor, Work const& work) {
    Span const queries = work.sequence.q;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int const query = query_of(work, half);
      store_in_channel_order<Row::kDType>(
          out, half, factor[half],
          params_.out.at(work.sequence.batch, queries.start + query, work.head),
          query < queries.len ? params_.out.cols : 0);
    }
  }

  // Left alone, two groups fall into step and lose 7%. Three do better without turns (H200).
  FAE_DEVICE void wait_turn() const {
    if constexpr (Block::kMathGroups == 2) Turns<2>::wait(group_);
  }
  FAE_DEVICE void pass_turn() const {
    if constexpr (Block::kMathGroups == 2) Turns<2>::pass(group_);
  }

  // Cursors of their own would take six registers.
  FAE_DEVICE auto q_ring() const {
    return nth_use(shared_.q_ring[group_], items_.before_current());
  }
  FAE_DEVICE auto k_ring() const { return nth_use(shared_.k_ring, steps_); }
  FAE_DEVICE auto v_ring() const { return nth_use(shared_.v_ring, steps_); }

  InferenceParams const& params_;
  typename Block::Maps const& maps_;
  typename Block::Shared& shared_;
  unsigned const warp_;
  int const group_;
  ItemFollower<typename Block::Item> items_;
  uint32_t steps_ = 0;  // of the whole block so far
};

}  // namespace fae::sm90
