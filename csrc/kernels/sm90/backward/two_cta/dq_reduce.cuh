// Computes one consumer's columns of dQ in the two-CTA backward kernel, and reduces them into
// global memory. Shared memory has no space for an epilogue stage, so they go there straight from
// the registers, with vector atomics unless this key tile is the first or the last writer
// (schedule/dq_order.h).
#pragma once

#include "common/ptx/memory.cuh"
#include "kernels/sm90/backward/mma.cuh"
#include "kernels/sm90/backward/two_cta/config.cuh"

namespace fae::sm90 {

// kFirstCol counts within the CTA's half of the columns.
template <class Cfg, int kFirstCol, int kCols>
class DqReduce {
  using Config = TwoCtaConfig<Cfg>;
  using Loop = typename Config::WorkInfo::Loop;
  using WorkInfo = typename Config::WorkInfo;

 public:
  using Terms = Fragment<kCols>;

  // `warp` counts within the warpgroup.
  FAE_DEVICE DqReduce(BackwardParams const& params, typename Config::SharedStorage& shared,
                      int warp, int lane)
      : params_(params), shared_(shared), warp_(warp), lane_(lane) {}

  FAE_DEVICE void begin_work_tile(WorkInfo const& item) {
    dq_writers_ = item.dq_writers;
    first_slab_ = uniform(item.first_slab(params_, 0)) + warp_;
    rows_ = uniform(item.work.sequence.q.len) - 16 * warp_;
    q_tile_ = -1;
  }

  // A step's dQ is computed during the next step, when the other CTA's dS has arrived.
  FAE_DEVICE void defer(Loop const& step) {
    head_ = step.head();
    q_tile_ = step.q_tile();
  }
  FAE_DEVICE bool is_pending() const { return q_tile_ >= 0; }

  // Points at the stage of the first step whose dQ has not been started.
  FAE_DEVICE PipelineState<2> const& dscores_pipeline() const { return dscores_pipeline_; }

  // Issues the pending dQ as two groups of MMAs: dS K over this CTA's keys, and over the other's.
  // The last writer starts from the other key tiles' sum instead of zero.
  FAE_DEVICE void start(Terms& terms) {
    semaphore_pipeline_.wait_full();
    semaphore_pipeline_.advance();
    if (dq_writers_.finishes(q_tile_) && !dq_writers_.stores(q_tile_) && has_rows()) {
      load_blocks(terms, dq_acc(), lane_);
    } else {
      terms.clear();
    }
    int const stage = dscores_pipeline_.wait_full();
    dscores_pipeline_.advance();
    issue_ds_k<Cfg::kDType>(Accumulate::yes, terms, shared_.dscores[stage], shared_.k,
                            {0, first_col()});
    issue_ds_k<Cfg::kDType>(Accumulate::yes, terms, shared_.peer_dscores[stage], shared_.peer_k,
                            {0, kFirstCol});
  }

  // Writes the pending dQ, once its MMAs are complete.
  FAE_DEVICE void write(Terms const& terms, WorkInfo const& item) {
    if (has_rows()) {
      if (dq_writers_.finishes(q_tile_)) {
        store_finished(terms, item.work.sequence);
        if (!dq_writers_.stores(q_tile_)) discard_lines<Accumulator::kSlabRows * kCols>(dq_acc());
      } else if (dq_writers_.stores(q_tile_)) {
        store_blocks(terms, dq_acc(), lane_);
      } else {
        add_to_dq_acc(terms);
      }
    }
    dq_written_pipeline_.publish();
  }

  // Computes and writes the dQ of a work tile's last step, which is the last use of its K.
  FAE_DEVICE void end_work_tile(PipelineState<1>& k_pipeline, WorkInfo const& item) {
    Terms terms;
    start(terms);
    wgmma_wait<0>(terms);
    k_pipeline.release();
    write(terms, item);
  }

 private:
  static FAE_DEVICE int first_col() { return Config::half() * Config::kDqCols + kFirstCol; }

  // Slabs past the sequence's end belong to the next one.
  FAE_DEVICE bool has_rows() const { return q_tile_ * Cfg::kTileQ < rows_; }

  FAE_DEVICE float* dq_acc() const {
    return params_.dq_acc.slab(head_, first_slab_ + q_tile_ * kWarpgroupWarps) +
           first_col() * Accumulator::kSlabRows;
  }

  FAE_DEVICE void add_to_dq_acc(Terms const& terms) const {
    float* const first = dq_acc() + 4 * lane_;
#pragma unroll
    for (int i = 0; i < Terms::kSize; i += 4) {
      red_add(first + 32 * i, {terms[i], terms[i + 1], terms[i + 2], terms[i + 3]});
    }
  }

  FAE_DEVICE void store_finished(Terms const& terms, Sequence const& sequence) const {
    auto const packed = pack<Cfg::kDType>(terms, {params_.score.scale, params_.score.scale});
    int const col = first_col() + 2 * (lane_ & 3);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int const row = q_tile_ * Cfg::kTileQ + (lane_ >> 2) + 8 * half;
      uint16_t* const first =
          params_.dq.at(sequence.batch, sequence.q.start + 16 * warp_ + row, head_) + col;
      int const extent = row < rows_ ? params_.dq.cols - col : 0;
#pragma unroll
      for (int block = 0; block < kCols / 8; ++block) {
        if (8 * block < extent)
          reinterpret_cast<uint32_t*>(first)[4 * block] = packed.v[2 * block + half];
      }
    }
  }

  BackwardParams const& params_;
  typename Config::SharedStorage& shared_;
  int const warp_;
  int const lane_;
  PipelineState<2> dscores_pipeline_{shared_.dscores_pipeline};
  PipelineState<2> semaphore_pipeline_{shared_.semaphore_pipeline};
  PipelineState<2> dq_written_pipeline_{shared_.dq_written_pipeline};
  DqWriters dq_writers_;
  int first_slab_;  // the warp's, in the sequence's first query tile
  int rows_;        // of the sequence, from that slab on
  int head_;
  int q_tile_;  // of the pending dQ, or -1
};

}  // namespace fae::sm90
