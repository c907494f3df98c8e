// Attention for a few queries per sequence, on mma.sync for every GPU. Its speed is that of reading
// K and V, which it does once for all heads and tokens of a group. decode_line.h shares out the
// keys.
//
//   copy   KV0 KV1 | KV2       | KV3       | ...
//   math   Q       | O += KV0  | O += KV1  | ... | hand over | join, store
//
// Each | is a barrier: a stage has landed, and the one before it is free to refill. The warps
// divide first the rows, 16 each, and then with those that are left the keys of a tile. Each keeps
// its own softmax, and they meet only at the piece's end. A block's loads pause between pieces.
// Where two blocks share an SM, as on Hopper, the other keeps the memory busy.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "common/block_sum.cuh"
#include "common/decode_output.cuh"
#include "common/launch.cuh"
#include "common/sync.cuh"
#include "sm80/cache_tiles.cuh"
#include "sm80/decode_rows.cuh"

namespace fae::sm80 {

template <class Row>
struct DecodeLayout {
  static constexpr int kWarps = Row::kTileQ / kBlock;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kChannelsPerWord = Row::kE4m3Inputs > 0 ? 2 : 1;

  using KTile = SharedTile<Row::kTileKv, Row::kHeadDim / kChannelsPerWord>;
  using VTile = SharedTile<Row::kTileKv, Row::kHeadDimV / kChannelsPerWord>;

  // The warps' results take the room of the stages.
  static constexpr int kStageBytes = KTile::kBytes + VTile::kBytes;
  static constexpr int kBytes = greater(Row::kStages * kStageBytes, sizeof(WarpResults<Row>));
  static_assert(kBytes < Row::kSmemKb * 1024);
};

template <class Row>
class DecodePiece {
  using Layout = DecodeLayout<Row>;
  using KTile = typename Layout::KTile;
  using VTile = typename Layout::VTile;

 public:
  FAE_DEVICE DecodePiece(InferenceParams const& params, Sequence const& sequence,
                         Piece const& piece)
      : params_(params), sequence_(sequence), piece_(piece), warp_(warp_index()) {
    while (row_warps_ * kBlock < piece.item.rows.size()) row_warps_ *= 2;
  }

  FAE_DEVICE void run() const {
    Mask const mask(params_.window, sequence_);
    Range const tiles = piece_.kv_tiles;
    Range const seen = mask.keys_of_any(0, sequence_.q.len)
                           .clamped({tiles.begin * Row::kTileKv, tiles.end * Row::kTileKv});
    CacheTiles<KTile, Layout::kWarps, 1> k(head_of(params_.k, params_.k_pages, seen), tiles.begin);
    CacheTiles<VTile, Layout::kWarps, 1> v(head_of(params_.v, params_.v_pages, seen), tiles.begin);
    auto const load = [&](int tile) {
      if (tile < tiles.end) {
        k.load(tile, {stage_of(tile)});
        v.load(tile, {stage_of(tile) + KTile::kBytes});
      }
      cute::cp_async_fence();
    };

#pragma unroll 1
    for (int tile = tiles.begin; tile < tiles.begin + Row::kStages - 1; ++tile) load(tile);
    DecodeRows<Row> rows(params_, piece_.item, mask, first_row());
#pragma unroll 1
    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
      rows.start_tile(tile * Row::kTileKv);
      cute::cp_async_wait<Row::kStages - 2>();
      __syncthreads();
      load(tile + Row::kStages - 1);
      if (first_row() < piece_.item.rows.size()) attend(rows, tile);
    }

    __syncthreads();
    rows.hand_over(results(), warp_ * kBlock);
    __syncthreads();
    join_warps();
    __syncthreads();  // before the next piece's loads
  }

 private:
  FAE_DEVICE CacheRows head_of(Rows const& tensor, PageTable const& table, Range seen) const {
    return {tensor, table, params_.error_word, sequence_, piece_.item.kv_head, seen};
  }

  static FAE_DEVICE uint32_t stage_of(unsigned tile) {
    return dynamic_shared_memory() + tile % Row::kStages * Layout::kStageBytes;
  }
  static FAE_DEVICE WarpResults<Row>& results() {
    return shared_at<WarpResults<Row>>(dynamic_shared_memory());
  }

  FAE_DEVICE int first_row() const { return (warp_ & (row_warps_ - 1)) * kBlock; }

  FAE_DEVICE void attend(DecodeRows<Row>& rows, int tile) const {
    int const shift = __ffs(row_warps_) - 1;
#pragma unroll 1
    for (int key = (warp_ >> shift) * kBlock; key < Row::kTileKv; key += Row::kTileQ >> shift) {
      rows.attend(tile * Row::kTileKv + key, KTile{stage_of(tile) + key * KTile::kRowBytes},
                  VTile{stage_of(tile) + KTile::kBytes + key * VTile::kRowBytes});
    }
  }

  FAE_DEVICE void join_warps() const {
    int const quads_per_row = params_.out.cols / 4;
    int const slot = piece_.slot_of(blockIdx.x);
    for (int i = threadIdx.x; i < piece_.item.rows.size() * quads_per_row; i += Layout::kThreads) {
      Quad const quad = Quad::at(i, quads_per_row);
      Partial total;
      for (int row = quad.row; row < Row::kTileQ; row += row_warps_ * kBlock) {
        total.join(
            {results().weights[row], reinterpret_cast<float4&>(results().means[row][quad.col])},
            params_.score.unit_log2);
      }
      if (piece_.is_whole()) {
        store_result<Row::kDType>(params_, piece_.item, quad, total);
      } else {
        save_partial(params_, slot, quad, total);
      }
    }
    if (threadIdx.x == 0 && !piece_.is_whole()) params_.slots.pieces[slot] = piece_;
  }

  InferenceParams const& params_;
  Sequence const& sequence_;
  Piece const& piece_;
  int warp_;
  int row_warps_ = 1;  // a power of two
};

// The first stretch that reaches into a block's share of the line.
struct LineStart {
  Stretch stretch;
  int offset;
};

FAE_DEVICE Stretch stretch_of(InferenceParams const& params, int batch) {
  return params.line.stretch(params.geometry, params.window,
                             params.cache_geometry().sequence(batch));
}

// Returns the line's length, which is 0 if cu_seqlens_q is unusable. Every block measures the whole
// line, which costs less than a kernel before this one would. Each thread takes a run of sequences.
template <int kThreads>
FAE_DEVICE int measure_line(InferenceParams const& params, LineStart& start) {
  Geometry const& geometry = params.geometry;
  int const run = div_up(geometry.batch, kThreads);
  Range const mine = Range{0, run}.shifted(threadIdx.x * run).clamped({0, geometry.batch});
  Stretch stretch = {};
  unsigned length = 0;  // bad offsets may make it wrap
  bool rooms_valid = true;
#pragma unroll 1
  for (int batch = mine.begin; batch < mine.end; ++batch) {
    rooms_valid &= geometry.q.room_is_valid(batch);
    if (rooms_valid) stretch = stretch_of(params, batch);
    length += stretch.length();
  }
  unsigned total = 0;
  unsigned const run_offset = sum_before<kThreads>(length, total);

  unsigned const begin = blockIdx.x * params.line.share(total);
  if (rooms_valid && begin - run_offset < length) {
    unsigned offset = run_offset + length - stretch.length();
    while (offset > begin && stretch.sequence.batch > mine.begin) {
      stretch = stretch_of(params, stretch.sequence.batch - 1);
      offset -= stretch.length();
    }
    start = {stretch, int(offset)};
  }
  return __syncthreads_and(rooms_valid) ? total : 0;
}

template <class Row>
__global__ void __launch_bounds__(DecodeLayout<Row>::kThreads)
    decode_kernel(__grid_constant__ InferenceParams const params) {
  __shared__ LineStart start;
  wait_for_earlier_kernels();
  if (threadIdx.x == 0) {
    Piece* const slots = params.slots.pieces + 2 * blockIdx.x;
    slots[0].blocks = slots[1].blocks = {};
  }
  int const length = measure_line<DecodeLayout<Row>::kThreads>(params, start);
  int const share = params.line.share(length);
  Range const mine = Range{0, share}.shifted(blockIdx.x * share).clamped({0, length});
  if (mine.empty()) return;

  auto [stretch, offset] = start;
  while (true) {
    Sequence const sequence = stretch.sequence;
    params.line.for_each_piece(
        stretch, params.geometry.group, offset, blockIdx.x, share,
        [&](Piece const& piece) { DecodePiece<Row>(params, sequence, piece).run(); });
    offset += stretch.length();
    if (offset >= mine.end) return;
    stretch = stretch_of(params, sequence.batch + 1);
  }
}

template <class Row>
cudaError_t launch_decode(InferenceParams const& params, cudaStream_t stream) {
  using Layout = DecodeLayout<Row>;
  return launch<decode_kernel<Row>>({.blocks = dim3(params.line.blocks),
                                     .threads = Layout::kThreads,
                                     .smem_bytes = Layout::kBytes,
                                     .overlap = params.overlap_launches},
                                    stream, params);
}

}  // namespace fae::sm80
