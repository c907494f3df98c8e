// A forward math warpgroup's two products, with their operands and the turn at the tensor cores.
#pragma once

#include "kernels/sm90/forward/config.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace fae::sm90 {

// A ring's tiles as operands. A stage's descriptor takes one addition, since a step waits for it.
template <class Tile, Major kTileMajor, int kExtent>
class StageOperands {
 public:
  FAE_DEVICE explicit StageOperands(Tile const* stages)
      : stages_(stages), first_word_(uniform(first().first.reg32_[0])) {}

  FAE_DEVICE auto operator[](int stage) const {
    auto operand = first();
    operand.first.desc_ =
        operand.first.desc_ >> 32 << 32 | first_word_ + stage * (Tile::kBytes / 16);
    return operand;
  }

 private:
  FAE_DEVICE auto first() const { return stages_->template operand<kTileMajor, kExtent>(); }

  Tile const* stages_;
  uint32_t first_word_;
};

// Terms kBegin to kEnd of the sum that an operand takes part in.
template <int kBegin, int kEnd, class Whole>
struct Terms {
  static constexpr gmma::Major kMajor = Whole::kMajor;
  static constexpr int kDepth = kEnd - kBegin;

  Whole whole;

  FAE_DEVICE uint64_t descriptor(int k) const { return whole.descriptor(kBegin / 16 + k); }
};

template <class Cfg>
class ForwardProducts {
  using Config = ForwardConfig<Cfg>;
  using Turn = PingPong<Config::kConsumers>;
  using Scores = Fragment<Cfg::kTileKv>;
  static constexpr int kKeys = Cfg::kTileKv;
  // With more groups the turn is scarce, so the wait for V stands before it.
  static constexpr bool kWaitsForBoth = Config::kConsumers > 2;

 public:
  // Whether the step before is known to have left a P.
  enum class Probs { some, maybe };
  // With Probs::some, PV over these first keys is a group of MMAs of its own, which frees their
  // part of P sooner. The short PV of head size 64 is better left whole (H200), and a general step
  // has other work to do first.
  static constexpr int kEarlyKeys =
      Cfg::kHeadDimV > 64 && Cfg::kPath == Path::plain ? kKeys / 2 : 0;

  PackedFragment<Cfg::kTileKv> probs;
  Fragment<Cfg::kHeadDimV> out;
  int has_probs = true;  // false after a step without keys; a bool would not be a uniform register

  FAE_DEVICE ForwardProducts(typename Config::SharedStorage& shared, int group,
                             bool keys_need_fence)
      : shared_(shared),
        group_(group),
        keys_need_fence_(keys_need_fence),
        q_pipeline_(shared.q_pipeline[group]),
        k_pipeline_(shared.k_pipeline),
        v_pipeline_(shared.v_pipeline),
        keys_(shared.k),
        values_(shared.v) {
    if (group == Config::kConsumers - 1) Turn::pass(group);
  }

  // `first_row` is the warp's, counted from the group's.
  FAE_DEVICE void take_queries(int first_row, int lane) {
    int const stage = q_pipeline_.wait_full();
    if constexpr (Cfg::kQInRegisters) {
      q_ = shared_.q[group_][stage].read(first_row, lane);
      q_pipeline_.release();
    }
  }

  // The groups start their MMAs in turn, so that one's softmax runs beside another's MMAs. Without
  // turns, head size 64 is a fifth slower (H200).

  FAE_DEVICE void take_first_turn(Scores& scores) {
    k_pipeline_.wait_full();
    fence_if_needed();
    Turn::wait(group_);
    start_qk(scores);
    Turn::pass(group_);
  }

  template <Probs kProbs>
  FAE_DEVICE void take_turn(Scores& scores) {
    take_turn_with<kProbs>([&] { start_qk(scores); });
  }

  FAE_DEVICE void take_turn_without_qk() {
    take_turn_with<Probs::maybe>([] {});
  }

  FAE_DEVICE void start_last_pv() {
    v_pipeline_.wait_full();
    fence_if_needed();
    start_pv<Probs::maybe>();
  }

  // After `take_turn<kProbs>`.
  template <Probs kProbs>
  FAE_DEVICE void finish_qk(Scores& scores) {
    wgmma_wait<is_split(kProbs) ? 2 : 1>(scores);
  }

  // Once QK has ended.
  FAE_DEVICE void release_keys(bool ends_item) {
    k_pipeline_.release();
    k_pipeline_.pin();
    if constexpr (!Cfg::kQInRegisters) {
      q_pipeline_.release_if(ends_item);
      q_pipeline_.pin();
    }
  }

  FAE_DEVICE void finish_early_pv() { wgmma_wait<1>(); }

  FAE_DEVICE void pin_early_probs() {
#pragma unroll
    for (int i = 0; i < kEarlyKeys / 4; ++i) cute::warpgroup_fence_operand(probs.v[i]);
  }

  FAE_DEVICE void finish_pv() {
    wgmma_wait<0>(out);
    v_pipeline_.release();
    v_pipeline_.pin();
  }

  // The next PV overwrites `out`.
  FAE_DEVICE void forget_out() { next_pv_ = Accumulate::no; }

  // The sum since then, for a caller that does not know whether there has been a PV.
  struct OutOrZero {
    Fragment<Cfg::kHeadDimV> const& out;
    bool is_zero;

    FAE_DEVICE float operator[](int i) const { return is_zero ? 0.f : out[i]; }
  };
  FAE_DEVICE OutOrZero out_or_zero() const { return {out, next_pv_ == Accumulate::no}; }

 private:
  static FAE_DEVICE constexpr bool is_split(Probs probs) {
    return probs == Probs::some && kEarlyKeys > 0;
  }

  template <Probs kProbs, class StartQk>
  FAE_DEVICE void take_turn_with(StartQk start_qk) {
    if constexpr (kWaitsForBoth) {
      spin_until([&] { return k_pipeline_.is_full() & v_pipeline_.is_full(); });
      fence_if_needed();
    } else {
      k_pipeline_.wait_full();
      if (__builtin_expect(keys_need_fence_, false)) {
        // One fence then serves both tiles, and stands outside the turn.
        v_pipeline_.wait_full();
        fence_async_proxy();
      }
    }
    Turn::wait(group_);
    start_qk();
    if constexpr (!kWaitsForBoth) v_pipeline_.wait_full();
    start_pv<kProbs>();
    Turn::pass(group_);
  }

  FAE_DEVICE void start_qk(Scores& scores) {
    auto const k = keys_[k_pipeline_.stage()];
    if constexpr (Cfg::kQInRegisters) {
      wgmma_issue<Cfg::kDType>(Accumulate::no, scores, q_, k);
    } else {
      auto q = shared_.q[group_][q_pipeline_.stage()].template operand<Major::K, kWarpgroupRows>();
      asm volatile("" : "+r"(q.first.reg32_[0]));  // or all its descriptors are kept, and spill
      wgmma_issue<Cfg::kDType>(Accumulate::no, scores, q, k);
    }
  }

  template <Probs kProbs>
  FAE_DEVICE void start_pv() {
    if (kProbs == Probs::some || __builtin_expect(has_probs, true)) {
      auto v = values_[v_pipeline_.stage()];
      if constexpr (is_split(kProbs)) {
        auto early = probs_of<0, kEarlyKeys>();
        auto late = probs_of<kEarlyKeys, kKeys>();
        fence_operands(late);
        wgmma_issue<Cfg::kDType>(next_pv_, out, early, Terms<0, kEarlyKeys, decltype(v)>{v});
        wgmma_issue<Cfg::kDType>(Accumulate::yes, out, late,
                                 Terms<kEarlyKeys, kKeys, decltype(v)>{v});
      } else {
        wgmma_issue<Cfg::kDType>(next_pv_, out, probs, v);
      }
      next_pv_ = Accumulate::yes;
    } else {
      // An empty group of MMAs, so that the waits count as always.
      cute::warpgroup_arrive();
      cute::warpgroup_commit_batch();
    }
  }

  template <int kBegin, int kEnd>  // keys
  FAE_DEVICE PackedFragment<kEnd - kBegin> probs_of() const {
    PackedFragment<kEnd - kBegin> part;
#pragma unroll
    for (int i = 0; i < part.kSize; ++i) part.v[i] = probs.v[kBegin / 4 + i];
    return part;
  }

  FAE_DEVICE void fence_if_needed() const {
    if (keys_need_fence_) fence_async_proxy();
  }

  typename Config::SharedStorage& shared_;
  int const group_;
  bool const keys_need_fence_;  // K and V come by cp.async, which is an ordinary write
  PipelineState<Cfg::kQStages> q_pipeline_;
  PipelineState<Cfg::kKStages> k_pipeline_;
  PipelineState<Cfg::kVStages> v_pipeline_;
  StageOperands<typename Config::KTile, Major::K, Cfg::kTileKv> keys_;
  StageOperands<typename Config::VTile, Major::MN, Cfg::kHeadDimV> values_;
  Accumulate next_pv_ = Accumulate::no;
  PackedFragment<Cfg::kHeadDim> q_;  // only if kQInRegisters
};

}  // namespace fae::sm90
