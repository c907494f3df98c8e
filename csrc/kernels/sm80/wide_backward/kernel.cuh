// The backward kernel for head sizes over 256 on mma.sync and cp.async, for sm80 and later. Read
// schedule/rounds.h first: it divides the pass into work tiles, each of which is an ordinary GEMM
// or two. The kernel is persistent. With ' for transposed and | for a CTA-wide barrier:
//
//   a tile of scores       S' = K Q' | dP' = V dO' | P' and dS' to shared | copied to the slot |
//   a tile of a gradient   dV = P' dO, dK = dS' Q or dQ = dS K, added to its fp32 sum |
//
// The main loops have two stages. Each step begins with a barrier, after which its operands have
// landed and the other stage is free, and then starts the next step's loads.
#pragma once

#include "common/attention/wide_backward_work.cuh"
#include "common/util/launch.cuh"
#include "kernels/sm80/wide_backward/config.cuh"

namespace fae::sm80 {
namespace wide_backward {

// The `Cta` of RoundLoop.
template <DType kDType>
class Cta {
  using Scores = Product<kDType, ScoreGrid::kSlabs, ScoreGrid::kCols>;
  using GradientTerms = Product<kDType, GradientGrid::kSlabs, GradientGrid::kCols>;

 public:
  FAE_DEVICE explicit Cta(BackwardParams const& params) : params_(params), warp_(warp_index()) {}

  // This follows every work tile, so its barriers also free all of shared memory for the next.
  FAE_DEVICE LongCount fetch(LongCount* counter) const {
    __syncthreads();
    if (threadIdx.x == 0) shared_.fetched_index() = atomicAdd(counter, 1);
    __syncthreads();
    return shared_.fetched_index();
  }

  FAE_DEVICE void wait(LongCount const* counter, LongCount count) const {
    if (threadIdx.x == 0) semaphore_wait(counter, count);
    __syncthreads();
  }

  FAE_DEVICE void release(LongCount* counter, int count) const {
    __syncthreads();
    if (threadIdx.x == 0) semaphore_release(counter, count);
  }

  FAE_DEVICE void compute(ScoreTile const& tile, bool needs_mask) const {
    int const score_steps = ceil_div(params_.q.cols, kStepDepth);
    int const steps = score_steps + ceil_div(params_.v.cols, kStepDepth);
    auto const load = [&](int step) {
      bool const of_scores = step < score_steps;
      int const col = (of_scores ? step : step - score_steps) * kStepDepth;
      auto const [a, b] = shared_.stage_of(step);
      load_keys(KMajorTile{a}, of_scores ? params_.k : params_.v, tile, 0, col);
      load_queries(KMajorTile{b}, of_scores ? params_.q : params_.dout, tile, 0, col);
    };
    TileCoord const origin = ScoreGrid::coord(warp_);
    auto const adding_to = [&](Scores& sum) {
      return [&](Stage stage) {
        sum.template add<kStepDepth>(rows_as<Operand::a>(KMajorTile{stage.a}, origin.row),
                                     rows_as<Operand::b>(KMajorTile{stage.b}, origin.col));
      };
    };
    load(0);
    if (warp_ == 0) shared_.stats().store(fetch_stats(params_, tile));
    Scores scores, dprobs;
    main_loop({0, score_steps}, steps, load, adding_to(scores));
    main_loop({score_steps, steps}, steps, load, adding_to(dprobs));
    fill_slot(tile, needs_mask, scores, dprobs);
  }

  FAE_DEVICE void compute(GradientTile const& tile, VisibleTerms terms) const {
    int const steps = terms.size() * kStepsPerTerm;
    auto const load = [&](int step) {
      int const within_term = step % kStepsPerTerm;
      load_step(shared_.stage_of(step), tile, tile.term(terms.front()), within_term);
      if (within_term == kStepsPerTerm - 1) terms.pop();
    };
    TileCoord const origin = GradientGrid::coord(warp_);
    GradientTerms sum;
    load(0);
    main_loop({0, steps}, steps, load, [&](Stage stage) {
      auto const b = cols_as<Operand::b>(ChannelTile{stage.b}, origin.col);
      if (tile.of == Gradient::dq) {
        sum.template add<kStepDepth>(cols_as<Operand::a>(MMajorTile{stage.a}, origin.row), b);
      } else {
        sum.template add<kStepDepth>(rows_as<Operand::a>(KMajorTile{stage.a}, origin.row), b);
      }
    });
#pragma unroll
    for (int slab = 0; slab < GradientGrid::kSlabs; ++slab) {
      add(sum[slab], GradientSums(params_, tile, {origin.row + slab * kBlock, origin.col}));
    }
  }

 private:
  // Runs some of a work tile's steps. The loads of the first must have started.
  template <class Load, class Multiply>
  FAE_DEVICE void main_loop(Range steps, int all_steps, Load load, Multiply multiply) const {
#pragma unroll 1
    for (int step = steps.begin; step < steps.end; ++step) {
      finish_loads();
      if (step + 1 < all_steps) load(step + 1);
      multiply(shared_.stage_of(step));
    }
  }

  // The trip through shared memory lets each thread store 16 bytes at a time.
  FAE_DEVICE void fill_slot(ScoreTile const& tile, bool needs_mask, Scores const& scores,
                            Scores const& dprobs) const {
    TileCoord const origin = ScoreGrid::coord(warp_);
    __syncthreads();
#pragma unroll
    for (int slab = 0; slab < ScoreGrid::kSlabs; ++slab) {
      TileCoord const coord = {origin.row + slab * kBlock, origin.col};
      auto const [probs, dscores] = differentiate_softmax<kDType>(
          params_, tile, needs_mask, shared_.stats(), coord, scores[slab], dprobs[slab]);
      shared_.slot(SlotPart::probs).store(probs, coord);
      shared_.slot(SlotPart::dscores).store(dscores, coord);
    }
    __syncthreads();
    TensorView const slots = slots_of(params_);
    for (SlotPart const part : {SlotPart::probs, SlotPart::dscores}) {
      GlobalTiles<SlotTile, kThreads>(slots, tile.slot, {0, kTileRows}, int(part))
          .store(0, shared_.slot(part));
    }
  }

  // No other work tile of the phase adds to these sums. The atomics only save a load.
  static FAE_DEVICE void add(Fragment<GradientGrid::kCols> const& terms, GradientSums sums) {
#pragma unroll
    for (int i = 0; i < terms.kSize; ++i) {
      if (col_of(i) < sums.cols) atomicAdd(sums.blocks + 32 * i + lane_index(), terms[i]);
    }
  }

  // The nth step of one term of a gradient.
  FAE_DEVICE void load_step(Stage stage, GradientTile const& tile, ScoreTile const& term,
                            int nth) const {
    ChannelTile const b = {stage.b};
    if (tile.of == Gradient::dq) {
      load_slot(MMajorTile{stage.a}, term, SlotPart::dscores, nth, 0);
      load_keys(b, params_.k, term, nth, tile.first_col);
    } else {
      bool const is_dk = tile.of == Gradient::dk;
      load_slot(KMajorTile{stage.a}, term, is_dk ? SlotPart::dscores : SlotPart::probs, 0,
                nth * kStepDepth);
      load_queries(b, is_dk ? params_.q : params_.dout, term, nth, tile.first_col);
    }
  }

  // These load the nth Tile::kRows of a tile's keys or queries, from column `col` on.
  template <class Tile>
  FAE_DEVICE void load_keys(Tile to, TensorView from, ScoreTile const& at, int nth, int col) const {
    load(to, from, at.sequence.batch, at.sequence.k, at.kv_head,
         at.kv_tile * (kTileRows / Tile::kRows) + nth, col);
  }
  template <class Tile>
  FAE_DEVICE void load_queries(Tile to, TensorView from, ScoreTile const& at, int nth,
                               int col) const {
    load(to, from, at.sequence.batch, at.sequence.q, at.head,
         at.q_tile * (kTileRows / Tile::kRows) + nth, col);
  }
  template <class Tile>
  FAE_DEVICE void load_slot(Tile to, ScoreTile const& at, SlotPart part, int nth, int col) const {
    load(to, slots_of(params_), at.slot, {0, kTileRows}, int(part), nth, col);
  }

  template <class Tile>
  static FAE_DEVICE void load(Tile to, TensorView from, int batch, Span span, int head,
                              int tile_index, int col) {
    from.data += col;
    from.cols = min(from.cols - col, Tile::kCols);
    GlobalTiles<Tile, kThreads>(from, batch, span, head).load(tile_index, to);
  }

  BackwardParams const& params_;
  SharedStorage shared_;
  int warp_;
};

template <class Cfg>
__global__ void __launch_bounds__(kThreads, 1)
    kernel(__grid_constant__ BackwardParams const params) {
  static_assert(Cfg::kTileQ == kTileRows && Cfg::kTileKv == kTileRows);
  static_assert(SharedStorage::kBytes <= Cfg::kSmemKb * 1024);
  Cta<Cfg::kDType> cta(params);
  RoundLoop(params, cta).run();
}

}  // namespace wide_backward

template <class Cfg>
cudaError_t launch_wide_backward(BackwardParams const& params, cudaStream_t stream) {
  if (cudaError_t const error = wide_backward::clear_sums(params, stream)) return error;
  return launch<wide_backward::kernel<Cfg>>({.grid = dim3(params.rounds.ctas),
                                             .threads = wide_backward::kThreads,
                                             .smem_bytes = wide_backward::SharedStorage::kBytes},
                                            stream, params);
}

}  // namespace fae::sm80
