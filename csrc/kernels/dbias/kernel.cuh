// The kernel for the gradient of attn_bias, on mma.sync and cp.async, for every GPU. That gradient
// is dS, summed along the axes over which the bias is broadcast. A CTA keeps a tile of the sum in
// registers, and each step of its main loop (steps.cuh) recomputes one term. So it needs neither
// atomics nor a buffer for dS. ' marks a transpose, and 1 and 2 are CTA-wide barriers.
//
//                1                          2
//   compute      | S = Q K', log2(P)        | P, dP = dO V', sum += P * (dP - delta)
//   one stage    | load dO, V               | load the next Q, K and bias
//   two stages   | load the next Q K dO V   : load the next bias
//
//   barrier   after it
//   1         Q, K and the bias have landed; with two stages, so have dO and V
//   2         Q, K and the bias are free. With two stages, it is needed only before a new bias.
//
// Q, dO and the bias are loaded only if they differ from the step before. The loads run ahead from
// one tile of dbias to the next, which matters where a tile has few terms.
//
// The first half of the warps loads Q and dO, and the second half K and V. That halves the address
// arithmetic of each. With two stages, the second half computes S before it loads, so that one half
// keeps the tensor cores busy while the other loads.
#pragma once

#include "common/attention/dropout.cuh"
#include "common/attention/score_mod.cuh"
#include "common/util/launch.cuh"
#include "kernels/dbias/bias_tile.cuh"
#include "kernels/dbias/epilogue.cuh"
#include "kernels/dbias/steps.cuh"

namespace fae::dbias {

// Also hides the rows past the sequence's end, whose bias may be NaN.
template <int kCols>
struct ScoreLayout : FragmentLayout<kCols, RowsAre::queries> {
  FAE_DEVICE ScoreLayout(BackwardParams const& params, Sequence const& sequence, Step const& step,
                         TileCoord coord)
      : FragmentLayout<kCols, RowsAre::queries>(
            Mask(params.window, sequence), coord,
            alibi_slope_of(params.score, sequence.batch, step.scores.head), step.needs_mask) {
    if (!step.needs_mask) return;
    this->add_block_mask(params.block_mask, sequence.batch, step.scores.head, coord);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (coord.lane_row(half) >= sequence.q.len) this->visible_.rows[half] = 0;
    }
  }
};

template <class Cfg>
class Cta {
  using Shared = Config<Cfg>;
  using Grid = typename Shared::Grid;
  using WarpTile = typename Shared::WarpTile;
  static constexpr bool kGeneral = Cfg::kPath == Path::general;
  static constexpr bool kTwoStages = Cfg::kStages == 2;
  static constexpr bool kBiasIsShared = Cfg::kBiasStages > 0;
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
  FAE_DEVICE explicit Cta(BackwardParams const& params)
      : params_(params), warp_(warp_index()), origin_(Grid::coord(warp_)) {}

  FAE_DEVICE void run(Range tiles, int split) {
    Steps<Cfg::kTileQ, Cfg::kTileKv> steps(params_, tiles, split);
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
      Epilogue<Cfg>(params_.dbias, tile, split, origin_).store(sums);
    }
  }

 private:
  FAE_DEVICE Inputs inputs_of(Step const& step, Inputs const& before) const {
    if (!step.exists()) return {step};
    TileIndex const own = step.scores, other = before.scores;
    bool const new_rows = own.q_tile != other.q_tile;
    bool const new_queries = new_rows || own.batch != other.batch || own.head != other.head;
    return {step,
            sequence_of(params_, own.batch),
            new_queries,
            step.tile != before.tile || new_rows || own.kv_tile != other.kv_tile,
            kTwoStages ? before.q_stage ^ new_queries : 0,
            kTwoStages ? before.kv_stage ^ 1 : 0};
  }

  FAE_DEVICE void start(Inputs const& first) {
    load_q_and_k(first);
    if (kTwoStages) load_dout_and_v(first);
    if (kBiasIsShared) bias_.load(params_, first.scores, origin_);
    if (kTwoStages) fetch_stats(first);
  }

  FAE_DEVICE void step(Inputs const& now, Inputs const& next, WarpTile& sums) {
    if (!kBiasIsShared && now.has_new_bias) bias_.load(params_, now.scores, origin_);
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

    bool const loads_bias = kBiasIsShared && next.has_new_bias;
    if (!kTwoStages) {
      finish_loads();
      if (next.exists()) load_q_and_k(next);
    } else if (loads_bias) {
      __syncthreads();
    }
    if (loads_bias) bias_.load(params_, next.scores, origin_);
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

  FAE_DEVICE RowPair rows_of(float const* statistic, int slab) const {
    TileCoord const coord = {slab * kBlock, 0};
    return {statistic[coord.lane_row(0)], statistic[coord.lane_row(1)]};
  }

  // Turns the products q.k into log2(P).
  FAE_DEVICE void to_exponents(Inputs const& at, WarpTile& scores) const {
    auto const& stats = shared_.stats(warp_);
#pragma unroll
    for (int slab = 0; slab < Grid::kSlabs; ++slab) {
      ScoreLayout<kCols> const layout(params_, at.sequence, at,
                                      slab_coord<Cfg>(at.scores, origin_, slab));
      auto const bias = bias_.of_slab(slab, origin_);
      ScoreMod<Cfg::kPath, ScoreLayout<kCols>, decltype(bias)>(params_.score, layout, bias)
          .apply(scores[slab]);
      RowPair const lse = rows_of(stats.lse, slab);
      subtract_lse(scores[slab], params_.score, stats.has_large_lse,
                   [&](int i) { return lse[half_of(i)]; });
    }
  }

  // On the plain path no branch separates the MMAs from exp2, so ptxas overlaps them. The general
  // path takes one slab of dP at a time, to leave registers for the bias.
  FAE_DEVICE void add_term(Inputs const& at, WarpTile const& exponents, WarpTile& sums) const {
    constexpr int kSlabsAtOnce = kGeneral ? 1 : Grid::kSlabs;
#pragma unroll
    for (int first = 0; first < Grid::kSlabs; first += kSlabsAtOnce) {
      Product<Cfg::kDType, kSlabsAtOnce, kCols> dprobs;
      dprobs.template add<Cfg::kHeadDimV>(
          rows_as<Operand::a>(shared_.dout(at.q_stage), origin_.row + first * kBlock),
          rows_as<Operand::b>(shared_.v(at.kv_stage), origin_.col));
#pragma unroll
      for (int slab = first; slab < first + kSlabsAtOnce; ++slab) {
        add_slab(at, slab, exponents[slab], dprobs[slab - first], sums[slab]);
      }
    }
  }

  FAE_DEVICE void add_slab(Inputs const& at, int slab, Fragment<kCols> const& exponents,
                           Fragment<kCols>& dprobs, Fragment<kCols>& sums) const {
    if (kGeneral && params_.dropout.threshold != 0) {
      Dropout(params_.dropout, at.scores.batch, at.scores.head)
          .kept<kCols, RowsAre::queries>(slab_coord<Cfg>(at.scores, origin_, slab))
          .fill_others(dprobs, 0.f);
    }
    float const keep_scale = kGeneral ? params_.dropout.keep_scale : 1.f;
    RowPair const delta = rows_of(shared_.stats(warp_).delta, slab);
#pragma unroll
    for (int i = 0; i < sums.kSize; ++i) {
      float const prob = exp2f(exponents[i]);
      float const sum = fmaf(prob, dprobs[i] * keep_scale - delta[half_of(i)], sums[i]);
      sums[i] = prob != 0.f ? sum : sums[i];  // a hidden key's dP may be NaN
    }
  }

  BackwardParams const& params_;
  Shared shared_;
  int warp_;
  TileCoord origin_;  // of the warp's part of a tile
  typename Shared::Stats::Fetched fetched_stats_ = {};
  std::conditional_t<kBiasIsShared, BiasInSharedMemory<Cfg>, BiasInRegisters<Cfg>> bias_;
};

template <class Cfg>
__global__ void __launch_bounds__(Config<Cfg>::kThreads, Cfg::kCtasPerSm)
    dbias_kernel(__grid_constant__ BackwardParams const params) {
  DbiasSchedule const& schedule = params.dbias.schedule;
  int const first = blockIdx.x * schedule.tiles_per_cta;
  Cta<Cfg>(params).run({first, min(first + schedule.tiles_per_cta, schedule.tiles)}, blockIdx.y);
}

template <class Cfg>
cudaError_t launch_dbias(BackwardParams const& params, cudaStream_t stream) {
  DbiasSchedule const& schedule = params.dbias.schedule;
  return launch<dbias_kernel<Cfg>>(
      {.grid = dim3(ceil_div(schedule.tiles, schedule.tiles_per_cta), schedule.splits),
       .threads = Config<Cfg>::kThreads,
       .smem_bytes = Config<Cfg>::kBytes},
      stream, params);
}

}  // namespace fae::dbias
