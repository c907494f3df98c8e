// The wide kernel's first consumer warpgroup. It computes S and P for both consumers, and the first
// half of the columns of O. kernel.cuh draws how its steps overlap with those of the other.
#pragma once

#include "common/attention/speculation.h"
#include "kernels/sm90/wide/epilogue.cuh"
#include "kernels/sm90/wide/score_layout.cuh"

namespace fae::sm90::wide {

template <class Cfg>
class QkConsumer {
  using Config = wide::Config<Cfg>;
  using Layout = ScoreLayout<Cfg>;
  static constexpr int kFirstSlice = 0;  // of V and O
  // The PV consumer starts once this slice of the next QK is issued. In MLA, any earlier start
  // takes 14% more clocks. With one stage, the last slice of K is often late, and PV' fills that
  // wait, which gains 4 to 10% (H200).
  static constexpr int kMeetSlice = Config::kIsMla ? kSlices - 1 : kSlices - 2;

 public:
  FAE_DEVICE QkConsumer(InferenceParams const& params, typename Config::SharedStorage& shared,
                        int warp, bool kv_needs_fence)
      : params_(params),
        shared_(shared),
        warp_(warp),
        work_tiles_(shared.work_pipeline),
        mma_(shared, kv_needs_fence) {}

  FAE_DEVICE void run(EarlierSegments& earlier) {
    work_tiles_.for_each([&](WorkInfo const& info) {
      Layout layout(params_, info, warp_);
      Segments segments(params_, info, earlier);
      if constexpr (Config::kWidensKv) qk_descale_ = descale_of(params_.latent_descale);
      q_pipeline().wait_full();
      fence_async_proxy();  // cp.async has written Q
      RowPair factor;
      do {
        main_loop(segments, layout);
        factor = finalize(segments);
      } while (segments.add_out_and_advance(out_));
      store_out<Cfg::kDType>(params_, info, warp_, kFirstSlice * kSliceCols, out_, factor,
                             mailbox().store_stage());
    });
  }

 private:
  FAE_DEVICE void main_loop(Segments const& segments, Layout& layout) {
    Range const tiles = segments.tiles();
    bool const ends_work_tile = segments.is_last();
    softmax_ = {};
    speculation_ = {};
    has_limits_ = false;
    out_.clear();
    Scores scores;
    Probs probs;
    int tile = tiles.end - 1;
    mma_.issue_qk(scores, step_, [](int) {});
    wait_scores(scores, layout, tile);
    while (true) {
      mma_.release_rest_of_k(step_);
      q_pipeline().release_if(ends_work_tile & (tile == tiles.begin));
      RowPair const factor = softmax_step(scores, layout, tile, probs);
      mailbox().send(Message{probs, factor});
      if (tile == tiles.begin) break;
      issue_pv_and_next_qk(probs, scores);
      wait_scores(scores, layout, --tile);
    }
    mma_.issue_pv(out_, probs, kFirstSlice, step_);
    Mailbox::meet();
    mma_.finish_pv(out_, kFirstSlice, step_++);
  }

  // Each slice of V is released once two later commit groups are there to keep the tensor cores
  // busy.
  FAE_DEVICE void issue_pv_and_next_qk(Probs& probs, Scores& scores) {
    mma_.issue_pv(out_, probs, kFirstSlice, step_);
    mma_.issue_qk(scores, step_ + 1, [&](int slice) {
      if (slice == kMeetSlice) Mailbox::meet();
      if (slice < kConsumerSlices) mma_.template release_v_once_done<2>(kFirstSlice + slice, step_);
    });
    ++step_;
  }

  // First does all that the softmax can do without the scores.
  FAE_DEVICE void wait_scores(Scores& scores, Layout& layout, int tile) {
    layout.go_to(tile);
    wgmma_wait<0>(scores, out_);
  }

  // Makes P and rescales O. Returns the factors of that, for the other half of O.
  FAE_DEVICE RowPair softmax_step(Scores& scores, Layout const& layout, int tile, Probs& probs) {
    if constexpr (Config::kWidensKv) scores.scale(qk_descale_);
    ScoreMod<Cfg::kPath, Layout>(params_.score, layout).apply(scores);
    bool const speculates = bool(has_limits_) & !speculation_.searches(tile);
    if (__builtin_expect(speculates, true)) {
      Scores guess = scores;
      RowPair const sums = softmax_.try_without_max(guess, params_.score);
      probs = pack<Cfg::kDType>(guess);
      if (__builtin_expect(__all_sync(kWholeWarp, softmax_.in_range(sums)), true)) {
        softmax_.accept(sums);
        return {1.f, 1.f};
      }
    }
    RowPair const factor = softmax_.update(scores, params_.score, layout.limit_slopes());
    probs = pack<Cfg::kDType>(scores);
    bool const moved = rescale(out_, factor);
    if (speculates | (moved & has_limits_)) speculation_.note_miss(tile);
    has_limits_ = softmax_.has_limits();
    return factor;
  }

  // Ends a segment's softmax, for both consumers. After the last segment, this stores the lse and
  // returns the factors that turn O into the output.
  FAE_DEVICE RowPair finalize(Segments const& segments) {
    float const v_descale = Config::kWidensKv ? descale_of(params_.v_descale) : 1.f;
    RowStates const states = RowStates::of(softmax_, params_, {v_descale, v_descale});
    RowStates const total = segments.add_states(states);
    RowPair factor = {};
    if (segments.is_last()) {
      factor = split_rows_of(params_, work_tiles_.current(), warp_).store_states(total);
    }
    mailbox().send(Message{states, factor});
    Mailbox::meet();
    return factor;
  }

  FAE_DEVICE float descale_of(Descale const& descale) const {
    WorkInfo const& info = work_tiles_.current();
    return descale.at(info.work.sequence.batch, info.kv_head, 0, params_.error_word);
  }

  FAE_DEVICE Mailbox& mailbox() const { return shared_.mailboxes[warp_]; }
  FAE_DEVICE PipelineState<1> q_pipeline() const {
    return nth_use(shared_.q_pipeline, work_tiles_.current_index());
  }

  InferenceParams const& params_;
  typename Config::SharedStorage& shared_;
  int const warp_;
  WorkTiles work_tiles_;
  Mma<Cfg> const mma_;
  uint32_t step_ = 0;
  OutHalf out_;
  Softmax<Cfg::kDType> softmax_;
  Speculation speculation_;
  int has_limits_;
  float qk_descale_;  // of both the latent and the rotary channels; only if kWidensKv
};

}  // namespace fae::sm90::wide
