// The backward kernel on mma.sync and cp.async, for sm80 and later. It follows FlashAttention 2: a
// CTA takes one work tile, keeps its K and V in shared memory and their gradients in registers, and
// visits one tile of Q and dO in each step of its main loop (schedule/backward_loop.h). dQ is added
// to the fp32 dq_acc with atomics. ' marks a transpose, and 1 to 3 are CTA-wide barriers.
//
//             1                                    2                       3
//   all warps |         S' = K Q', dP' = V dO',    |                       :  dQ = dS K,
//             |         then P' and dS' to shared  |                       :  added to dq_acc
//   dV warps  |                                    | load dO, dV += P' dO  :
//   dK warps  | load Q                             |          dK += dS' Q  :
//
//   barrier   after it
//   1         Q, dO and the row statistics have landed; P', dS' and the other stage are free
//   2         P' and dS' are complete; the row statistics and the bias are free
//   3         only with one stage: Q and dO are free, and the dK warps load both here instead
//
// The loads are for the next step. Only one half of the warps issues each, so that the other half
// keeps the tensor cores busy meanwhile. That is 5% faster on an H200 than sharing them evenly.
//
// P' and dS' pass through shared memory so that each product can be divided among the warps in its
// own way. Feeding them from registers would leave a warp only 16 keys, and need a third more reads
// per MMA.
#pragma once

#include "common/attention/softmax_backward.cuh"
#include "common/mma_sync/copy.cuh"
#include "common/mma_sync/mma.cuh"
#include "common/ptx/sync.cuh"
#include "common/schedule/backward_loop.h"
#include "common/schedule/dq_order.h"
#include "common/util/launch.cuh"
#include "kernels/sm80/backward/config.cuh"
#include "kernels/sm80/backward/dkv.cuh"
#include "kernels/sm80/find_work.cuh"

namespace fae::sm80 {

template <class Cfg>
class BackwardCta {
  using Config = BackwardConfig<Cfg>;
  static constexpr DType kDType = Cfg::kDType;
  static constexpr int kTileQ = Cfg::kTileQ;
  static constexpr int kTileKv = Cfg::kTileKv;
  static constexpr bool kTwoStages = Cfg::kQStages == 2;

  using ScoreGrid = WarpGrid<kTileKv, kTileQ, Cfg::kWarps>;
  using DqGrid = WarpGrid<kTileQ, Cfg::kHeadDim, Cfg::kWarps>;
  using DqTerms = Product<kDType, DqGrid::kSlabs, DqGrid::kCols>;
  using Loop = std::conditional_t<Cfg::kListsTiles, ListedLoop, BackwardLoop>;
  using WarpMask = std::conditional_t<Cfg::kListsTiles, ListedStepMask, StepMask>;
  using TileBias = BiasOf<Cfg, ScoreGrid::kCols, RowsAre::keys>;

 public:
  FAE_DEVICE BackwardCta(BackwardParams const& params, WorkTile const& work)
      : params_(params),
        work_(work),
        mask_(params.window, work.sequence),
        warp_(warp_index()),
        step_mask_(warp_mask()),
        dkv_(warp_) {}

  FAE_DEVICE void run() {
    Loop next = main_loop();
    if (!next.done()) start(next);
#pragma unroll 1
    for (int stage = 0; !next.done(); stage = (stage + 1) % Cfg::kQStages) {
      Loop const now = next;
      next.advance();
      step(now, next, stage);
    }
    dkv_.store(params_, work_);
  }

 private:
  FAE_DEVICE Loop main_loop() const {
    if constexpr (Cfg::kListsTiles) {
      return {params_.tile_lists, work_, params_.layout.group, params_.schedule.splits};
    } else {
      // Heads are always innermost: choosing at run time would take registers that the kernels for
      // the largest head sizes lack.
      return {mask_, work_, params_.layout.group, params_.loop_splits, kTileQ, kTileKv, true};
    }
  }

  FAE_DEVICE WarpMask warp_mask() const {
    if constexpr (Cfg::kListsTiles) {
      return {.first = 0, .last = 1};
    } else {
      return {mask_, first_own_key(), ScoreGrid::kRows, kTileQ};
    }
  }

  FAE_DEVICE void start(Loop const& first) const {
    load_keys(params_.k, shared_.k());
    load_keys(params_.v, shared_.v());
    if (dkv_.holds_dk()) {
      load_queries(params_.q, first, shared_.q(0));
    } else {
      load_queries(params_.dout, first, shared_.dout(0));
      load_bias(first);
    }
    if (warp_ == 0) shared_.stats().store(fetch_stats(first));
  }

  FAE_DEVICE void step(Loop const& now, Loop const& next, int stage) {
    bool const dk_warp_loads = !next.done() && dkv_.holds_dk();
    bool const dv_warp_loads = !next.done() && !dkv_.holds_dk();
    bool const loads_stats = !next.done() && warp_ == 0;

    finish_loads();
    if (kTwoStages && dk_warp_loads) load_queries(params_.q, next, shared_.q(1 - stage));
    if (ScoreGrid::employs(warp_)) differentiate_softmax(now, stage);

    __syncthreads();
    typename Config::Stats::Fetched stats;
    if (loads_stats) stats = fetch_stats(next);
    if (kTwoStages && dv_warp_loads) load_queries(params_.dout, next, shared_.dout(1 - stage));
    if (dv_warp_loads) load_bias(next);
    dkv_.add_step(stage);
    if (loads_stats) shared_.stats().store(stats);

    if constexpr (!kTwoStages) {
      __syncthreads();
      if (dk_warp_loads) {
        load_queries(params_.q, next, shared_.q(0));
        load_queries(params_.dout, next, shared_.dout(0));
      }
    }
    add_to_dq(now);
  }

  template <class Tile>
  FAE_DEVICE void load_keys(TensorView const& tensor, Tile tile) const {
    GlobalTiles<Tile, Config::kThreads>(tensor, work_.sequence.batch, work_.sequence.k, work_.head)
        .load(work_.tile, tile);
  }

  // One half of the warps calls this.
  template <class Tile>
  FAE_DEVICE void load_queries(TensorView const& tensor, Loop const& at, Tile tile) const {
    GlobalTiles<Tile, Config::kThreads / 2>(tensor, work_.sequence.batch, work_.sequence.q,
                                            at.head())
        .load(at.q_tile(), tile);
  }

  FAE_DEVICE void load_bias(Loop const& at) const {
    shared_.bias().template load<Config::kThreads / 2>(params_.bias, work_.sequence, at.head(),
                                                       at.q_tile(), work_.tile);
  }

  FAE_DEVICE auto fetch_stats(Loop const& at) const {
    return fae::fetch_stats<kTileQ>(params_, work_.sequence, at.head(), at.q_tile() * kTileQ);
  }

  // The first key of this warp's block of S'.
  FAE_DEVICE int first_own_key() const {
    return work_.tile * kTileKv + ScoreGrid::coord(warp_).row;
  }

  FAE_DEVICE TileBias bias_at(Loop const& at, TileCoord coord) const {
    if constexpr (Cfg::kBiasStages > 0) {
      return shared_.bias().template read<ScoreGrid::kCols, RowsAre::keys>(
          {coord.row - work_.tile * kTileKv, coord.col - at.q_tile() * kTileQ});
    } else {
      return {params_.bias, work_.sequence, at.head(), coord};
    }
  }

  // Leaves P' and dS' in shared memory.
  FAE_DEVICE void differentiate_softmax(Loop const& at, int stage) const {
    constexpr int kSlabs = ScoreGrid::kSlabs;
    constexpr int kCols = ScoreGrid::kCols;
    TileCoord const origin = ScoreGrid::coord(warp_);
    Product<kDType, kSlabs, kCols> scores, dprobs;
    scores.template add<Cfg::kHeadDim>(rows_as<Operand::a>(shared_.k(), origin.row),
                                       rows_as<Operand::b>(shared_.q(stage), origin.col));
    dprobs.template add<Cfg::kHeadDimV>(rows_as<Operand::a>(shared_.v(), origin.row),
                                        rows_as<Operand::b>(shared_.dout(stage), origin.col));

    bool const needs_mask = step_mask_.needs_mask(at);
    PackedSlabs<kSlabs, kCols> probs, dscores;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      TileCoord const coord = {first_own_key() + slab * kBlock, at.q_tile() * kTileQ + origin.col};
      auto const& stats = shared_.stats();
      SoftmaxGradient<kDType, Cfg::kPath, kCols, TileBias> softmax(params_, stats.has_large_lse);
      softmax.place(mask_, work_.sequence.batch, at.head(), coord, needs_mask);
      if constexpr (Cfg::kListsTiles) {
        if (needs_mask) softmax.add_block_mask(work_.sequence.batch, at.head(), coord);
        softmax.set_bias(bias_at(at, coord));
      }
      probs.slabs[slab] = softmax.probabilities(
          scores[slab], stats.template lse_of<kCols>(origin.col, lane_index()));
      dscores.slabs[slab] = softmax.score_gradient(
          scores[slab], dprobs[slab], stats.template delta_of<kCols>(origin.col, lane_index()));
    }
    probs.store(shared_.probs(), origin);
    dscores.store(shared_.dscores(), origin);
  }

  // Computes dQ = dS K and adds it to dq_acc. In deterministic mode, the key tiles do so in the
  // order of their ranks (schedule/dq_order.h).
  FAE_DEVICE void add_to_dq(Loop const& at) const {
    TileCoord const origin = DqGrid::coord(warp_);
    DqTerms terms;
    if (DqGrid::employs(warp_)) {
      terms.template add<kTileKv>(cols_as<Operand::a>(shared_.dscores(), origin.row),
                                  cols_as<Operand::b>(shared_.k(), origin.col));
    }
    if (params_.dq_order == DqOrder::deterministic) {
      if (threadIdx.x == 0) semaphore_wait(semaphore_of(at), dq_rank(at));
      __syncthreads();
    }
    if (DqGrid::employs(warp_)) add_atomically(terms, at, origin);
    if (params_.dq_order == DqOrder::deterministic) {
      __syncthreads();
      if (threadIdx.x == 0) semaphore_release(semaphore_of(at));
    }
  }

  FAE_DEVICE int dq_rank(Loop const& at) const {
    if (Cfg::kListsTiles && params_.tile_lists.writers) {
      return params_.tile_lists.dq_rank(work_.sequence.batch, at.head(), at.q_tile(), work_.tile);
    }
    return DqRanks(mask_, kTileQ, kTileKv).at(at.q_tile(), work_.tile).rank >>
           params_.dq_parts_log2;
  }

  FAE_DEVICE void add_atomically(DqTerms const& terms, Loop const& at, TileCoord origin) const {
    int const rows_left = work_.sequence.q.len - at.q_tile() * kTileQ - origin.row;
    float* const sums = params_.dq_acc.slab(at.head(), first_dq_slab(at) + origin.row / kBlock) +
                        origin.col * kBlock + lane_index();
#pragma unroll
    for (int slab = 0; slab < DqGrid::kSlabs; ++slab) {
      if (slab * kBlock >= rows_left) break;  // the next slab is another sequence's
#pragma unroll
      for (int i = 0; i < terms[slab].kSize; ++i) {
        atomicAdd(sums + slab * kBlock * Cfg::kHeadDim + 32 * i, terms[slab][i]);
      }
    }
  }

  FAE_DEVICE int first_dq_slab(Loop const& at) const {
    return params_.first_dq_slab(work_) + at.q_tile() * (kTileQ / kBlock);
  }

  FAE_DEVICE int* semaphore_of(Loop const& at) const {
    return params_.semaphores_of(at.head(), first_dq_slab(at));
  }

  BackwardParams const& params_;
  WorkTile const& work_;
  Config shared_;
  Mask mask_;
  int warp_;
  WarpMask step_mask_;
  DkvAccumulator<Cfg> dkv_;
};

// One thread calls this. Returns false if no work tile is left.
template <class Cfg>
FAE_DEVICE bool fetch_work(BackwardParams const& params, WorkTile& work) {
  // In deterministic mode a CTA waits for earlier work tiles, so those must have started. The GPU
  // promises no order of blockIdx, so the index then comes from a counter.
  int const item = params.dq_order == DqOrder::deterministic
                       ? atomicAdd(&params.schedule.queue->next_work, 1)
                       : blockIdx.x;
  if (!has_work<Cfg>(params, item)) return false;
  work = find_work<Cfg>(params, item);
  return true;
}

template <class Cfg>
__global__ void __launch_bounds__(BackwardConfig<Cfg>::kThreads, 1)
    backward_kernel(__grid_constant__ BackwardParams const params) {
  WorkTile& work = BackwardConfig<Cfg>().work();
  bool const has_work = __syncthreads_or(threadIdx.x == 0 && fetch_work<Cfg>(params, work));
  if (has_work) BackwardCta<Cfg>(params, work).run();
}

template <class Cfg>
cudaError_t launch_backward(BackwardParams const& params, cudaStream_t stream) {
  using Config = BackwardConfig<Cfg>;
  return launch<backward_kernel<Cfg>>({.grid = dim3(params.schedule.max_work_tiles),
                                       .threads = Config::kThreads,
                                       .smem_bytes = Config::kBytes},
                                      stream, params);
}

}  // namespace fae::sm80
