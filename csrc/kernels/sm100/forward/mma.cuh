// The MMA warp of the sm100 forward kernel. It issues S = Q K^T and O += P V for both query tiles,
// with QK one step ahead of PV, and signals their completion with tcgen05.commit.
#pragma once

#include "kernels/sm100/forward/config.cuh"

namespace fae::sm100 {

template <class Cfg>
class ForwardMma {
  using Config = ForwardConfig<Cfg>;
  static constexpr Element kElement = Config::kElement;

 public:
  FAE_DEVICE ForwardMma(typename Config::SharedStorage& shared, Tmem tmem)
      : shared_(shared),
        tmem_(tmem),
        work_tiles_(shared.work_pipeline),
        k_pipeline_(shared.k_pipeline),
        v_pipeline_(shared.v_pipeline) {}

  // Returns when no warp needs TMEM any more, so that the caller can free it.
  FAE_DEVICE void run() {
    if (!next_step()) return;
    issue_qk(0);
    issue_qk(1);
    for (bool more = true; more;) {
      bool const accumulate = !is_first_step_;
      more = next_step();
#pragma unroll
      for (int tile = 0; tile < kQueryTiles; ++tile) {
        issue_pv(tile, accumulate);
        // This QK overwrites the P that the PV above reads. Like CUTLASS's attention kernel, we
        // rely on the tensor cores to run one thread's MMAs in order.
        if (more) issue_qk(tile);
      }
    }
    // The correction warps finish the query tiles in order, so waiting for the last is enough.
    hw::PipelineState<1>(shared_.out_pipeline[kQueryTiles - 1], phase_).wait_empty();
  }

 private:
  // Moves QK on to its next KV tile, which may belong to the next work tile. Returns false when no
  // work is left.
  FAE_DEVICE bool next_step() {
    phase_ ^= 1;
    is_first_step_ = steps_left_ == 0;
    if (is_first_step_) {
      if (!work_tiles_.next()) return false;
      steps_left_ = uniform(work_tiles_.current().kv_tiles.count());
      work_tiles_.release_current();
      q_phase_ ^= 1;
    }
    --steps_left_;
    return true;
  }

  FAE_DEVICE void issue_qk(int tile) {
    hw::PipelineState<1> const q_pipeline(shared_.q_pipeline[tile], q_phase_);
    if (is_first_step_) q_pipeline.wait_full();
    if (tile == 0) k_pipeline_.wait_full();
    hw::fence_after_thread_sync();

    constexpr uint32_t kQk = instruction_descriptor(kElement, Major::K, Cfg::kTileKv);
    auto const q = operand<Major::K>(shared_.q[tile]);
    auto const k = operand<Major::K>(shared_.k[k_pipeline_.stage()]);
#pragma unroll
    for (int nth = 0; nth < k.kMmas; ++nth) {
      hw::mma_issue<kElement>(tmem_.scores(tile), q.descriptor(nth), k.descriptor(nth), kQk,
                              nth > 0);
    }

    if (steps_left_ == 0) hw::commit(shared_.q_pipeline[tile].empty[0]);
    if (tile == kQueryTiles - 1) release_when_done(shared_.k_pipeline, k_pipeline_);
    hw::commit(shared_.score_pipeline[tile].full[0]);
  }

  // PV belongs to the step before the one that QK and `phase_` have reached.
  FAE_DEVICE void issue_pv(int tile, bool accumulate) {
    if (tile == 0) v_pipeline_.wait_full();
    hw::PipelineState<1>(shared_.out_pipeline[tile], phase_ ^ 1).wait_empty();
    // The score stage is empty once softmax has replaced S by P.
    hw::PipelineState<1>(shared_.score_pipeline[tile], phase_).wait_empty();
    hw::fence_after_thread_sync();

    constexpr uint32_t kPv = instruction_descriptor(kElement, Major::MN, Cfg::kHeadDimV);
    auto const v = operand<Major::MN>(shared_.v[v_pipeline_.stage()]);
#pragma unroll
    for (int nth = 0; nth < v.kMmas; ++nth) {
      uint32_t const probs = tmem_.probs(tile) + nth * kMmaKBytes / 4;
      hw::mma_issue<kElement>(tmem_.out(tile), probs, v.descriptor(nth), kPv,
                              accumulate || nth > 0);
    }

    if (tile == kQueryTiles - 1) release_when_done(shared_.v_pipeline, v_pipeline_);
    hw::commit(shared_.out_pipeline[tile].full[0]);
  }

  template <Major kMajor, class Tile>
  static FAE_DEVICE auto operand(Tile const& tile) {
    return Operand<Tile, kElement, kMajor>(cute::cast_smem_ptr_to_uint(&tile));
  }

  template <int kStages>
  static FAE_DEVICE void release_when_done(Pipeline<kStages>& pipeline,
                                           hw::PipelineState<kStages>& state) {
    hw::commit(pipeline.empty[state.stage()]);
    state.advance();
  }

  typename Config::SharedStorage& shared_;
  Tmem const tmem_;
  WorkConsumer<typename Config::WorkInfo> work_tiles_;
  hw::PipelineState<Cfg::kKStages> k_pipeline_;
  hw::PipelineState<Cfg::kVStages> v_pipeline_;

  // Where QK stands. `phase_` is the parity of its step and `q_phase_` that of its work tile. Both
  // counts start at -1.
  uint32_t phase_ = 1;
  uint32_t q_phase_ = 1;
  int steps_left_ = 0;
  bool is_first_step_ = false;
};

}  // namespace fae::sm100
