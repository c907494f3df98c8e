// The MMAs of a consumer of the wide kernel, with the waits and releases of the pipelines that feed
// them. Each slice is a commit group of its own.
#pragma once

#include "kernels/sm90/wgmma.cuh"
#include "kernels/sm90/wide/config.cuh"

namespace fae::sm90::wide {

using Scores = Fragment<kKeys>;
using Probs = PackedFragment<kKeys>;
using OutHalf = Fragment<kConsumerSlices * kSliceCols>;  // a consumer's columns of O

// Every pipeline of K and V is used once for each KV tile. So `step`, which counts the KV tiles of
// all the CTA's work tiles, is the only state that they need.
template <class Cfg>
class Mma {
  using Config = wide::Config<Cfg>;

 public:
  FAE_DEVICE Mma(typename Config::SharedStorage& shared, bool kv_needs_fence)
      : shared_(shared), kv_needs_fence_(kv_needs_fence) {}

  // Issues S = Q K', and calls `after_slice(slice)` after each wide slice. In MLA those are of qv
  // and V.
  template <class AfterSlice>
  FAE_DEVICE void issue_qk(Scores& scores, uint32_t step, AfterSlice after_slice) const {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      if constexpr (Config::kIsMla) {
        if (slice == 0) nth_use(shared_.k_pipelines[0], step).wait_full();
        wait_full(shared_.v_pipelines, slice, step);
        if (slice == 0) issue_product(Accumulate::no, scores, shared_.q, shared_.k, 0, step);
        issue_product(Accumulate::yes, scores, shared_.qv, shared_.v, slice, step);
      } else {
        wait_full(shared_.k_pipelines, slice, step);
        issue_product(Accumulate(slice > 0), scores, shared_.q, shared_.k, slice, step);
      }
      after_slice(slice);
      // The two latest slices keep the tensor cores busy meanwhile.
      if (!Config::kIsMla && slice >= kInFlight) {
        wgmma_wait<kInFlight>();
        release_k(slice - kInFlight, step);
      }
    }
  }

  // Call this once QK is done.
  FAE_DEVICE void release_rest_of_k(uint32_t step) const {
#pragma unroll
    for (int slice = max(Config::kKSlices - kInFlight, 0); slice < Config::kKSlices; ++slice) {
      release_k(slice, step);
    }
  }

  // Issues O += P V, for the consumer whose columns begin with `first_slice`.
  FAE_DEVICE void issue_pv(OutHalf& out, Probs& probs, int first_slice, uint32_t step) const {
    fence_operands(out);
#pragma unroll
    for (int nth = 0; nth < kConsumerSlices; ++nth) {
      int const slice = first_slice + nth;
      if (!Config::kIsMla) wait_full(shared_.v_pipelines, slice, step);  // in MLA, QK has waited
      wgmma_issue<Cfg::kDType>(
          Accumulate::yes, reinterpret_cast<Fragment<kSliceCols>*>(&out)[nth], probs,
          operand_of<Major::MN, kSliceCols>(shared_.v[0], index_of(slice, step)));
    }
  }

  // Waits for a PV that no MMA follows, and releases its slices of V.
  FAE_DEVICE void finish_pv(OutHalf& out, int first_slice, uint32_t step) const {
    release_v_once_done</*kLater=*/1>(first_slice, step);
    release_v_once_done</*kLater=*/0>(first_slice + 1, step);
    fence_operands(out);
  }

  // kLater commit groups have followed the PV of this slice.
  template <int kLater>
  FAE_DEVICE void release_v_once_done(int slice, uint32_t step) const {
    wgmma_wait<kLater>();
    nth_use(shared_.v_pipelines[slice], step).release();
  }

 private:
  static constexpr int kInFlight = 2;
  static_assert(kConsumerSlices == 2);

  // Among all stages of all slices.
  static FAE_DEVICE int index_of(int slice, uint32_t step) {
    return slice * Config::kStages + step % Config::kStages;
  }

  // The operand of `tiles[index]`, by one addition. Without the compiler fence, the descriptors of
  // all MMAs would stay in registers, and cause spills.
  template <Major kMajor, int kExtent, class Tile>
  static FAE_DEVICE auto operand_of(Tile const* tiles, int index) {
    auto operand = tiles->template operand<kMajor, kExtent>();
    asm volatile("" : "+r"(operand.first.reg32_[0]));
    operand.first.reg32_[0] += index * (Tile::kBytes / 16);
    return operand;
  }

  template <class Tile>
  static FAE_DEVICE void issue_product(Accumulate accumulate, Scores& scores, Tile const* queries,
                                       Tile const (*keys)[Config::kStages], int slice,
                                       uint32_t step) {
    wgmma_issue<Cfg::kDType>(accumulate, scores, operand_of<Major::K, kRows>(queries, slice),
                             operand_of<Major::K, kKeys>(keys[0], index_of(slice, step)));
  }

  // A proxy fence is slow, so one serves two slices.
  FAE_DEVICE void wait_full(KvPipeline<Config::kStages>* pipelines, int slice,
                            uint32_t step) const {
    nth_use(pipelines[slice], step).wait_full();
    if (slice % 2 == 0 && kv_needs_fence_) {
      nth_use(pipelines[slice + 1], step).wait_full();
      fence_async_proxy();
    }
  }

  FAE_DEVICE void release_k(int slice, uint32_t step) const {
    nth_use(shared_.k_pipelines[slice], step).release();
  }

  typename Config::SharedStorage& shared_;
  bool const kv_needs_fence_;  // without TMA, K and V are written through the generic proxy
};

}  // namespace fae::sm90::wide
