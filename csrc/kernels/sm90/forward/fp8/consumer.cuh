// An e4m3 math warpgroup: 64 query rows, from the scores to the output.
#pragma once

#include "kernels/sm90/forward/fp8/config.cuh"
#include "kernels/sm90/forward/fp8/softmax.cuh"
#include "kernels/sm90/forward/fp8/transpose_v.cuh"
#include "kernels/sm90/forward/scores.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace fae::sm90 {

template <class Cfg>
class Fp8Consumer {
  using Config = Fp8Config<Cfg>;
  using Scores = Fragment<Cfg::kTileKv>;
  using Probs = PackedFragment<Cfg::kTileKv / 2>;
  using Out = Fragment<Cfg::kHeadDimV>;
  using Softmax = TileSoftmax<Cfg::kHeadDimV>;

 public:
  // `warp` counts the math warps.
  FAE_DEVICE Fp8Consumer(InferenceParams const& params, typename Config::Maps const& maps,
                         typename Config::SharedStorage& shared, int warp)
      : params_(params),
        maps_(maps),
        shared_(shared),
        warp_(warp),
        group_(floor_div(warp, kWarpgroupWarps)),
        items_(shared.work_pipeline) {}

  FAE_DEVICE void run() {
    if (group_ == Config::kConsumers - 1) pass_turn();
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
  static constexpr bool kFreesQEarly = Cfg::kQStages == 1;

  // An inner tile needs no mask and no fence, and does not free Q.
  enum class Tiles { inner, any };

  // The item's tiles, those that this group sees, and the inner ones among them.
  struct Walk {
    Range all, seen, inner;
  };

  FAE_DEVICE Walk plan_walk() const {
    auto const& item = items_.current();
    Range const keys = item.keys_of_any[group_];
    Range const seen = {floor_div(keys.begin, Cfg::kTileKv), ceil_div(keys.end, Cfg::kTileKv)};
    Range inner = maps_.go_by_rows() ? Range{} : item.full_tiles[group_];
    if constexpr (kFreesQEarly) inner.begin = max(inner.begin, seen.begin + 1);
    auto const in_all_lanes = [](Range r) { return Range{uniform(r.begin), uniform(r.end)}; };
    return {in_all_lanes(item.kv_tiles), in_all_lanes(seen), in_all_lanes(inner)};
  }

  FAE_DEVICE void walk_keys(Softmax& softmax) {
    auto const [all, seen, inner] = plan_walk();
    q_pipeline().wait_full();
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
    if (!kFreesQEarly || seen.empty()) q_pipeline().release();
  }

  template <Tiles kTiles>
  FAE_DEVICE void step(Softmax& softmax, int tile, bool frees_q) {
    TileDescales const descales = shared_.descales[k_pipeline().wait_full()][group_];
    // cp.async is an ordinary write.
    if (kTiles == Tiles::any && maps_.go_by_rows()) fence_async_proxy();
    Scores scores;
    start_qk(scores);
    auto const& item = items_.current();
    bool const cut = kTiles == Tiles::any && uniform(!item.full_tiles[group_].contains(tile));
    ScoreEdits<Cfg> const edits(params_, item, int(warp_), tile, cut);
    wgmma_wait<0>(scores);
    k_pipeline().release();
    if (frees_q) q_pipeline().release();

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
    k_pipeline().wait_full();
    k_pipeline().release();
    wait_turn();
    pass_turn();
    v_pipeline().wait_full();
    v_pipeline().release();
  }

  FAE_DEVICE void start_qk(Scores& scores) {
    auto const& q = shared_.q[group_][q_pipeline().stage()];
    auto const& k = shared_.k[k_pipeline().stage()];
    wgmma_issue<Fp8::e4m3>(Accumulate::no, scores, q.template operand<Major::K, kWarpgroupRows>(),
                           k.template operand<Major::K, Cfg::kTileKv>());
  }

  // Returns the factor that takes the edited scores to powers of two. A plain kernel leaves the
  // descale to it.
  template <Tiles kTiles>
  FAE_DEVICE float edit(Scores& scores, ScoreEdits<Cfg> const& edits, float descale) const {
    ScoreParams score = params_.score;
    float c = score.exp_scale_log2;
    if constexpr (Cfg::kPath == Path::general) {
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
    WorkTile const& work = items_.current().work;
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

  FAE_DEVICE int query_of(WorkTile const& work, int half) const {
    return TileCoord{int(work.tile * Cfg::kTileQ + 16 * warp_), 0}.lane_row(half);
  }

  // As many pieces are in flight as fit the registers of the scores.
  FAE_DEVICE void add_pv(Softmax& softmax, Probs& probs, RowPair weights) {
    using Piece = Fragment<Cfg::kPvCols>;
    constexpr int kPieces = Cfg::kHeadDimV / Cfg::kPvCols;
    constexpr int kInFlight = min(Scores::kSize / Piece::kSize, kPieces);
    Piece pieces[kInFlight];
    auto const& v = shared_.v[v_pipeline().wait_full()];
    auto const start = [&](int i) {
      wgmma_issue<Fp8::e4m3>(Accumulate::no, pieces[i % kInFlight], probs,
                             v.template operand<Major::K, Cfg::kPvCols>(i * Cfg::kPvCols));
    };
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) start(i);
    pass_turn();
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      Piece& piece = pieces[i % kInFlight];
      if (i + 1 < kPieces) {
        wgmma_wait<kInFlight - 1>(piece);
      } else {
        wgmma_wait<0>(piece);
        v_pipeline().release();
      }
      softmax.add(piece, weights, i * Cfg::kPvCols);
      if (i + kInFlight < kPieces) start(i + kInFlight);
    }
  }

  FAE_DEVICE void store(Softmax const& softmax) {
    WorkTile const& work = items_.current().work;
    RowPair const factor = softmax.finish(bool(params_.sinks), [&] { return sinks(); });
    if (params_.vt_cache.are_used()) {
      hand_over(softmax.out(), factor);
    } else {
      store_directly(softmax.out(), factor, work);
    }
  }

  FAE_DEVICE void hand_over(Out const& out, RowPair factor) {
    // Only the first group finds the strips free in the first lap.
    PipelineState pipeline(shared_.out_pipeline[group_],
                           (items_.current_index() + (group_ > 0)) % 2);
#pragma unroll
    for (int strip = 0; strip < Config::kStrips; ++strip) {
      write_in_channel_order<Cfg::kDType>(out, strip * Cfg::kChunkCols, factor,
                                          shared_.strips.out[pipeline.wait_empty()],
                                          warp_ % kWarpgroupWarps * 16);
      pipeline.publish();
    }
  }

  FAE_DEVICE void store_directly(Out const& out, RowPair factor, WorkTile const& work) {
    Span const queries = work.sequence.q;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int const query = query_of(work, half);
      store_in_channel_order<Cfg::kDType>(
          out, half, factor[half],
          params_.out.at(work.sequence.batch, queries.start + query, work.head),
          query < queries.len ? params_.out.cols : 0);
    }
  }

  // Left alone, two groups fall into step and lose 7%. Three do better without turns (H200).
  FAE_DEVICE void wait_turn() const {
    if constexpr (Config::kConsumers == 2) PingPong<2>::wait(group_);
  }
  FAE_DEVICE void pass_turn() const {
    if constexpr (Config::kConsumers == 2) PingPong<2>::pass(group_);
  }

  // Cursors of their own would take six registers.
  FAE_DEVICE auto q_pipeline() const {
    return nth_use(shared_.q_pipeline[group_], items_.current_index());
  }
  FAE_DEVICE auto k_pipeline() const { return nth_use(shared_.k_pipeline, steps_); }
  FAE_DEVICE auto v_pipeline() const { return nth_use(shared_.v_pipeline, steps_); }

  InferenceParams const& params_;
  typename Config::Maps const& maps_;
  typename Config::SharedStorage& shared_;
  unsigned const warp_;
  int const group_;
  WorkConsumer<typename Config::WorkInfo> items_;
  uint32_t steps_ = 0;  // of the whole block so far
};

}  // namespace fae::sm90
