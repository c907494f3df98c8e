// The wide kernel's second consumer warpgroup. It gets P from the first, and computes the second
// half of the columns of O.
#pragma once

#include "kernels/sm90/wide/epilogue.cuh"
#include "kernels/sm90/wide/loads.cuh"

namespace fae::sm90::wide {

template <class Cfg>
class PvConsumer {
  using Config = wide::Config<Cfg>;
  static constexpr int kFirstSlice = kConsumerSlices;  // of V and O

 public:
  FAE_DEVICE PvConsumer(InferenceParams const& params, typename Config::SharedStorage& shared,
                        int warp, bool kv_needs_fence)
      : params_(params), shared_(shared), warp_(warp), mma_(shared, kv_needs_fence) {}

  FAE_DEVICE void run(EarlierSegments& earlier) {
    WorkTiles(shared_.work_pipeline).for_each([&](WorkInfo const& info) {
      // At the kernel's start nothing hides the producer's time, so this idle warpgroup helps.
      if (step_ == 0) Loads<Cfg>{params_, shared_, info, 0, warp_}.load_queries();
      Segments segments(params_, info, earlier);
      RowPair factor;
      do {
        main_loop(segments.tiles().size());
        factor = finalize(segments);
      } while (segments.add_out_and_advance(out_));
      store_out<Cfg::kDType>(params_, info, warp_, kFirstSlice * kSliceCols, out_, factor,
                             shared_.store_stages[warp_]);
    });
  }

 private:
  FAE_DEVICE void main_loop(int steps) {
    out_.clear();
#pragma unroll 1
    for (uint32_t const end = step_ + steps; step_ != end; ++step_) {
      auto [probs, factor] = mailbox().template receive<Probs>();
      rescale(out_, factor);
      Mailbox::meet();
      mma_.issue_pv(out_, probs, kFirstSlice, step_);
      mma_.finish_pv(out_, kFirstSlice, step_);
    }
  }

  // See QkConsumer::finalize.
  FAE_DEVICE RowPair finalize(Segments const& segments) const {
    auto const [states, factor] = mailbox().template receive<RowStates>();
    Mailbox::meet();
    segments.add_states(states);
    return factor;
  }

  FAE_DEVICE Mailbox const& mailbox() const { return shared_.mailboxes[warp_]; }

  InferenceParams const& params_;
  typename Config::SharedStorage& shared_;
  int const warp_;
  Mma<Cfg> const mma_;
  uint32_t step_ = 0;
  OutHalf out_;
};

}  // namespace fae::sm90::wide
