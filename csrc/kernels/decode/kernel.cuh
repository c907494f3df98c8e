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

namespace fae::sm80 {

template <class Row>
struct DecodeLayout {
  static constexpr int kWarps = Row::kTileQ / kBlock;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kChannelsPerWord = Row::kE4m3Inputs > 0 ? 2 : 1;

  // With these, a block of the join kernel fits beside two of this one. Without that room, a call
  // over 1024 keys takes a fifth longer (H200). Wider heads would spill.
  static constexpr int kRegisters = Row::kHeadDim <= 128 ? 224 : 255;

  using KTile = SharedTile<Row::kTileKv, Row::kHeadDim / kChannelsPerWord>;
  using VTile = SharedTile<Row::kTileKv, Row::kHeadDimV / kChannelsPerWord>;

  // The warps' results take the room of the stages.
  static constexpr int kStageBytes = KTile::kBytes + VTile::kBytes;
  static constexpr int kBytes = greater(Row::kStages * kStageBytes, sizeof(WarpResults<Row>));
  static_assert(kBytes < Row::kSmemKb * 1024);
};

// A thread's results over the earlier segments of a very long piece (attention/promotion.cuh). As a
// union, it starts without a value.
template <class Row>
union PromotedQuads {
  Partial quads[Row::kTileQ * Row::kHeadDimV / 4 / DecodeLayout<Row>::kThreads];

  FAE_DEVICE PromotedQuads() {}
};

template <class Row>
class DecodePiece {
  using Layout = DecodeLayout<Row>;
  using KTile = typename Layout::KTile;
  using VTile = typename Layout::VTile;
  using Loads = DecodeLoads<KTile, VTile, Layout::kWarps>;

 public:
  FAE_DEVICE DecodePiece(InferenceParams const& params, Piece const& piece)
      : params_(params),
        piece_(piece),
        warp_(warp_index()),
        row_bits_(bits_for(div_up(piece.item.rows.size(), kBlock))) {}

  FAE_DEVICE void run(PromotedQuads<Row>& promoted) const {
    Range const tiles = piece_.kv_tiles;
    Loads loads(params_, piece_);
    auto const load = [&](int tile) {
      if (tile < tiles.end) loads.load_next({stage_of(tile)}, {stage_of(tile) + KTile::kBytes});
      cute::cp_async_fence();
    };

    // The join kernel takes 3 us to get ready, and its start slows this one's. So it starts at once
    // only beside a piece that is shorter.
    if (tiles.size() <= 1) let_next_kernel_start();
    // Loads return in order, so Q's go before most of the tiles.
    load(tiles.begin);
    DecodeRows<Row> rows(params_, piece_.item, first_row());
#pragma unroll 1
    for (int tile = tiles.begin + 1; tile < tiles.begin + Row::kStages - 1; ++tile) load(tile);
    rows.prepare_queries();
    let_next_kernel_start();
#pragma unroll 1
    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
      rows.start_tile(tile * Row::kTileKv, tile == tiles.begin);
      cute::cp_async_wait<Row::kStages - 2>();
      __syncthreads();
      load(tile + Row::kStages - 1);
      if (first_row() < piece_.item.rows.size()) attend(rows, tile);
    }

    __syncthreads();
    rows.hand_over(results(), warp_ * kBlock, piece_.item.rows.size() - first_row());
    __syncthreads();
    join_warps(promoted);
    __syncthreads();  // before the next piece's loads
  }

 private:
  static FAE_DEVICE uint32_t stage_of(unsigned tile) {
    return dynamic_shared_memory() + tile % Row::kStages * Layout::kStageBytes;
  }
  static FAE_DEVICE WarpResults<Row>& results() {
    return shared_at<WarpResults<Row>>(dynamic_shared_memory());
  }

  FAE_DEVICE int first_row() const { return (warp_ & ((1 << row_bits_) - 1)) * kBlock; }

  FAE_DEVICE void attend(DecodeRows<Row>& rows, int tile) const {
    constexpr int kKeys = DecodeRows<Row>::kKeys;
#pragma unroll 1
    for (int key = (warp_ >> row_bits_) * kKeys; key < Row::kTileKv;
         key += Layout::kWarps * kKeys >> row_bits_) {
      rows.attend(tile * Row::kTileKv + key, KTile{stage_of(tile) + key * KTile::kRowBytes},
                  VTile{stage_of(tile) + KTile::kBytes + key * VTile::kRowBytes});
    }
  }

  FAE_DEVICE void join_warps(PromotedQuads<Row>& promoted) const {
    DecodeLine const& line = params_.line;
    constexpr int kQuadBits = std::countr_zero(Row::kHeadDimV / 4u);
#pragma unroll 1
    for (int i = threadIdx.x; i < piece_.item.rows.size() << kQuadBits; i += Layout::kThreads) {
      Quad const quad = Quad::at(i, kQuadBits);
      if (quad.col >= params_.out.cols) break;
      Partial parts[Layout::kWarps];
#pragma unroll
      for (int nth = 0; nth < Layout::kWarps; ++nth) {
        int const row = quad.row + (nth * kBlock << row_bits_);
        if (row >= Row::kTileQ) continue;
        parts[nth] = {results().weights[row],
                      reinterpret_cast<float4&>(results().means[row][quad.col])};
      }
      Partial total = joined(parts, params_.score.unit_log2);
      if (__builtin_expect(piece_.follows_segment | piece_.precedes_segment, false)) {
        Partial& so_far = promoted.quads[unsigned(i) / Layout::kThreads];
        if (piece_.follows_segment) total = joined({so_far, total}, params_.score.unit_log2);
        so_far = total;
        if (piece_.precedes_segment) continue;
      }
      if (piece_.is_whole) {
        ResultQuad(params_, piece_.item, quad).store<Row::kDType>(total, params_.score);
      } else {
        int const slot =
            line.slot_of(line.share_of(blockIdx.x), line.member_of(blockIdx.x), piece_.opens_item);
        SlotQuad(params_, slot, quad).store(total);
      }
    }
  }

  InferenceParams const& params_;
  Piece const& piece_;
  int warp_;
  int row_bits_;  // 2 to this power warps divide the rows
};

template <class Row>
__global__ void __maxnreg__(DecodeLayout<Row>::kRegisters)
    decode_kernel(__grid_constant__ InferenceParams const params) {
  // After a prefill kernel, decode takes each SM as that leaves it, and need only end later.
  bool const follows_prefill = params.schedule.max_items > 0;
  follows_prefill ? see_inputs() : wait_for_previous_kernel();
  // In a small batch, the first warp alone has lengths to read.
  if (threadIdx.x >= DecodeLayout<Row>::kThreads - 32) take_head_start(params);

  DecodeLine line = params.line;
  line.tile_rows = Row::kTileQ;  // as constants, they cost no division
  line.tile_keys = Row::kTileKv;
  PromotedQuads<Row> promoted;
  for_each_own_piece<DecodeLayout<Row>::kThreads, kSegmentTiles<Row::kTileKv>>(
      params, line,
      [&](Piece const& piece, EvenShares) { DecodePiece<Row>(params, piece).run(promoted); });
  // One block waits for all, and the others make room.
  if (follows_prefill && blockIdx.x == gridDim.x - 1) wait_for_previous_kernel();
}

template <class Row>
cudaError_t launch_decode(InferenceParams const& params, cudaStream_t stream) {
  using Layout = DecodeLayout<Row>;
  return launch<decode_kernel<Row>>({.blocks = dim3(params.line.blocks()),
                                     .threads = Layout::kThreads,
                                     .smem_bytes = Layout::kBytes,
                                     .overlap = params.overlap_launches},
                                    stream, params);
}

}  // namespace fae::sm80
