// The backward pass on mma.sync. A block keeps one tile of K and V in shared memory and their
// gradients in registers, and meets one tile of Q and dO in each step. (' is a transpose.)
//
//   all warps    | S' = K Q'  dP' = V dO' |               | dQ = dS K, added to dq_acc |
//                | P' and dS' to shared   |               |                            |
//   first half   |                        | dV += P' dO   |                            |
//   second half  |                        | dK += dS' Q   |                            |
//   copy         | next Q, dO (2 stages)  .               | next Q, dO (1 stage)       |
//                1                        2               3                            1
//
//   barrier   after it
//   1         Q, dO and the row statistics have landed; P', dS' and the other stage are free
//   2         P' and dS' are complete; the row statistics are free
//   3         only with one stage: Q and dO are free
//
// P' and dS' cross shared memory so that each product can be split among the warps in its own way.
// Feeding them from registers would leave a warp 16 keys, and cost a third more reads per MMA.
#pragma once

#include "common/backward_walk.h"
#include "common/launch.cuh"
#include "common/softmax_gradient.cuh"
#include "common/sync.cuh"
#include "sm80/copy.cuh"
#include "sm80/warp_grid.cuh"

namespace fae::sm80 {

template <class Row>
struct BackwardLayout {
  static constexpr int kThreads = 32 * Row::kWarps;

  using KTile = SharedTile<Row::kTileKv, Row::kHeadDim>;
  using VTile = SharedTile<Row::kTileKv, Row::kHeadDimV>;
  using QTile = SharedTile<Row::kTileQ, Row::kHeadDim>;
  using DoutTile = SharedTile<Row::kTileQ, Row::kHeadDimV>;
  using ScoreTile = SharedTile<Row::kTileKv, Row::kTileQ>;
  using Stats = RowStats<Row::kTileQ>;

  static constexpr int kStageBytes = QTile::kBytes + DoutTile::kBytes;
  static constexpr int kKOffset = 0;
  static constexpr int kVOffset = kKOffset + KTile::kBytes;
  static constexpr int kStagesOffset = kVOffset + VTile::kBytes;
  static constexpr int kProbsOffset = kStagesOffset + Row::kQStages * kStageBytes;
  static constexpr int kDscoresOffset = kProbsOffset + ScoreTile::kBytes;
  static constexpr int kStatsOffset = kDscoresOffset + ScoreTile::kBytes;
  static constexpr int kWorkOffset = kStatsOffset + sizeof(Stats);
  static constexpr int kBytes = kWorkOffset + sizeof(Work);
  static_assert(Row::kQStages == 1 || Row::kQStages == 2);
  static_assert(kBytes <= Row::kSmemKb * 1024);

  uint32_t base = dynamic_shared_memory();

  FAE_DEVICE KTile k() const { return {base + kKOffset}; }
  FAE_DEVICE VTile v() const { return {base + kVOffset}; }
  FAE_DEVICE QTile q(int stage) const { return {base + kStagesOffset + stage * kStageBytes}; }
  FAE_DEVICE DoutTile dout(int stage) const { return {q(stage).address + QTile::kBytes}; }
  FAE_DEVICE ScoreTile probs() const { return {base + kProbsOffset}; }
  FAE_DEVICE ScoreTile dscores() const { return {base + kDscoresOffset}; }
  FAE_DEVICE Stats& stats() const { return shared_at<Stats>(base + kStatsOffset); }
  FAE_DEVICE Work& work() const { return shared_at<Work>(base + kWorkOffset); }
};

// One block's tile of keys.
template <class Row>
class KeyTile {
  using Layout = BackwardLayout<Row>;
  static constexpr DType kDType = Row::kDType;
  static constexpr int kWarps = Row::kWarps;
  static constexpr int kTileQ = Row::kTileQ;
  static constexpr int kTileKv = Row::kTileKv;

  using ScoreGrid = WarpGrid<kTileKv, kTileQ, kWarps>;
  using DqGrid = WarpGrid<kTileQ, Row::kHeadDim, kWarps>;
  using DkGrid = WarpGrid<kTileKv, Row::kHeadDim, kWarps / 2>;
  // dV is split as dK is, and uses the first columns of the same registers.
  static constexpr int kDvCols = Row::kHeadDimV / DkGrid::kAcross;
  static_assert(DkGrid::kDown * DkGrid::kAcross == kWarps / 2);
  static_assert(kDvCols % kBlock == 0 && kDvCols <= DkGrid::kCols);

 public:
  FAE_DEVICE KeyTile(BackwardParams const& params, Work const& work)
      : params_(params),
        work_(work),
        mask_(params.window, work.sequence),
        warp_(warp_index()),
        uncut_q_tiles_(mask_
                           .query_tiles(work.tile * kTileKv + ScoreGrid::corner(warp_).row,
                                        ScoreGrid::kRows, kTileQ)
                           .uncut) {}

  FAE_DEVICE void run() {
    BackwardWalk walk(mask_, work_, params_.geometry.group, params_.schedule.splits, kTileQ,
                      kTileKv);
    if (!walk.done()) {
      key_tiles<typename Layout::KTile>(params_.k).load(work_.tile, shared_.k());
      key_tiles<typename Layout::VTile>(params_.v).load(work_.tile, shared_.v());
      load_queries(walk, 0);
      if (loads_stats()) shared_.stats().store(fetch_stats(walk));
    }

#pragma unroll 1
    for (int stage = 0; !walk.done(); stage = (stage + 1) % Row::kQStages) {
      BackwardWalk const step = walk;
      walk.advance();
      bool const more = !walk.done();

      finish_loads();
      if (Row::kQStages == 2 && more) load_queries(walk, 1 - stage);
      if (ScoreGrid::employs(warp_)) differentiate_softmax(step, stage);
      __syncthreads();

      typename Layout::Stats::Fetched next_stats;
      if (more && loads_stats()) next_stats = fetch_stats(walk);
      add_to_dk_or_dv(stage);
      if (more && loads_stats()) shared_.stats().store(next_stats);
      if constexpr (Row::kQStages == 1) {
        __syncthreads();
        if (more) load_queries(walk, 0);
      }
      add_to_dq(step);
    }

    if (params_.schedule.splits > 1) {
      store_partial_sums();
    } else {
      store_gradients();
    }
  }

 private:
  template <class Tile>
  FAE_DEVICE auto key_tiles(Rows const& tensor) const {
    return GlobalTiles<Tile, Layout::kThreads>(tensor, work_.sequence.batch, work_.sequence.k,
                                               work_.head);
  }

  template <class Tile>
  FAE_DEVICE auto query_tiles(Rows const& tensor, int head) const {
    return GlobalTiles<Tile, Layout::kThreads>(tensor, work_.sequence.batch, work_.sequence.q,
                                               head);
  }

  FAE_DEVICE void load_queries(BackwardWalk const& step, int stage) const {
    query_tiles<typename Layout::QTile>(params_.q, step.head())
        .load(step.q_tile(), shared_.q(stage));
    query_tiles<typename Layout::DoutTile>(params_.dout, step.head())
        .load(step.q_tile(), shared_.dout(stage));
  }

  FAE_DEVICE bool loads_stats() const { return warp_ == 0; }

  FAE_DEVICE auto fetch_stats(BackwardWalk const& step) const {
    return Layout::Stats::fetch(params_, work_.sequence, step.head(), step.q_tile() * kTileQ);
  }

  // Leaves P' and dS' in shared memory.
  FAE_DEVICE void differentiate_softmax(BackwardWalk const& step, int stage) const {
    constexpr int kSlabs = ScoreGrid::kSlabs;
    constexpr int kCols = ScoreGrid::kCols;
    Corner const share = ScoreGrid::corner(warp_);
    Product<kDType, kSlabs, kCols> scores, dprobs;
    scores.template add<Row::kHeadDim>(rows_as<Operand::a>(shared_.k(), share.row),
                                       rows_as<Operand::b>(shared_.q(stage), share.col));
    dprobs.template add<Row::kHeadDimV>(rows_as<Operand::a>(shared_.v(), share.row),
                                        rows_as<Operand::b>(shared_.dout(stage), share.col));

    bool const cut = !uncut_q_tiles_.contains(step.q_tile());
    PackedSlabs<kSlabs, kCols> probs, dscores;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      Corner const corner = {work_.tile * kTileKv + share.row + slab * kBlock,
                             step.q_tile() * kTileQ + share.col};
      SoftmaxGradient<kDType, Row::kPath, kCols> const gradient(
          params_, mask_, work_.sequence.batch, step.head(), corner, share.col);
      probs.slabs[slab] = gradient.probabilities(scores[slab], shared_.stats(), cut);
      dscores.slabs[slab] = gradient.score_gradient(scores[slab], dprobs[slab], shared_.stats());
    }
    probs.store(shared_.probs(), share);
    dscores.store(shared_.dscores(), share);
  }

  // Warps w and w + kWarps / 2 share a tensor core, so the halves' work may differ.
  FAE_DEVICE bool holds_dk() const { return warp_ >= kWarps / 2; }

  FAE_DEVICE Corner dk_share() const { return DkGrid::corner(warp_ % (kWarps / 2u)); }
  FAE_DEVICE Corner dv_share() const {
    return {dk_share().row, div_down(dk_share().col, DkGrid::kCols) * kDvCols};
  }

  FAE_DEVICE void add_to_dk_or_dv(int stage) {
    if (holds_dk()) {
      sum_.template add<kTileQ>(rows_as<Operand::a>(shared_.dscores(), dk_share().row),
                                cols_as<Operand::b>(shared_.q(stage), dk_share().col));
    } else {
      sum_.template add<kTileQ, kDvCols>(rows_as<Operand::a>(shared_.probs(), dv_share().row),
                                         cols_as<Operand::b>(shared_.dout(stage), dv_share().col));
    }
  }

  FAE_DEVICE void add_to_dq(BackwardWalk const& step) const {
    Corner const share = DqGrid::corner(warp_);
    Product<kDType, DqGrid::kSlabs, DqGrid::kCols> terms;
    if (DqGrid::employs(warp_)) {
      terms.template add<kTileKv>(cols_as<Operand::a>(shared_.dscores(), share.row),
                                  cols_as<Operand::b>(shared_.k(), share.col));
    }

    Span const queries = work_.sequence.q;
    int const first_row = step.q_tile() * kTileQ;
    int const first_slab =
        params_.dq_acc.first_slab(work_.sequence.batch, queries.start) + first_row / kBlock;
    if (params_.dq_turns) {
      if (threadIdx.x == 0) {
        wait_for_turn(params_.turns_of(step.head(), first_slab),
                      dq_turn(mask_, step.q_tile(), work_.tile, kTileQ, kTileKv));
      }
      __syncthreads();
    }
    float* const lane_sums = params_.dq_acc.slab(step.head(), first_slab + share.row / kBlock) +
                             share.col * kBlock + lane_index();
#pragma unroll
    for (int slab = 0; slab < DqGrid::kSlabs; ++slab) {
      if (!DqGrid::employs(warp_) || first_row + share.row + slab * kBlock >= queries.len) break;
#pragma unroll
      for (int i = 0; i < terms[slab].kSize; ++i) {
        atomicAdd(lane_sums + slab * kBlock * Row::kHeadDim + 32 * i, terms[slab][i]);
      }
    }
    if (params_.dq_turns) {
      __syncthreads();
      if (threadIdx.x == 0) end_turn(params_.turns_of(step.head(), first_slab));
    }
  }

  template <int kCols>
  static FAE_DEVICE Fragment<kCols> first_cols(Fragment<DkGrid::kCols> const& values) {
    Fragment<kCols> first;
#pragma unroll
    for (int i = 0; i < first.kSize; ++i) first[i] = values[i];
    return first;
  }

  FAE_DEVICE void store_partial_sums() const {
    if (holds_dk()) {
      store_part<DkGrid::kCols>(params_.dk_acc, dk_share());
    } else {
      store_part<kDvCols>(params_.dv_acc, dv_share());
    }
  }

  template <int kCols>
  FAE_DEVICE void store_part(Accumulator const& acc, Corner share) const {
    Span const keys = work_.sequence.k;
#pragma unroll
    for (int slab = 0; slab < DkGrid::kSlabs; ++slab) {
      int const row = work_.tile * kTileKv + share.row + slab * kBlock;
      if (row >= keys.len) break;
      int const acc_slab = acc.first_slab(work_.sequence.batch, keys.start) + row / kBlock;
      store_blocks(first_cols<kCols>(sum_[slab]),
                   acc.slab(work_.head, acc_slab, work_.split) + share.col * kBlock);
    }
  }

  // Through the rooms of K and V, so that the global writes are whole rows.
  FAE_DEVICE void store_gradients() const {
    __syncthreads();  // the last dQ is still reading K
    if (holds_dk()) {
      stage_sum<DkGrid::kCols>(shared_.k(), dk_share(), params_.score.scale);
    } else {
      stage_sum<kDvCols>(shared_.v(), dv_share(), params_.dropout.keep_scale);
    }
    __syncthreads();
    key_tiles<typename Layout::KTile>(params_.dk).store(work_.tile, shared_.k());
    key_tiles<typename Layout::VTile>(params_.dv).store(work_.tile, shared_.v());
  }

  template <int kCols, class Tile>
  FAE_DEVICE void stage_sum(Tile tile, Corner share, float scale) const {
#pragma unroll
    for (int slab = 0; slab < DkGrid::kSlabs; ++slab) {
      Fragment<kCols> values = first_cols<kCols>(sum_[slab]);
      values.scale_rows({scale, scale});
      tile.store(pack<kDType>(values), {share.row + slab * kBlock, share.col});
    }
  }

  BackwardParams const& params_;
  Work const& work_;
  Layout shared_;
  Mask mask_;
  int warp_;
  Range uncut_q_tiles_;
  Product<kDType, DkGrid::kSlabs, DkGrid::kCols> sum_;  // dK or dV
};

// By one thread. Returns false if no item is left.
FAE_DEVICE bool claim_work(BackwardParams const& params, Work& work) {
  // A deterministic block waits for earlier items, so those must have started. Only a counter
  // promises that.
  int const item = params.dq_turns ? atomicAdd(&params.schedule.queue->next_item, 1) : blockIdx.x;
  if (item >= params.schedule.items(params.geometry)) return false;
  work = params.schedule.work(params.geometry, item);
  return true;
}

template <class Row>
__global__ void __launch_bounds__(BackwardLayout<Row>::kThreads, 1)
    backward_kernel(__grid_constant__ BackwardParams const params) {
  Work& work = BackwardLayout<Row>().work();  // shared, since the main loop has no spare register
  if (__syncthreads_or(threadIdx.x == 0 && claim_work(params, work))) {
    KeyTile<Row>(params, work).run();
  }
}

template <class Row>
cudaError_t launch_backward(BackwardParams const& params, cudaStream_t stream) {
  using Layout = BackwardLayout<Row>;
  return launch<backward_kernel<Row>>({.blocks = dim3(params.schedule.max_items),
                                       .threads = Layout::kThreads,
                                       .smem_bytes = Layout::kBytes},
                                      stream, params);
}

}  // namespace fae::sm80
