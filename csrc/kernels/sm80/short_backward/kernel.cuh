// The backward kernel for short sequences, on mma.sync and cp.async, for every GPU. Such a call is
// bound by memory or by its launches, so this kernel reads each input once, writes each gradient
// once, and needs no kernel before it.
//
// A CTA takes one KV head of one sequence, whose keys usually fit one tile. The queries of its GQA
// group are divided into slabs of 16, and in each step a warp takes one slab. ' marks a transpose,
// and 1 to 3 are CTA-wide barriers.
//
//                     1                               2                           3
//   a slab's warp     | delta, S = Q K', dP = dO V',  |                           |
//     load Q, dO, O   | P and dS to shared memory,    |                           |
//                     | dQ = dS K, store dq           |                           |
//   all warps         |                               | dV += P' dO, dK += dS' Q  |
//
//   barrier   after it
//   1         the loads have landed
//   2         P and dS are complete. After the last step K and V are free, and stage dK and dV.
//   3         the slabs' buffers are free, or after the last step, dK and dV are staged
//
// With few sequences and heads, several CTAs split the steps, and leave fp32 partials of dK and dV.
//
// Nothing is pipelined, since the SM's other CTAs fill the gaps. Every sum has a fixed order, so
// the results are deterministic. If a sequence has more keys than planning expected, its CTA takes
// one tile of them after another.
#pragma once

#include "common/ptx/sync.cuh"
#include "common/util/launch.cuh"
#include "kernels/sm80/short_backward/query_slab.cuh"

namespace fae::sm80 {

// One tile of keys, with its dK and dV in registers.
template <class Cfg>
class ShortKeyTile {
  using Config = ShortBackwardConfig<Cfg>;
  using KvTile = typename Config::KvTile;
  using Grid = WarpGrid<Cfg::kTileKv, Cfg::kHeadDim, Cfg::kWarps>;
  using Gradient = Product<Cfg::kDType, Grid::kSlabs, Grid::kCols>;
  static_assert(Grid::kDown * Grid::kAcross == Cfg::kWarps);

 public:
  FAE_DEVICE ShortKeyTile(BackwardParams const& params, WorkTile const& work)
      : params_(params),
        work_(work),
        warp_(Cfg::kWarps > 1 ? warp_index() : 0),
        slabs_per_head_(ceil_div(work.sequence.q.len, kBlock)) {}

  FAE_DEVICE void run() {
    rows_of(params_.k).load(work_.tile, Config::k());
    rows_of(params_.v).load(work_.tile, Config::v());
    int const slabs = slabs_per_head_ * params_.layout.group;
#pragma unroll 1
    for (int first = work_.split * Config::kSlabs;;) {
      step({first, min(first + Config::kSlabs, slabs)});
      first += params_.schedule.splits * Config::kSlabs;
      if (first >= slabs) break;
      __syncthreads();
    }
    if (params_.schedule.splits == 1) {
      store_gradients();
    } else {
      store_partial(dk_, params_.dk_acc);
      store_partial(dv_, params_.dv_acc);
    }
  }

 private:
  FAE_DEVICE GlobalTiles<KvTile, Config::kThreads> rows_of(TensorView const& tensor) const {
    return {tensor, work_.sequence.batch, work_.sequence.k, work_.head};
  }

  FAE_DEVICE void step(Range slabs) {
    bool const has_slab = warp_ < slabs.size();
    QuerySlab<Cfg> own = query_slab(slabs.begin + warp_);
    if (has_slab) own.load();
    finish_loads();
    if (has_slab) own.differentiate();
    __syncthreads();
#pragma unroll
    for (int slab = 0; slab < Config::kSlabs; ++slab) {
      if (slab < slabs.size()) add_to_dkv(Config::slab(slab));
    }
  }

  // `slab` counts through the heads of the group.
  FAE_DEVICE QuerySlab<Cfg> query_slab(int slab) const {
    int const nth_head = floor_div(slab, max(slabs_per_head_, 1));
    return {params_, work_, work_.head * params_.layout.group + nth_head,
            slab - nth_head * slabs_per_head_, Config::slab(warp_)};
  }

  FAE_DEVICE void add_to_dkv(typename Config::SlabTiles slab) {
    auto const [key, col] = Grid::coord(warp_);
    dv_.template add<kBlock>(cols_as<Operand::a>(slab.scores(), key),
                             cols_as<Operand::b>(slab.dout(), col));
    dk_.template add<kBlock>(cols_as<Operand::a>(slab.scores(), Config::kDscoresCol + key),
                             cols_as<Operand::b>(slab.q(), col));
  }

  FAE_DEVICE void store_gradients() const {
    stage(dk_, Config::k(), params_.score.scale);
    stage(dv_, Config::v(), params_.dropout.keep_scale);
    __syncthreads();
    rows_of(params_.dk).store(work_.tile, Config::k());
    rows_of(params_.dv).store(work_.tile, Config::v());
  }

  FAE_DEVICE void store_partial(Gradient const& gradient, Accumulator const& acc) const {
    auto const [key, col] = Grid::coord(warp_);
    Span const keys = work_.sequence.k;
#pragma unroll
    for (int slab = 0; slab < Grid::kSlabs; ++slab) {
      int const row = work_.tile * Cfg::kTileKv + key + slab * kBlock;
      if (row >= keys.len) break;
      int const index = acc.first_slab(work_.sequence.batch, keys.start) + floor_div(row, kBlock);
      store_blocks(gradient[slab], acc.slab(work_.head, index, work_.split) + col * kBlock);
    }
  }

  FAE_DEVICE void stage(Gradient const& gradient, KvTile tile, float scale) const {
    auto const [key, col] = Grid::coord(warp_);
#pragma unroll
    for (int slab = 0; slab < Grid::kSlabs; ++slab) {
      tile.store(pack<Cfg::kDType>(gradient[slab], {scale, scale}), {key + slab * kBlock, col});
    }
  }

  BackwardParams const& params_;
  WorkTile const& work_;
  int warp_;
  int slabs_per_head_;
  Gradient dk_, dv_;
};

// Neighbouring CTAs take neighbouring heads, which lie side by side in memory.
template <class Cfg>
__global__ void __launch_bounds__(ShortBackwardConfig<Cfg>::kThreads, Cfg::kCtasPerSm)
    short_backward_kernel(__grid_constant__ BackwardParams const params, FastDivmod const heads) {
  BatchLayout const& layout = params.layout;
  int const batch = heads.quotient(blockIdx.x);
  pdl_wait_and_launch_dependents();
  // This keeps the CTA inside the tensors. If any sequence's offsets are bad, a later kernel
  // overwrites all gradients with NaN (auxiliary/check_and_fill.cu).
  if (!(layout.q.extent_is_valid(batch) & layout.k.extent_is_valid(batch))) return;
  WorkTile work = {.sequence = layout.sequence(batch),
                   .head = int(blockIdx.x) - batch * heads.value,
                   .split = int(blockIdx.y)};
#pragma unroll 1
  while (true) {
    ShortKeyTile<Cfg>(params, work).run();
    if (__builtin_expect(++work.tile * Cfg::kTileKv >= work.sequence.k.len, true)) break;
    __syncthreads();  // other warps may still be reading shared memory
  }
}

template <class Cfg>
cudaError_t launch_short_backward(BackwardParams const& params, cudaStream_t stream) {
  using Config = ShortBackwardConfig<Cfg>;
  dim3 const grid(params.layout.batch * params.layout.k.heads, params.schedule.splits);
  return launch<short_backward_kernel<Cfg>>({.grid = grid,
                                             .threads = Config::kThreads,
                                             .smem_bytes = Config::kBytes,
                                             .use_pdl = params.use_pdl},
                                            stream, params, FastDivmod::of(params.layout.k.heads));
}

}  // namespace fae::sm80
