// The kernel after decode. Each block has the two slots of one decode block, and an item's rows are
// shared among the blocks of all its pieces, so the work is even however finely it was split. The
// order of the sums is fixed. Any further blocks fill gaps.
#include "common/decode_output.cuh"
#include "common/gaps.cuh"
#include "common/launch.cuh"
#include "common/passes.h"
#include "common/sync.cuh"

namespace fae {
namespace {

constexpr int kSlotThreads = 128;
constexpr int kThreads = 2 * kSlotThreads;
constexpr int kLoadsAtOnce = 4;  // the time goes to waiting for L2

FAE_DEVICE Partial from_other_lane(Partial const& mine, int distance) {
  auto const fetch = [&](float value) { return __shfl_xor_sync(kWholeWarp, value, distance); };
  return {{fetch(mine.weight.reference), fetch(mine.weight.sum)},
          {fetch(mine.mean.x), fetch(mine.mean.y), fetch(mine.mean.z), fetch(mine.mean.w)}};
}

// Every `step`-th piece of the item, from that of `block` on.
FAE_DEVICE Partial gather(InferenceParams const& params, Piece const& piece, Quad quad, int block,
                          int step) {
  Partial total;
  for (; block < piece.blocks.end; block += kLoadsAtOnce * step) {
    Partial loaded[kLoadsAtOnce];
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      int const from = block + i * step;
      if (from < piece.blocks.end) loaded[i] = load_partial(params, piece.slot_of(from), quad);
    }
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) total.join(loaded[i], params.score.unit_log2);
  }
  return total;
}

// A team of lanes takes one Quad, and its members take different pieces.
template <DType kDType>
FAE_DEVICE void join_pieces(InferenceParams const& params, Piece const& piece) {
  int const pieces = piece.blocks.size();
  int teams = 32;  // in a warp; with two, a piece is still read in whole sectors
  while (teams > 2 && 32 / teams * kLoadsAtOnce < pieces) teams /= 2;
  int const quads_per_row = params.out.cols / 4;
  int const quads = piece.item.rows.size() * quads_per_row;
  int const warp = threadIdx.x % kSlotThreads / 32 * pieces + (blockIdx.x - piece.blocks.begin);
  int const member = lane_index() / teams;

  for (int first = warp * teams; first < quads; first += kSlotThreads / 32 * pieces * teams) {
    int const index = first + lane_index() % teams;
    Quad const quad = Quad::at(lesser(index, quads - 1), quads_per_row);
    Partial total = gather(params, piece, quad, piece.blocks.begin + member, 32 / teams);
    for (int distance = teams; distance < 32; distance *= 2) {
      total.join(from_other_lane(total, distance), params.score.unit_log2);
    }
    if (member == 0 && index < quads) store_result<kDType>(params, piece.item, quad, total);
  }
}

FAE_DEVICE void check_and_fill(InferenceParams const& params) {
  CacheGeometry const geometry = params.cache_geometry();
  bool const reports = params.error_word && blockIdx.x == params.line.blocks;
  auto const report = [&](fae_index_error error) {
    if (reports && error != FAE_INDEX_OK) *params.error_word = error;
  };
  bool const rooms_valid = rooms_are_valid<kThreads>(geometry, report);
  for (int b = threadIdx.x; reports && rooms_valid && b < geometry.batch; b += kThreads) {
    if (!geometry.is_valid(b)) report(geometry.fault(b));
  }
  fill_gaps<kThreads>(geometry, geometry.q, {{params.out}, params.lse}, rooms_valid,
                      params.line.blocks);
}

template <DType kDType>
__global__ void __launch_bounds__(kThreads) join(__grid_constant__ InferenceParams const params) {
  wait_for_earlier_kernels();
  if (blockIdx.x >= params.line.blocks) return check_and_fill(params);
  Piece const piece = params.slots.pieces[2 * blockIdx.x + threadIdx.x / kSlotThreads];
  if (!piece.blocks.empty()) join_pieces<kDType>(params, piece);
}

}  // namespace

cudaError_t launch_join(InferenceParams const& params, cudaStream_t stream) {
  bool const fills = params.schedule.ragged && !params.schedule.queue;
  int const fill_blocks = fills ? blocks_to_fill(params.geometry, params.geometry.q.rows) : 0;
  LaunchShape const shape = {.blocks = dim3(params.line.blocks + fill_blocks),
                             .threads = kThreads,
                             .overlap = params.overlap_launches};
  return params.dtype == DType::fp16 ? launch<join<DType::fp16>>(shape, stream, params)
                                     : launch<join<DType::bf16>>(shape, stream, params);
}

}  // namespace fae
