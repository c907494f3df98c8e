// Attention for a few queries per sequence, on mma.sync for every GPU. Its speed is that of reading
// K and V, which it does once for all heads and tokens of a group. schedule/stream_k.h shares out
// the keys.
//
//   copy   KV0 Q KV1 | KV2       | KV3       | ...
//   math             | O += KV0  | O += KV1  | ... | hand over | join, store
//
// Each | is a barrier: a stage has landed, and the one before it is free to refill. The warps
// divide first the rows, 16 each, and then with those that are left the keys of a tile. Each keeps
// its own softmax, and they meet only at the piece's end. A block's loads pause between pieces.
// Where two blocks share an SM, as on Hopper, the other keeps the memory busy.
//
// A warp takes about 2 ns for each instruction here (H200). Only a large call's prefetch hides that
// before the first load, and nothing after the last. So both ends are written for few instructions.
#pragma once

#include <bit>
#include <cute/arch/copy_sm80.hpp>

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

  // With these, a block of the join kernel fits beside two of this one. Without that room, a call
  // over 1024 keys takes a fifth longer (H200). Wider heads would spill.
  static constexpr int kRegisters = Cfg::kHeadDim <= 128 ? 224 : 255;

  using KTile = SharedTile<Cfg::kTileKv, Cfg::kHeadDim / kChannelsPerWord>;
  using VTile = SharedTile<Cfg::kTileKv, Cfg::kHeadDimV / kChannelsPerWord>;

  // The warps' results take the room of the stages.
  static constexpr int kStageBytes = KTile::kBytes + VTile::kBytes;
  static constexpr int kBytes = max(Cfg::kStages * kStageBytes, sizeof(WarpResults<Cfg>));
  static_assert(kBytes < Cfg::kSmemKb * 1024);
};

// A thread's results over the earlier segments of a very long piece (attention/promotion.cuh). As a
// union, it starts without a value.
template <class Cfg>
union PromotedQuads {
  Partial quads[Cfg::kTileQ * Cfg::kHeadDimV / 4 / DecodeConfig<Cfg>::kThreads];

  FAE_DEVICE PromotedQuads() {}
};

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
        row_bits_(bits_for(ceil_div(split.item.rows.size(), kBlock))) {}

  FAE_DEVICE void run(PromotedQuads<Cfg>& promoted) const {
    Range const tiles = split_.kv_tiles;
    Loads loads(params_, split_);
    auto const load = [&](int tile) {
      if (tile < tiles.end) loads.load_next({stage_of(tile)}, {stage_of(tile) + KTile::kBytes});
      cute::cp_async_fence();
    };

    // The join kernel takes 3 us to get ready, and its start slows this one's. So it starts at once
    // only beside a piece that is shorter.
    if (tiles.size() <= 1) pdl_launch_dependents();
    // Loads return in order, so Q's go before most of the tiles.
    load(tiles.begin);
    DecodeRows<Cfg> rows(params_, split_.item, first_row());
#pragma unroll 1
    for (int tile = tiles.begin + 1; tile < tiles.begin + Cfg::kStages - 1; ++tile) load(tile);
    rows.prepare_queries();
    pdl_launch_dependents();
#pragma unroll 1
    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
      rows.start_tile(tile * Cfg::kTileKv, tile == tiles.begin);
      cute::cp_async_wait<Cfg::kStages - 2>();
      __syncthreads();
      load(tile + Cfg::kStages - 1);
      if (first_row() < split_.item.rows.size()) attend(rows, tile);
    }

    __syncthreads();
    rows.hand_over(results(), warp_ * kBlock, split_.item.rows.size() - first_row());
    __syncthreads();
    combine_warps(promoted);
    __syncthreads();  // before the next piece's loads
  }

 private:
  static FAE_DEVICE uint32_t stage_of(unsigned tile) {
    return dynamic_shared_memory() + tile % Cfg::kStages * Config::kStageBytes;
  }
  static FAE_DEVICE WarpResults<Cfg>& results() {
    return shared_at<WarpResults<Cfg>>(dynamic_shared_memory());
  }

  FAE_DEVICE int first_row() const { return (warp_ & ((1 << row_bits_) - 1)) * kBlock; }

  FAE_DEVICE void attend(DecodeRows<Cfg>& rows, int tile) const {
    constexpr int kKeys = DecodeRows<Cfg>::kKeys;
#pragma unroll 1
    for (int key = (warp_ >> row_bits_) * kKeys; key < Cfg::kTileKv;
         key += Config::kWarps * kKeys >> row_bits_) {
      rows.attend(tile * Cfg::kTileKv + key, KTile{stage_of(tile) + key * KTile::kRowBytes},
                  VTile{stage_of(tile) + KTile::kBytes + key * VTile::kRowBytes});
    }
  }

  FAE_DEVICE void combine_warps(PromotedQuads<Cfg>& promoted) const {
    StreamKSchedule const& stream_k = params_.stream_k;
    constexpr int kQuadBits = std::countr_zero(Cfg::kHeadDimV / 4u);
#pragma unroll 1
    for (int i = threadIdx.x; i < split_.item.rows.size() << kQuadBits; i += Config::kThreads) {
      Quad const quad = Quad::at(i, kQuadBits);
      if (quad.col >= params_.out.cols) break;
      Partial parts[Config::kWarps];
#pragma unroll
      for (int nth = 0; nth < Config::kWarps; ++nth) {
        int const row = quad.row + (nth * kBlock << row_bits_);
        if (row >= Cfg::kTileQ) continue;
        parts[nth] = {results().weights[row],
                      reinterpret_cast<float4&>(results().o_partial[row][quad.col])};
      }
      Partial total = combined(parts, params_.score.exp_scale_log2);
      if (__builtin_expect(split_.follows_segment | split_.precedes_segment, false)) {
        Partial& so_far = promoted.quads[unsigned(i) / Config::kThreads];
        if (split_.follows_segment) total = combined({so_far, total}, params_.score.exp_scale_log2);
        so_far = total;
        if (split_.precedes_segment) continue;
      }
      if (split_.is_whole) {
        ResultQuad(params_, split_.item, quad).store<Cfg::kDType>(total, params_.score);
      } else {
        int const slot = stream_k.slot_of(stream_k.range_of(blockIdx.x),
                                          stream_k.member_of(blockIdx.x), split_.opens_item);
        SlotQuad(params_, slot, quad).store(total);
      }
    }
  }

  InferenceParams const& params_;
  KvSplit const& split_;
  int warp_;
  int row_bits_;  // 2 to this power warps divide the rows
};

template <class Cfg>
__global__ void __maxnreg__(DecodeConfig<Cfg>::kRegisters)
    decode_kernel(__grid_constant__ InferenceParams const params) {
  // After a prefill kernel, decode takes each SM as that leaves it, and need only end later.
  bool const follows_prefill = params.schedule.max_work_tiles > 0;
  follows_prefill ? see_inputs() : pdl_wait();
  // In a small batch, the first warp alone has lengths to read.
  if (threadIdx.x >= DecodeConfig<Cfg>::kThreads - 32) prefetch_kv(params);

  StreamKSchedule stream_k = params.stream_k;
  stream_k.tile_rows = Cfg::kTileQ;  // as constants, they cost no division
  stream_k.tile_keys = Cfg::kTileKv;
  PromotedQuads<Cfg> promoted;
  for_each_own_split<DecodeConfig<Cfg>::kThreads, kSegmentTiles<Cfg::kTileKv>>(
      params, stream_k,
      [&](KvSplit const& split, CtaRanges) { DecodeSplit<Cfg>(params, split).run(promoted); });
  // One block waits for all, and the others make room.
  if (follows_prefill && blockIdx.x == gridDim.x - 1) pdl_wait();
}

template <class Cfg>
cudaError_t launch_decode(InferenceParams const& params, cudaStream_t stream) {
  using Config = DecodeConfig<Cfg>;
  return launch<decode_kernel<Cfg>>({.grid = dim3(params.stream_k.ctas()),
                                     .threads = Config::kThreads,
                                     .smem_bytes = Config::kBytes,
                                     .use_pdl = params.use_pdl},
                                    stream, params);
}

}  // namespace fae::decode
