// A consumer's two MMAs, S = Q K' and O += P V. ForwardMma owns their operands, waits on and
// releases the Q, K and V pipelines, and keeps the ping-pong order among the consumers.
#pragma once

#include "common/attention/narrow_queries.cuh"
#include "kernels/sm90/forward/config.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace fae::sm90 {

// A pipeline's stages as wgmma operands. A stage's descriptor takes just one addition, because that
// latency lies on each step's critical path.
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

// The slice from kBegin to kEnd of an operand's reduction dimension.
template <int kBegin, int kEnd, class Whole>
struct Terms {
  static constexpr gmma::Major kMajor = Whole::kMajor;
  static constexpr int kDepth = kEnd - kBegin;

  Whole whole;

  FAE_DEVICE uint64_t descriptor(int k) const { return whole.descriptor(kBegin / 16 + k); }
};

template <class Cfg>
class ForwardMma {
  using Config = ForwardConfig<Cfg>;
  using PingPong = sm90::PingPong<Config::kConsumers>;
  using Scores = Fragment<Cfg::kTileKv>;
  static constexpr int kKeys = Cfg::kTileKv;
  // With more than two consumers, the others queue for the ping-pong token. So a consumer waits for
  // V before it takes the token, and not while it holds it.
  static constexpr bool kWaitsForBoth = Config::kConsumers > 2;

 public:
  // Whether the step before is known to have left a P.
  enum class HasProbs { yes, maybe };
  // With HasProbs::yes, PV over these first keys is a commit group of its own, which frees their
  // part of P sooner. The short PV of head size 64 is better left whole (H200), and a general
  // kernel's step has other work to do first.
  static constexpr int kEarlyKeys =
      Cfg::kHeadDimV > 64 && Cfg::kPath == Path::plain ? kKeys / 2 : 0;

  PackedFragment<Cfg::kTileKv> probs;
  Fragment<Cfg::kHeadDimV> out;
  // False after a skipped step. This is an int, because a bool would not get a uniform register.
  int has_probs = true;

  FAE_DEVICE ForwardMma(typename Config::SharedStorage& shared, int consumer, bool kv_needs_fence)
      : shared_(shared),
        consumer_(consumer),
        kv_needs_fence_(kv_needs_fence),
        q_pipeline_(shared.q_pipeline[consumer]),
        k_pipeline_(shared.k_pipeline),
        v_pipeline_(shared.v_pipeline),
        keys_(shared.k),
        values_(shared.v) {
    if (consumer == Config::kConsumers - 1) PingPong::pass(consumer);
  }

  // Waits for a new work tile's Q. `first_row` is the warp's first row within the warpgroup.
  FAE_DEVICE void wait_q(typename Config::WorkInfo const& item, int first_row, int lane) {
    auto& tile = shared_.q[consumer_][q_pipeline_.wait_full()];
    if constexpr (kWidensKv<Cfg>) {
      static_assert(!Cfg::kQInRegisters);
      RowPair const of_q =
          Cfg::kDType == DType::bf16 ? narrow(tile, first_row, lane) : RowPair{1, 1};
      descales_ = {of_q[0] * item.k_descale, of_q[1] * item.k_descale};
    }
    if constexpr (Cfg::kQInRegisters) {
      q_ = tile.read(first_row, lane);
      q_pipeline_.release();
    } else if constexpr (kIsPrefill<Cfg>) {
      fence_async_proxy();  // Q may have come by cp.async, or been narrowed
    }
  }

  // These three issue their MMAs in ping-pong order, so that one consumer's softmax runs beside
  // another's MMAs. Without ping-pong, head size 64 is a fifth slower (H200).

  FAE_DEVICE void issue_first_qk(Scores& scores) {
    k_pipeline_.wait_full();
    fence_if_needed();
    PingPong::wait(consumer_);
    issue_qk(scores);
    PingPong::pass(consumer_);
  }

  // QK for this step's tile, and PV for the previous step's.
  template <HasProbs kHasProbs>
  FAE_DEVICE void issue_qk_pv(Scores& scores) {
    issue_in_ping_pong<kHasProbs>([&] { issue_qk(scores); });
  }

  FAE_DEVICE void issue_pv_only() {
    issue_in_ping_pong<HasProbs::maybe>([] {});
  }

  FAE_DEVICE void issue_last_pv() {
    v_pipeline_.wait_full();
    fence_if_needed();
    issue_pv<HasProbs::maybe>();
  }

  // Call this after `issue_qk_pv` with the same kHasProbs. PV may still be running afterwards.
  template <HasProbs kHasProbs>
  FAE_DEVICE void wait_qk(Scores& scores) {
    wait_scores<is_split(kHasProbs) ? 2 : 1>(scores);
  }

  FAE_DEVICE void wait_first_qk(Scores& scores) { wait_scores<0>(scores); }

  // Call this once QK is done. If Q lies in shared memory, a work tile's last QK releases that too.
  FAE_DEVICE void release_k(bool ends_work_tile) {
    k_pipeline_.release();
    k_pipeline_.pin();
    if constexpr (!Cfg::kQInRegisters) {
      q_pipeline_.release_if(ends_work_tile);
      q_pipeline_.pin();
    }
  }

  FAE_DEVICE void wait_early_pv() { wgmma_wait<1>(); }

  FAE_DEVICE void pin_early_probs() {
#pragma unroll
    for (int i = 0; i < kEarlyKeys / 4; ++i) cute::warpgroup_fence_operand(probs.v[i]);
  }

  FAE_DEVICE void wait_pv() {
    wgmma_wait<0>(out);
    v_pipeline_.release();
    v_pipeline_.pin();
  }

  // The next PV overwrites `out`.
  FAE_DEVICE void reset_out() { next_pv_ = Accumulate::no; }

  // O since `reset_out`, for a caller that does not know whether there has been a PV since.
  struct OutOrZero {
    Fragment<Cfg::kHeadDimV> const& out;
    bool is_zero;

    FAE_DEVICE float operator[](int i) const { return is_zero ? 0.f : out[i]; }
  };
  FAE_DEVICE OutOrZero out_or_zero() const { return {out, next_pv_ == Accumulate::no}; }

 private:
  static FAE_DEVICE constexpr bool is_split(HasProbs has_probs) {
    return has_probs == HasProbs::yes && kEarlyKeys > 0;
  }

  // Converts the warp's rows of Q to fp16 in place, and returns their descales. The ping-pong
  // barrier comes between this and the warpgroup's QK.
  static FAE_DEVICE RowPair narrow(typename Config::QTile& tile, int first_row, int lane) {
    constexpr int kWidth = Config::QTile::kPanelCols;
    QueryNarrowing narrowing;
#pragma unroll 1
    for (int col = 0; col < Cfg::kHeadDim; col += kWidth)
      narrowing.measure(tile.template read_columns<kWidth>(first_row, col, lane));
#pragma unroll 1
    for (int col = 0; col < Cfg::kHeadDim; col += kWidth) {
      auto panel = tile.template read_columns<kWidth>(first_row, col, lane);
      narrowing.narrow(panel);
      tile.write(panel, first_row, col, lane);
    }
    return narrowing.descales();
  }

  template <int kLaterGroups>
  FAE_DEVICE void wait_scores(Scores& scores) const {
    wgmma_wait<kLaterGroups>(scores);
    if constexpr (kWidensKv<Cfg>) scores.scale_rows(descales_);
  }

  template <HasProbs kHasProbs, class IssueQk>
  FAE_DEVICE void issue_in_ping_pong(IssueQk issue_qk) {
    if constexpr (kWaitsForBoth) {
      spin_until([&] { return k_pipeline_.is_full() & v_pipeline_.is_full(); });
      fence_if_needed();
    } else {
      k_pipeline_.wait_full();
      if (__builtin_expect(kv_needs_fence_, false)) {
        // One fence then serves both tiles, and runs before this consumer holds the token.
        v_pipeline_.wait_full();
        fence_async_proxy();
      }
    }
    PingPong::wait(consumer_);
    issue_qk();
    if constexpr (!kWaitsForBoth) v_pipeline_.wait_full();
    issue_pv<kHasProbs>();
    PingPong::pass(consumer_);
  }

  FAE_DEVICE void issue_qk(Scores& scores) {
    auto const k = keys_[k_pipeline_.stage()];
    if constexpr (Cfg::kQInRegisters) {
      wgmma_issue<kMmaDType<Cfg>>(Accumulate::no, scores, q_, k);
    } else {
      auto q =
          shared_.q[consumer_][q_pipeline_.stage()].template operand<Major::K, kWarpgroupRows>();
      // Without this fence, all of Q's descriptors stay in registers, and cause spills.
      asm volatile("" : "+r"(q.first.reg32_[0]));
      wgmma_issue<kMmaDType<Cfg>>(Accumulate::no, scores, q, k);
    }
  }

  template <HasProbs kHasProbs>
  FAE_DEVICE void issue_pv() {
    if (kHasProbs == HasProbs::yes || __builtin_expect(has_probs, true)) {
      auto v = values_[v_pipeline_.stage()];
      if constexpr (is_split(kHasProbs)) {
        auto early = probs_of<0, kEarlyKeys>();
        auto late = probs_of<kEarlyKeys, kKeys>();
        fence_operands(late);
        wgmma_issue<kMmaDType<Cfg>>(next_pv_, out, early, Terms<0, kEarlyKeys, decltype(v)>{v});
        wgmma_issue<kMmaDType<Cfg>>(Accumulate::yes, out, late,
                                    Terms<kEarlyKeys, kKeys, decltype(v)>{v});
      } else if constexpr (kWidensKv<Cfg> && Cfg::kHeadDimV > 128) {
        auto right = v;
        right.first.reg32_[0] += Config::VTile::offset(0, Cfg::kHeadDimV / 2) / 8;
        wgmma_issue_in_halves<kMmaDType<Cfg>>(next_pv_, out, probs, {v, right});
      } else {
        wgmma_issue<kMmaDType<Cfg>>(next_pv_, out, probs, v);
      }
      next_pv_ = Accumulate::yes;
    } else {
      // An empty commit group keeps the counts of the later waits the same.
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
    if (kv_needs_fence_) fence_async_proxy();
  }

  typename Config::SharedStorage& shared_;
  int const consumer_;
  bool const kv_needs_fence_;  // cp.async writes K and V through the generic proxy
  PipelineState<Cfg::kQStages> q_pipeline_;
  PipelineState<Cfg::kKStages> k_pipeline_;
  PipelineState<Cfg::kVStages> v_pipeline_;
  StageOperands<typename Config::KTile, Major::K, Cfg::kTileKv> keys_;
  StageOperands<typename Config::VTile, Major::MN, Cfg::kHeadDimV> values_;
  Accumulate next_pv_ = Accumulate::no;
  PackedFragment<Cfg::kHeadDim> q_;  // only if kQInRegisters
  RowPair descales_;                 // of the scores, only if kWidensKv
};

}  // namespace fae::sm90
