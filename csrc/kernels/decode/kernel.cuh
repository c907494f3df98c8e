// The decode kernel: attention for a few queries per sequence against many keys, with split-KV as
// in Flash-Decoding. It runs on mma.sync, on every GPU, because its speed is that of reading K and
// V. GQA packing lets it read them once for all heads and tokens of a group. schedule/stream_k.h
// divides the keys among the CTAs, and combine.cu finishes the work tiles that were split.
//
// All warps both load and compute, through a cp.async pipeline. One split runs like this:
//
//   load      KV0 Q KV1 | KV2       | KV3       | ...
//   compute             | O += KV0  | O += KV1  | ... | write partials | combine warps, store
//
// Each | is a __syncthreads: a stage has landed, and the one before it is free to refill. The warps
// first divide the rows, 16 each. If warps are left over, they also divide the keys of a tile. Each
// warp keeps its own online softmax, and the warps combine their results only at the split's end. A
// CTA's loads pause between splits. Where two CTAs share an SM, as on Hopper, the other one keeps
// the memory busy meanwhile.
//
// A warp takes about 2 ns for each instruction here (H200). Before the first load, only a large
// call's L2 prefetch hides that time, and after the last load nothing does. So the prologue and the
// epilogue are written for few instructions.
#pragma once

#include <bit>
#include <cute/arch/copy_sm80.hpp>

#include "common/attention/kv_prefetch.cuh"
#include "common/attention/promotion.cuh"
#include "common/ptx/sync.cuh"
#include "common/util/launch.cuh"
#include "kernels/decode/epilogue.cuh"
#include "kernels/decode/find_splits.cuh"
#include "kernels/decode/loads.cuh"
#include "kernels/decode/warp_tile.cuh"

namespace fae::decode {

template <class Cfg>
struct DecodeConfig {
  static constexpr int kWarps = Cfg::kTileQ / kBlock;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kChannelsPerWord = Cfg::kFp8Inputs != Fp8Inputs::none ? 2 : 1;

  // With 224 registers, a CTA of the combine kernel fits on an SM beside two of this kernel.
  // Without that overlap, a call over 1024 keys takes a fifth longer (H200). Wider heads would
  // spill.
  static constexpr int kRegisters = Cfg::kHeadDim <= 128 ? 224 : 255;

  using KTile = SharedTile<Cfg::kTileKv, Cfg::kHeadDim / kChannelsPerWord>;
  using VTile = SharedTile<Cfg::kTileKv, Cfg::kHeadDimV / kChannelsPerWord>;

  // WarpResults reuses the stages' shared memory.
  static constexpr int kStageBytes = KTile::kBytes + VTile::kBytes;
  static constexpr int kBytes = max(Cfg::kStages * kStageBytes, sizeof(WarpResults<Cfg>));
  // Only a call with tree_mask or key_ranges has RowMasks, which come last.
  static constexpr int kMaxBytes = kBytes + Cfg::kTileQ * sizeof(RowMask);
  static_assert(kMaxBytes < Cfg::kSmemKb * 1024);
};

// A thread's results over the earlier segments of a very long split (attention/promotion.cuh). This
// is a union so that the chunks start uninitialised, and short splits never touch them.
template <class Cfg>
union PromotedChunks {
  Partial chunks[Cfg::kTileQ * Cfg::kHeadDimV / 4 / DecodeConfig<Cfg>::kThreads];

  FAE_DEVICE PromotedChunks() {}
};

// A CTA's work on one split: the main loop and the epilogue.
template <class Cfg>
class DecodeSplit {
  using Config = DecodeConfig<Cfg>;
  using KTile = typename Config::KTile;
  using VTile = typename Config::VTile;
  using Loads = DecodeLoads<KTile, VTile, Config::kWarps>;

 public:
  FAE_DEVICE DecodeSplit(InferenceParams const& params, KvSplit const& split)
      : params_(params),
        split_(split),
        warp_(warp_index()),
        row_bits_(bits_for(ceil_div(split.work.rows.size(), kBlock))) {}

  FAE_DEVICE void run(PromotedChunks<Cfg>& promoted) const {
    Range const tiles = split_.kv_tiles;
    Loads loads(params_, split_);
    auto const load = [&](int tile) {
      if (tile < tiles.end) loads.load_next({stage_of(tile)}, {stage_of(tile) + KTile::kBytes});
      cute::cp_async_fence();
    };

    // The combine kernel takes 3 us to get ready, but its start slows this kernel's start. So only
    // a split that is shorter than that lets it start at once.
    if (tiles.size() <= 1) pdl_launch_dependents();
    // Loads return in order, so Q is requested before all but the first tile.
    load(tiles.begin);
    WarpTile<Cfg> rows(params_, split_.work, first_row());
#pragma unroll 1
    for (int tile = tiles.begin + 1; tile < tiles.begin + Cfg::kStages - 1; ++tile) load(tile);
    if (__builtin_expect(bool(params_.cache_masks), false))
      rows.load_row_masks(first_row(), row_masks());
    rows.prepare_queries();
    pdl_launch_dependents();
#pragma unroll 1
    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
      rows.start_tile(tile * Cfg::kTileKv, tile == tiles.begin);
      cute::cp_async_wait<Cfg::kStages - 2>();
      __syncthreads();
      load(tile + Cfg::kStages - 1);
      if (first_row() < split_.work.rows.size()) attend(rows, tile);
    }

    __syncthreads();
    rows.write_partials(results(), warp_ * kBlock, split_.work.rows.size() - first_row());
    __syncthreads();
    combine_warps(promoted);
    __syncthreads();  // before the next split's loads overwrite the results
  }

 private:
  static FAE_DEVICE uint32_t stage_of(unsigned tile) {
    return dynamic_shared_memory() + tile % Cfg::kStages * Config::kStageBytes;
  }
  static FAE_DEVICE uint32_t row_masks() { return dynamic_shared_memory() + Config::kBytes; }
  static FAE_DEVICE WarpResults<Cfg>& results() {
    return shared_at<WarpResults<Cfg>>(dynamic_shared_memory());
  }

  FAE_DEVICE int first_row() const { return (warp_ & ((1 << row_bits_) - 1)) * kBlock; }

  // Warps that have the same rows take the steps of a tile in rotation.
  FAE_DEVICE void attend(WarpTile<Cfg>& rows, int tile) const {
    constexpr int kKeys = WarpTile<Cfg>::kKeys;
#pragma unroll 1
    for (int key = (warp_ >> row_bits_) * kKeys; key < Cfg::kTileKv;
         key += Config::kWarps * kKeys >> row_bits_) {
      rows.attend(tile * Cfg::kTileKv + key, KTile{stage_of(tile) + key * KTile::kRowBytes},
                  VTile{stage_of(tile) + KTile::kBytes + key * VTile::kRowBytes}, row_masks());
    }
  }

  // Combines the results of the warps that have the same rows, and stores them. A thread stays with
  // one row, so it finds the warps' weights and the row's addresses only once.
  FAE_DEVICE void combine_warps(PromotedChunks<Cfg>& promoted) const {
    int const row_thread_bits =
        std::countr_zero(unsigned(Config::kThreads)) - bits_for(split_.work.rows.size());
    Chunk const first = Chunk::at(threadIdx.x, row_thread_bits);
    if (first.row >= split_.work.rows.size() || first.col >= params_.out.cols) return;
    if (split_.is_whole) {
      ResultChunk const result(params_, split_.work, first);
      for_each_total(first, 4 << row_thread_bits, promoted, [&](Partial const& total, int cols) {
        result.ahead(cols).store<Cfg::kDType>(total, params_.score);
      });
    } else {
      StreamKSchedule const& stream_k = params_.stream_k;
      int const index = stream_k.partial_of(stream_k.range_of(blockIdx.x),
                                            stream_k.head_in_cluster(blockIdx.x), split_.is_first);
      PartialChunk const partial(params_, index, first);
      for_each_total(first, 4 << row_thread_bits, promoted,
                     [&](Partial const& total, int cols) { partial.ahead(cols).store(total); });
    }
  }

  // Calls `store(total, cols)` for the chunk that lies `cols` after `first`, for each multiple of
  // `step`. In a segment that others follow, the totals go to `promoted` instead.
  template <class Store>
  FAE_DEVICE void for_each_total(Chunk first, int step, PromotedChunks<Cfg>& promoted,
                                 Store store) const {
    auto const row_of = [&](int nth) { return first.row + (nth * kBlock << row_bits_); };
    Partial parts[Config::kWarps];
#pragma unroll
    for (int nth = 0; nth < Config::kWarps; ++nth) {
      if (row_of(nth) < Cfg::kTileQ) parts[nth].state = results().states[row_of(nth)];
    }
    Partial* so_far = promoted.chunks;
    int cols = 0;
#pragma unroll 1
    do {
#pragma unroll
      for (int nth = 0; nth < Config::kWarps; ++nth) {
        if (row_of(nth) >= Cfg::kTileQ) continue;
        parts[nth].out =
            reinterpret_cast<float4&>(results().o_partial[row_of(nth)][first.col + cols]);
      }
      Partial total = combined(parts, params_.score.exp_scale_log2);
      if (__builtin_expect(split_.follows_segment | split_.precedes_segment, false)) {
        if (split_.follows_segment)
          total = combined({*so_far, total}, params_.score.exp_scale_log2);
        *so_far++ = total;
        if (split_.precedes_segment) continue;
      }
      store(total, cols);
    } while (first.col + (cols += step) < params_.out.cols);
  }

  InferenceParams const& params_;
  KvSplit const& split_;
  int warp_;
  int row_bits_;  // 2 to this power warps divide the rows
};

template <class Cfg>
__global__ void __maxnreg__(DecodeConfig<Cfg>::kRegisters)
    decode_kernel(__grid_constant__ InferenceParams const params) {
  // In a mixed batch, this kernel takes each SM as the prefill kernel leaves it. Decode reads
  // nothing that prefill writes, so it need only end after prefill does.
  bool const follows_prefill = params.schedule.max_work_tiles > 0;
  follows_prefill ? see_inputs() : pdl_wait();
  // The last warp prefetches, since in a small batch only the first warp has lengths to read.
  if (threadIdx.x >= DecodeConfig<Cfg>::kThreads - 32) KvPrefetcher(params).prefetch_first_slots();

  StreamKSchedule stream_k = params.stream_k;
  stream_k.tile_rows = Cfg::kTileQ;  // as constants, they cost no division
  stream_k.tile_keys = Cfg::kTileKv;
  PromotedChunks<Cfg> promoted;
  for_each_own_split<DecodeConfig<Cfg>::kThreads, kSegmentTiles<Cfg::kTileKv>>(
      params, stream_k,
      [&](KvSplit const& split, CtaRanges) { DecodeSplit<Cfg>(params, split).run(promoted); });
  // One CTA waits for prefill on behalf of all, and the others free their SMs.
  if (follows_prefill && blockIdx.x == gridDim.x - 1) pdl_wait();
}

template <class Cfg>
cudaError_t launch_decode(InferenceParams const& params, cudaStream_t stream) {
  using Config = DecodeConfig<Cfg>;
  int const smem_bytes = params.cache_masks ? Config::kMaxBytes : Config::kBytes;
  return launch<decode_kernel<Cfg>>({.grid = dim3(params.stream_k.ctas()),
                                     .threads = Config::kThreads,
                                     .smem_bytes = smem_bytes,
                                     .use_pdl = params.use_pdl,
                                     .unused_smem_bytes = Config::kMaxBytes - smem_bytes},
                                    stream, params);
}

}  // namespace fae::decode
