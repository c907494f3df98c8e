// The kernel for the gradient of attn_bias, on mma.sync and cp.async, for every GPU. That gradient
// is dS, summed along the axes over which the bias is broadcast. A CTA keeps a tile of the sum in
// registers, and each step of its main loop (attention/dbias_steps.cuh) recomputes one term. So it
// needs neither atomics nor a buffer for dS. ' marks a transpose, and 1 and 2 are CTA-wide
// barriers.
//
//                1                          2
//   compute      | S = Q K', log2(P)        | P, dP = dO V', sum += P * (dP - delta)
//   one stage    | load dO, V               | load the next Q and K
//   two stages   | load the next Q K dO V
//
//   barrier   after it
//   1         Q and K have landed; with two stages, so have dO and V
//   2         dO and V have landed, and Q and K are free. Two stages do not need it.
//
// Q, dO and the bias are loaded only if they differ from the step before. The loads run ahead from
// one tile of dbias to the next, which matters where a tile has few terms.
//
// The first half of the warps loads Q and dO, and the second half K and V. That halves the address
// arithmetic of each. With two stages, the second half computes S before it loads, so that one half
// keeps the tensor cores busy while the other loads.
#pragma once

#include "common/attention/dbias_term.cuh"
#include "common/mma_sync/copy.cuh"
#include "common/util/launch.cuh"
#include "kernels/sm80/dbias/bias_tile.cuh"
#include "kernels/sm80/dbias/epilogue.cuh"

namespace fae::sm80 {

template <class Cfg>
class DbiasCta {
  using Shared = DbiasConfig<Cfg>;
  using Grid = typename Shared::Grid;
  using WarpTile = typename Shared::WarpTile;
  using Step = dbias::Step;
  static constexpr bool kTwoStages = Cfg::kStages == 2;
  static constexpr int kCols = Grid::kCols;

  // A step, and where its inputs are.
  struct Inputs : Step {
    Sequence sequence;
    bool has_new_queries;
    bool has_new_bias;
    int q_stage;
    int kv_stage;
  };

 public:
  FAE_DEVICE explicit DbiasCta(BackwardParams const& params)
      : params_(params), warp_(warp_index()), origin_(Grid::coord(warp_)) {}

  FAE_DEVICE void run(Range tiles, int split) {
    dbias::Steps<Cfg::kTileQ, Cfg::kTileKv> steps(params_, tiles, split);
    Inputs next = inputs_of(steps.next(), {{.tile = Step::kEnd, .scores = {.batch = -1}}});
    if (next.exists()) start(next);
#pragma unroll 1
    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
      WarpTile sums;
#pragma unroll 1
      while (next.tile == tile) {
        Inputs const now = next;
        next = inputs_of(steps.next(), now);
        step(now, next, sums);
      }
      DbiasEpilogue<Cfg>(params_.dbias, tile, split, origin_).store(sums);
    }
  }

 private:
  FAE_DEVICE Inputs inputs_of(Step const& step, Inputs const& before) const {
    if (!step.exists()) return {step};
    TileIndex const own = step.scores, other = before.scores;
    bool const new_rows = own.q_tile != other.q_tile;
    bool const new_queries = new_rows || own.batch != other.batch || own.head != other.head;
    return {step,
            dbias::sequence_of(params_, own.batch),
            new_queries,
            step.tile != before.tile || new_rows || own.kv_tile != other.kv_tile,
            kTwoStages ? before.q_stage ^ new_queries : 0,
            kTwoStages ? before.kv_stage ^ 1 : 0};
  }

  FAE_DEVICE void start(Inputs const& first) {
    load_q_and_k(first);
    if (kTwoStages) load_dout_and_v(first);
    if (kTwoStages) fetch_stats(first);
  }

  FAE_DEVICE void step(Inputs const& now, Inputs const& next, WarpTile& sums) {
    if (now.has_new_bias) bias_.load(params_, now.scores, origin_);
    if (kTwoStages && now.has_new_queries) store_stats();

    finish_loads();
    if (!kTwoStages) load_dout_and_v(now);
    if (kTwoStages && next.exists() && loads_queries()) load_q_and_dout(next);
    fetch_stats(kTwoStages ? next : now);
    WarpTile scores;
    scores.template add<Cfg::kHeadDim>(rows_as<Operand::a>(shared_.q(now.q_stage), origin_.row),
                                       rows_as<Operand::b>(shared_.k(now.kv_stage), origin_.col));
    if (kTwoStages && next.exists() && !loads_queries()) load_k_and_v(next);
    if (!kTwoStages && now.has_new_queries) store_stats();
    to_exponents(now, scores);

    if (!kTwoStages) {
      finish_loads();
      if (next.exists()) load_q_and_k(next);
    }
    add_term(now, scores, sums);
  }

  FAE_DEVICE bool loads_queries() const { return warp_ < Cfg::kWarps / 2; }

  // All warps call these two, and each half loads one tensor.
  FAE_DEVICE void load_q_and_k(Inputs const& at) const {
    loads_queries() ? load_queries(params_.q, at, shared_.q(at.q_stage))
                    : load_keys(params_.k, at, shared_.k(at.kv_stage));
  }
  FAE_DEVICE void load_dout_and_v(Inputs const& at) const {
    loads_queries() ? load_queries(params_.dout, at, shared_.dout(at.q_stage))
                    : load_keys(params_.v, at, shared_.v(at.kv_stage));
  }

  // One half of the warps calls each of the rest.
  FAE_DEVICE void load_q_and_dout(Inputs const& at) const {
    load_queries(params_.q, at, shared_.q(at.q_stage));
    load_queries(params_.dout, at, shared_.dout(at.q_stage));
  }
  FAE_DEVICE void load_k_and_v(Inputs const& at) const {
    load_keys(params_.k, at, shared_.k(at.kv_stage));
    load_keys(params_.v, at, shared_.v(at.kv_stage));
  }

  template <class Tile>
  FAE_DEVICE void load_queries(TensorView const& tensor, Inputs const& at, Tile tile) const {
    if (!at.has_new_queries) return;
    GlobalTiles<Tile, Shared::kThreads / 2>(tensor, at.scores.batch, at.sequence.q, at.scores.head)
        .load(at.scores.q_tile, tile);
  }

  template <class Tile>
  FAE_DEVICE void load_keys(TensorView const& tensor, Inputs const& at, Tile tile) const {
    int const kv_head = params_.dbias.schedule.group.quotient(at.scores.head);
    GlobalTiles<Tile, Shared::kThreads / 2>(tensor, at.scores.batch, at.sequence.k, kv_head)
        .load(at.scores.kv_tile, tile);
  }

  // With two stages, the statistics are fetched a step ahead. The heads that have only one are
  // large enough for S to hide the latency, and leave no registers to wait in.
  FAE_DEVICE void fetch_stats(Inputs const& at) {
    fetched_stats_ = {};
    if (!at.has_new_queries) return;
    fetched_stats_ = fae::fetch_stats<Grid::kRows>(params_, at.sequence, at.scores.head,
                                                   slab_coord<Cfg>(at.scores, origin_, 0).row);
  }

  FAE_DEVICE void store_stats() const {
    __syncwarp();
    shared_.stats(warp_).store(fetched_stats_);
    __syncwarp();
  }

  FAE_DEVICE dbias::LaneStats stats_of(int slab) const {
    return {shared_.stats(warp_), slab * kBlock};
  }

  FAE_DEVICE void to_exponents(Inputs const& at, WarpTile& scores) const {
#pragma unroll
    for (int slab = 0; slab < Grid::kSlabs; ++slab) {
      dbias::ScoreLayout<kCols> const layout(params_, at.sequence, at,
                                             slab_coord<Cfg>(at.scores, origin_, slab));
      dbias::to_exponents<Cfg::kPath>(scores[slab], params_.score, layout, bias_.of_slab(slab),
                                      stats_of(slab));
    }
  }

  // Takes one slab of dP at a time, to leave registers for the bias.
  FAE_DEVICE void add_term(Inputs const& at, WarpTile const& exponents, WarpTile& sums) const {
#pragma unroll
    for (int slab = 0; slab < Grid::kSlabs; ++slab) {
      Product<Cfg::kDType, 1, kCols> dprobs;
      dprobs.template add<Cfg::kHeadDimV>(
          rows_as<Operand::a>(shared_.dout(at.q_stage), origin_.row + slab * kBlock),
          rows_as<Operand::b>(shared_.v(at.kv_stage), origin_.col));
      dbias::apply_dropout(dprobs[0], params_.dropout, at.scores,
                           slab_coord<Cfg>(at.scores, origin_, slab));
      dbias::add_term<true>(sums[slab], exponents[slab], dprobs[0], stats_of(slab).delta,
                            params_.dropout.keep_scale);
    }
  }

  BackwardParams const& params_;
  Shared shared_;
  int warp_;
  TileCoord origin_;  // of the warp's part of a tile
  typename Shared::Stats::Fetched fetched_stats_ = {};
  BiasInRegisters<Cfg> bias_;
};

template <class Cfg>
__global__ void __launch_bounds__(DbiasConfig<Cfg>::kThreads, Cfg::kCtasPerSm)
    dbias_kernel(__grid_constant__ BackwardParams const params) {
  DbiasSchedule const& schedule = params.dbias.schedule;
  int const first = blockIdx.x * schedule.tiles_per_cta;
  DbiasCta<Cfg>(params).run({first, min(first + schedule.tiles_per_cta, schedule.tiles)},
                            blockIdx.y);
}

template <class Cfg>
cudaError_t launch_dbias(BackwardParams const& params, cudaStream_t stream) {
  DbiasSchedule const& schedule = params.dbias.schedule;
  return launch<dbias_kernel<Cfg>>({.grid = dim3(schedule.work_tiles_per_split(), schedule.splits),
                                    .threads = DbiasConfig<Cfg>::kThreads,
                                    .smem_bytes = DbiasConfig<Cfg>::kBytes},
                                   stream, params);
}

}  // namespace fae::sm80
