// A consumer warpgroup of the FP8 forward kernel. For its 64 query rows it runs QK, softmax and PV
// over each KV tile in turn, and then the epilogue.
#pragma once

#include "kernels/sm90/forward/fp8/config.cuh"
#include "kernels/sm90/forward/fp8/softmax.cuh"
#include "kernels/sm90/forward/fp8/transpose_v.cuh"
#include "kernels/sm90/forward/score_layout.cuh"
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
  // `warp` is the index among the consumer warps.
  FAE_DEVICE Fp8Consumer(InferenceParams const& params, typename Config::Maps const& maps,
                         typename Config::SharedStorage& shared, int warp)
      : params_(params),
        maps_(maps),
        shared_(shared),
        warp_(warp),
        consumer_(floor_div(warp, kWarpgroupWarps)),
        work_tiles_(shared.work_pipeline) {}

  FAE_DEVICE void run() {
    if (consumer_ == Config::kConsumers - 1) ping_pong_pass();
    // With the wait at the head of the loop, ptxas would treat the whole loop as divergent.
    if (!work_tiles_.next()) return;
    do {
      Softmax softmax;
      mainloop(softmax);
      store(softmax);
      work_tiles_.release_current();
    } while (work_tiles_.next());
  }

 private:
  // With a single Q buffer, the next Q can load only once this one is released, so that happens
  // right after the work tile's last QK.
  static constexpr bool kReleasesQEarly = Cfg::kQStages == 1;

  // An unmasked step needs no mask and no proxy fence, and does not release Q. A masked step can
  // handle any tile.
  enum class StepKind { unmasked, masked };

  // The work tile's KV tiles, those that this consumer sees, and those that take an unmasked step.
  struct KvRanges {
    Range all, visible, unmasked;
  };

  FAE_DEVICE KvRanges kv_ranges() const {
    auto const& item = work_tiles_.current();
    Range const keys = item.visible_keys[consumer_];
    Range const visible = {floor_div(keys.begin, Cfg::kTileKv), ceil_div(keys.end, Cfg::kTileKv)};
    Range unmasked = maps_.go_by_rows() ? Range{} : item.full_tiles[consumer_];
    if constexpr (kReleasesQEarly) unmasked.begin = max(unmasked.begin, visible.begin + 1);
    auto const in_all_lanes = [](Range r) { return Range{uniform(r.begin), uniform(r.end)}; };
    return {in_all_lanes(item.kv_tiles.range()), in_all_lanes(visible), in_all_lanes(unmasked)};
  }

  FAE_DEVICE void mainloop(Softmax& softmax) {
    auto const [all, visible, unmasked] = kv_ranges();
    q_pipeline().wait_full();
    for (int tile = all.end - 1; tile >= all.begin; --tile, ++steps_) {
      if (unmasked.contains(tile)) {
        for (; tile >= unmasked.begin; --tile, ++steps_)
          step<StepKind::unmasked>(softmax, tile, false);
        if (tile < all.begin) break;
      }
      if (visible.contains(tile)) {
        step<StepKind::masked>(softmax, tile, kReleasesQEarly && tile == visible.begin);
      } else {
        skip_step();
      }
    }
    if (!kReleasesQEarly || visible.empty()) q_pipeline().release();
  }

  template <StepKind kKind>
  FAE_DEVICE void step(Softmax& softmax, int tile, bool releases_q) {
    TileDescales const descales = shared_.descales[k_pipeline().wait_full()][consumer_];
    // cp.async writes through the generic proxy, and wgmma reads through the async proxy.
    if (kKind == StepKind::masked && maps_.go_by_rows()) fence_async_proxy();
    Scores scores;
    issue_qk(scores);
    auto const& item = work_tiles_.current();
    bool const needs_mask =
        kKind == StepKind::masked && uniform(!item.full_tiles[consumer_].contains(tile));
    ScoreLayout<Cfg> const layout(params_, item.rows_of(warp_), tile, needs_mask);
    wgmma_wait<0>(scores);
    k_pipeline().release();
    if (releases_q) q_pipeline().release();

    ping_pong_wait();
    float const c = modify_scores<kKind>(scores, layout, descales.scores);
    TileScale const scale = softmax.prepare_tile(scores, c, descales.values);
    RowPair const weights = softmax.exponentiate(scores, scale);
    Probs probs = pack_in_key_order(scores);
    if constexpr (kKind == StepKind::masked) softmax.force_row_sum();
    add_pv(softmax, probs, weights);
  }

  // For a tile that only other consumers see. This one must still release its stages.
  FAE_DEVICE void skip_step() {
    k_pipeline().wait_full();
    k_pipeline().release();
    ping_pong_wait();
    ping_pong_pass();
    v_pipeline().wait_full();
    v_pipeline().release();
  }

  FAE_DEVICE void issue_qk(Scores& scores) {
    auto const& q = shared_.q[consumer_][q_pipeline().stage()];
    auto const& k = shared_.k[k_pipeline().stage()];
    wgmma_issue<Fp8::e4m3>(Accumulate::no, scores, q.template operand<Major::K, kWarpgroupRows>(),
                           k.template operand<Major::K, Cfg::kTileKv>());
  }

  // Returns the factor that turns the modified scores into exponents of two. The plain kernel folds
  // the descale into that factor, instead of multiplying every score.
  template <StepKind kKind>
  FAE_DEVICE float modify_scores(Scores& scores, ScoreLayout<Cfg> const& layout,
                                 float descale) const {
    ScoreParams const& score = params_.score;
    float prescale = score.prescale;
    float c = score.exp_scale_log2;
    if constexpr (Cfg::kPath == Path::general) {
      if (score.capped && params_.score_offsets) add_offsets(scores, descale);
      prescale *= descale;
    } else {
      c *= descale;
      if constexpr (kKind == StepKind::masked) make_positive(c, scores);
    }
    layout.score_mod(NoBias{}).apply_prescaled(scores, prescale);
    return c;
  }

  // A row's offset is the same for all its keys, and softmax ignores that. So only a softcap needs
  // the offsets in the scores. Without one they affect only the attention sink.
  FAE_DEVICE RowPair score_offsets() const {
    WorkTile const& work = work_tiles_.current().work;
    return {params_.score_offset(work.sequence, work.head, query_of(work, 0)),
            params_.score_offset(work.sequence, work.head, query_of(work, 1))};
  }

  FAE_DEVICE void add_offsets(Scores& scores, float& descale) const {
    RowPair const offsets = score_offsets();
    if (__all_sync(kWholeWarp, offsets[0] == 0.f && offsets[1] == 0.f)) return;
    scores.scale_and_add(descale, offsets);
    descale = 1.f;
  }

  FAE_DEVICE RowPair left_out_offsets() const {
    return params_.score.capped ? RowPair{0.f, 0.f} : score_offsets();
  }

  FAE_DEVICE RowPair sinks() const {
    float const sink = params_.sinks(work_tiles_.current().work.head);
    RowPair const left_out = left_out_offsets();
    return {fmaf(-params_.score.scale, left_out[0], sink),
            fmaf(-params_.score.scale, left_out[1], sink)};
  }

  FAE_DEVICE int query_of(WorkTile const& work, int half) const {
    return TileCoord{int(work.tile * Cfg::kTileQ + 16 * warp_), 0}.lane_row(half);
  }

  // Computes PV in slices of columns and adds each to O in fp32. As many slices are in flight as
  // fit in the registers of the scores.
  FAE_DEVICE void add_pv(Softmax& softmax, Probs& probs, RowPair weights) {
    using Slice = Fragment<Cfg::kPvCols>;
    constexpr int kSlices = Cfg::kHeadDimV / Cfg::kPvCols;
    constexpr int kInFlight = min(Scores::kSize / Slice::kSize, kSlices);
    Slice slices[kInFlight];
    auto const& v = shared_.v[v_pipeline().wait_full()];
    auto const issue = [&](int i) {
      wgmma_issue<Fp8::e4m3>(Accumulate::no, slices[i % kInFlight], probs,
                             v.template operand<Major::K, Cfg::kPvCols>(i * Cfg::kPvCols));
    };
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) issue(i);
    ping_pong_pass();
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      Slice& slice = slices[i % kInFlight];
      if (i + 1 < kSlices) {
        wgmma_wait<kInFlight - 1>(slice);
      } else {
        wgmma_wait<0>(slice);
        v_pipeline().release();
      }
      softmax.add(slice, weights, i * Cfg::kPvCols);
      if (i + kInFlight < kSlices) issue(i + kInFlight);
    }
  }

  FAE_DEVICE void store(Softmax const& softmax) {
    if (__builtin_expect(uniform(work_tiles_.current().partial) != SplitRows::kWhole, false))
      return store_partial(softmax);
    WorkTile const& work = work_tiles_.current().work;
    RowPair const factor = softmax.finalize(bool(params_.sinks), [&] { return sinks(); });
    if (params_.vt_cache.are_used()) {
      store_to_smem(softmax.out(), factor);
    } else {
      store_to_gmem(softmax.out(), factor, work);
    }
  }

  // The combine kernel adds the sinks, so the row max gets the offsets that they need.
  FAE_DEVICE void store_partial(Softmax const& softmax) {
    auto const& item = work_tiles_.current();
    RowPair const offsets = params_.sinks ? left_out_offsets() : RowPair{0.f, 0.f};
    float const c = params_.score.scale * kLog2E;
    RowStates states = softmax.finalize_partial({c * offsets[0], c * offsets[1]});
    if (item.is_empty_split) states.states[0] = states.states[1] = {};
    SplitRows const rows(params_, item.work, item.work.tile * Cfg::kTileQ + 16 * warp_,
                         item.partial);
    rows.store_partial_states(states);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto const [row, cols] = rows.partial_out(half);
      store_floats_in_channel_order(softmax.out(), half, states.factor[half], row, cols);
    }
  }

  // Hands O to the epilogue warp.
  FAE_DEVICE void store_to_smem(Out const& out, RowPair factor) {
    // For the first work tile, only consumer 0 finds the staging buffer empty.
    PipelineState pipeline(shared_.out_pipeline[consumer_],
                           (work_tiles_.current_index() + (consumer_ > 0)) % 2);
#pragma unroll
    for (int chunk = 0; chunk < Config::kChunks; ++chunk) {
      write_in_channel_order<Cfg::kDType>(out, chunk * Cfg::kChunkCols, factor,
                                          shared_.chunks.out[pipeline.wait_empty()],
                                          warp_ % kWarpgroupWarps * 16);
      pipeline.publish();
    }
  }

  FAE_DEVICE void store_to_gmem(Out const& out, RowPair factor, WorkTile const& work) {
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

  // Without ping-pong, two consumers fall into lockstep and lose 7%. Three are faster without it
  // (H200).
  FAE_DEVICE void ping_pong_wait() const {
    if constexpr (Config::kConsumers == 2) PingPong<2>::wait(consumer_);
  }
  FAE_DEVICE void ping_pong_pass() const {
    if constexpr (Config::kConsumers == 2) PingPong<2>::pass(consumer_);
  }

  // The pipeline states are derived from counters, since keeping them would take six registers.
  FAE_DEVICE auto q_pipeline() const {
    return nth_use(shared_.q_pipeline[consumer_], work_tiles_.current_index());
  }
  FAE_DEVICE auto k_pipeline() const { return nth_use(shared_.k_pipeline, steps_); }
  FAE_DEVICE auto v_pipeline() const { return nth_use(shared_.v_pipeline, steps_); }

  InferenceParams const& params_;
  typename Config::Maps const& maps_;
  typename Config::SharedStorage& shared_;
  unsigned const warp_;
  int const consumer_;
  WorkConsumer<typename Config::WorkInfo> work_tiles_;
  uint32_t steps_ = 0;  // over all of the CTA's work tiles so far
};

}  // namespace fae::sm90
