// The warp that starts all MMAs of a forward block.
#pragma once

#include "kernels/sm100/forward/config.cuh"

namespace fae::sm100 {

template <class Cfg>
class ForwardMma {
  using Config = ForwardConfig<Cfg>;
  static constexpr Element kElement = Config::kElement;

 public:
  FAE_DEVICE ForwardMma(typename Config::SharedStorage& shared, TensorMemory memory)
      : shared_(shared),
        memory_(memory),
        items_(shared.work_pipeline),
        k_pipeline_(shared.k_pipeline),
        v_pipeline_(shared.v_pipeline) {}

  // Returns when no warp has any more use for tensor memory.
  FAE_DEVICE void run() {
    if (!next_step()) return;
    start_qk(0);
    start_qk(1);
    for (bool more = true; more;) {
      bool const adds = !opens_item_;
      more = next_step();
#pragma unroll
      for (int tile = 0; tile < kQueryTiles; ++tile) {
        start_pv(tile, adds);
        // This overwrites the P which that PV reads. Like CUTLASS's attention kernel, we count on
        // the tensor cores to take one thread's MMAs in order.
        if (more) start_qk(tile);
      }
    }
    // The correction warps finish with the tiles in order.
    hw::PipelineState<1>(shared_.out_pipeline[kQueryTiles - 1], phase_).wait_empty();
  }

 private:
  // Moves QK on to its next key tile, which may be another item's. False at the end.
  FAE_DEVICE bool next_step() {
    phase_ ^= 1;
    opens_item_ = steps_left_ == 0;
    if (opens_item_) {
      if (!items_.next()) return false;
      steps_left_ = uniform(items_.current().kv_tiles.size());
      items_.release_current();
      q_phase_ ^= 1;
    }
    --steps_left_;
    return true;
  }

  FAE_DEVICE void start_qk(int tile) {
    hw::PipelineState<1> const q_pipeline(shared_.q_pipeline[tile], q_phase_);
    if (opens_item_) q_pipeline.wait_full();
    if (tile == 0) k_pipeline_.wait_full();
    hw::fence_after_sync();

    constexpr uint32_t kQk = instruction_descriptor(kElement, Major::K, Cfg::kTileKv);
    auto const q = operand<Major::K>(shared_.q[tile]);
    auto const k = operand<Major::K>(shared_.k[k_pipeline_.stage()]);
#pragma unroll
    for (int nth = 0; nth < k.kMmas; ++nth) {
      hw::start_mma<kElement>(memory_.scores(tile), q.descriptor(nth), k.descriptor(nth), kQk,
                              nth > 0);
    }

    if (steps_left_ == 0) hw::commit(shared_.q_pipeline[tile].empty[0]);
    if (tile == kQueryTiles - 1) release_when_done(shared_.k_pipeline, k_pipeline_);
    hw::commit(shared_.score_pipeline[tile].full[0]);
  }

  // For the step before QK's.
  FAE_DEVICE void start_pv(int tile, bool adds) {
    if (tile == 0) v_pipeline_.wait_full();
    hw::PipelineState<1>(shared_.out_pipeline[tile], phase_ ^ 1).wait_empty();
    hw::PipelineState<1>(shared_.score_pipeline[tile], phase_)
        .wait_empty();  // S has been replaced by P
    hw::fence_after_sync();

    constexpr uint32_t kPv = instruction_descriptor(kElement, Major::MN, Cfg::kHeadDimV);
    auto const v = operand<Major::MN>(shared_.v[v_pipeline_.stage()]);
#pragma unroll
    for (int nth = 0; nth < v.kMmas; ++nth) {
      uint32_t const probs = memory_.probs(tile) + nth * kMmaDepthBytes / 4;
      hw::start_mma<kElement>(memory_.out(tile), probs, v.descriptor(nth), kPv, adds || nth > 0);
    }

    if (tile == kQueryTiles - 1) release_when_done(shared_.v_pipeline, v_pipeline_);
    hw::commit(shared_.out_pipeline[tile].full[0]);
  }

  template <Major kSum, class Tile>
  static FAE_DEVICE auto operand(Tile const& tile) {
    return Operand<Tile, kElement, kSum>(cute::cast_smem_ptr_to_uint(&tile));
  }

  template <int kStages>
  static FAE_DEVICE void release_when_done(Pipeline<kStages>& pipeline,
                                           hw::PipelineState<kStages>& cursor) {
    hw::commit(pipeline.empty[cursor.stage()]);
    cursor.advance();
  }

  typename Config::SharedStorage& shared_;
  TensorMemory const memory_;
  WorkConsumer<typename Config::WorkInfo> items_;
  hw::PipelineState<Cfg::kKStages> k_pipeline_;
  hw::PipelineState<Cfg::kVStages> v_pipeline_;

  // Of QK. The laps are the parities of its step and of its item, which count from -1.
  uint32_t phase_ = 1;
  uint32_t q_phase_ = 1;
  int steps_left_ = 0;
  bool opens_item_ = false;
};

}  // namespace fae::sm100
