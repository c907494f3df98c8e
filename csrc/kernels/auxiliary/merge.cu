// The kernel of fae_merge: combines results of attention over disjoint sets of keys, each weighted
// by its lse, into the result over all of them.
//
// A team of neighbouring lanes takes one head of one query. To keep the memory busy, a lane loads
// two chunks of 16 bytes from each of the first two parts, and their lse, before it waits for any.
// It reads a chunk in every part before it writes it, because the merged result may be one of the
// parts.
#include <algorithm>
#include <bit>

#include "common/attention/softmax_state.cuh"
#include "common/params/auxiliary.h"
#include "common/util/launch.cuh"

namespace fae {
namespace {

constexpr int kThreads = 128;
constexpr int kLaneChunks = 2;

// Neighbouring teams take the same head of this many tokens, whose lse fill one 32-byte sector.
constexpr int kRunTokens = 8;

// A chunk is one or two quads of four columns, the unit of a Partial.
template <int kPartDType>
constexpr int kChunkQuads = kPartDType == FAE_FLOAT32 ? 1 : 2;

struct Row {
  int batch, row, head;
};

template <DType kDType>
FAE_DEVICE float4 widen(uint32_t low_pair, uint32_t high_pair) {
  float2 const low = unpack_pair<kDType>(low_pair), high = unpack_pair<kDType>(high_pair);
  return {low.x, low.y, high.x, high.y};
}

template <int kPartDType>
FAE_DEVICE float4 quad_of(uint4 chunk, int quad) {
  if constexpr (kPartDType == FAE_FLOAT32) return reinterpret_cast<float4 const&>(chunk);
  constexpr DType kDType = kPartDType == FAE_FLOAT16 ? DType::fp16 : DType::bf16;
  return quad == 0 ? widen<kDType>(chunk.x, chunk.y) : widen<kDType>(chunk.z, chunk.w);
}

template <DType kDType>
FAE_DEVICE uint2 narrow(float4 values) {
  return {pack_pair<kDType>(values.x, values.y), pack_pair<kDType>(values.z, values.w)};
}

template <int kQuads>
FAE_DEVICE void store_chunk(char* row, int chunk, int dtype, Partial const (&quads)[kQuads]) {
  if (dtype == FAE_FLOAT32) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i)
      reinterpret_cast<float4*>(row)[chunk * kQuads + i] = quads[i].out;
    return;
  }
  auto const narrowed = [&](int i) {
    return dtype == FAE_FLOAT16 ? narrow<DType::fp16>(quads[i].out)
                                : narrow<DType::bf16>(quads[i].out);
  };
  if constexpr (kQuads == 1) {
    reinterpret_cast<uint2*>(row)[chunk] = narrowed(0);
  } else {
    uint2 const low = narrowed(0), high = narrowed(1);
    reinterpret_cast<uint4*>(row)[chunk] = {low.x, low.y, high.x, high.y};
  }
}

// A lane's chunks of a row: `first`, and those that follow it at distances of `step`.
struct LaneChunks {
  int first, step, end;

  FAE_DEVICE int at(int i) const { return first + i * step; }
  FAE_DEVICE bool has(int i) const { return at(i) < end; }
};

// What a lane reads of one part. A part past the last has no keys.
struct Loaded {
  float lse = -kInfinity;
  uint4 chunks[kLaneChunks] = {};

  FAE_DEVICE Loaded(MergeParams const& params, int index, Row row, LaneChunks mine) {
    if (index >= params.count) return;
    Result const& part = params.parts[index];
    auto const* const from =
        reinterpret_cast<uint4 const*>(&part.out(row.batch, row.row, row.head));
    lse = part.lse(row.batch, row.head, row.row);
#pragma unroll
    for (int i = 0; i < kLaneChunks; ++i) {
      if (mine.has(i)) chunks[i] = from[mine.at(i)];
    }
  }

  template <int kPartDType>
  FAE_DEVICE Partial partial(int chunk, int quad) const {
    return {SoftmaxState::of_lse(lse), quad_of<kPartDType>(chunks[chunk], quad)};
  }
};

template <int kPartDType>
FAE_DEVICE SoftmaxState merge_chunks(MergeParams const& params, Row row, LaneChunks mine) {
  constexpr int kQuads = kChunkQuads<kPartDType>;
  Partial totals[kLaneChunks][kQuads];
  auto const for_each_quad = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kLaneChunks * kQuads; ++i) visit(i / kQuads, i % kQuads);
  };
  Loaded const a(params, 0, row, mine), b(params, 1, row, mine);
  for_each_quad([&](int chunk, int quad) {
    totals[chunk][quad] =
        combined({a.partial<kPartDType>(chunk, quad), b.partial<kPartDType>(chunk, quad)}, kLog2E);
  });
#pragma unroll 1
  for (int index = 2; index < params.count; ++index) {
    Loaded const next(params, index, row, mine);
    SoftmaxState const state = totals[0][0].state;  // so that all quads share their weights
    for_each_quad([&](int chunk, int quad) {
      Partial& total = totals[chunk][quad];
      total = combined({{state, total.out}, next.partial<kPartDType>(chunk, quad)}, kLog2E);
    });
  }
  char* const to = &params.merged.out(row.batch, row.row, row.head);
#pragma unroll
  for (int i = 0; i < kLaneChunks; ++i) {
    if (mine.has(i)) store_chunk(to, mine.at(i), params.merged_dtype, totals[i]);
  }
  return totals[0][0].state;
}

// How the lanes divide the rows among them.
struct Teams {
  int lanes_log2;
  FastDivmod heads, rows;

  FAE_DEVICE Row own_row() const {
    int const team = blockIdx.x * (kThreads >> lanes_log2) + (threadIdx.x >> lanes_log2);
    int const run_of_head = floor_div(team, kRunTokens);
    int const run = heads.quotient(run_of_head);
    int const token = (run - run_of_head) * kRunTokens + team;
    int const batch = rows.quotient(token);
    return {batch, token - batch * rows.value, run_of_head - run * heads.value};
  }
};

template <int kPartDType>
__global__ void __launch_bounds__(kThreads, 8)
    merge(__grid_constant__ MergeParams const params, Teams const teams) {
  int const team_lanes = 1 << teams.lanes_log2;
  int const member = threadIdx.x % team_lanes;
  Row const row = teams.own_row();
  int const chunks = row.batch < params.batch ? params.cols / (4 * kChunkQuads<kPartDType>) : 0;
  SoftmaxState state;
#pragma unroll 1
  for (int first = member; first < chunks; first += kLaneChunks * team_lanes) {
    state = merge_chunks<kPartDType>(params, row, {first, team_lanes, chunks});
  }
  __syncwarp();  // the team's other lanes may still be reading the lse that this overwrites
  if (params.merged.lse && member == 0 && chunks > 0) {
    params.merged.lse(row.batch, row.head, row.row) = state.lse(1.f);
  }
}

template <int kPartDType>
cudaError_t launch_for_parts(MergeParams const& params, cudaStream_t stream) {
  int const lanes = ceil_div(params.cols / (4 * kChunkQuads<kPartDType>), kLaneChunks);
  Teams const teams = {int(std::bit_width(unsigned(std::min(lanes, 32) - 1))),
                       FastDivmod::of(params.heads), FastDivmod::of(params.rows)};
  int64_t const rows =
      int64_t(ceil_div(params.batch * params.rows, kRunTokens)) * kRunTokens * params.heads;
  int64_t const ctas = ((rows << teams.lanes_log2) + kThreads - 1) / kThreads;
  return launch<merge<kPartDType>>({.grid = dim3(ctas), .threads = kThreads}, stream, params,
                                   teams);
}

}  // namespace

cudaError_t launch_merge(MergeParams const& params, cudaStream_t stream) {
  if (params.batch == 0 || params.rows == 0 || params.heads == 0) return cudaSuccess;
  if (params.part_dtype == FAE_FLOAT32) return launch_for_parts<FAE_FLOAT32>(params, stream);
  return params.part_dtype == FAE_FLOAT16 ? launch_for_parts<FAE_FLOAT16>(params, stream)
                                          : launch_for_parts<FAE_BFLOAT16>(params, stream);
}

}  // namespace fae
