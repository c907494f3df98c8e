// The epilogue of the prefill kernels, for a warp's 16 rows. A row's keys may be divided in two
// ways (schedule/split_kv.h): into segments, which one warp takes in turn, and into splits, which
// are work tiles of their own. Both end in `combined`, from the last keys to the first.
#pragma once

#include "common/attention/softmax.cuh"
#include "common/params/inference.h"
#include "common/ptx/workarounds.cuh"

namespace fae {

// The softmax of a lane's two rows over some of their keys, and the factors that normalise O.
struct RowStates {
  SoftmaxState states[2];
  RowPair factor;

  template <DType kDType>
  static FAE_DEVICE RowStates of(Softmax<kDType> const& softmax, ForwardParams const& params,
                                 RowPair v_scale) {
    RowStates rows;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows.factor[half] = softmax.finalize_partial(params.score, half, rows.states[half]) *
                          (params.dropout.keep_scale * v_scale[half]);
    }
    return rows;
  }
};

// The result over the segments that are done. Like PromotedSum it lies in local memory, starts
// uninitialised, and must be a variable of its own.
template <int kCols>
union CombinedSegments {
  FAE_DEVICE CombinedSegments() {}

  // Call this after a segment's last softmax. Returns the states over all segments so far.
  FAE_DEVICE RowStates add_states(RowStates const& segment, ScoreParams const& params,
                                  bool is_first) {
    Memory& memory = in_local_memory(memory_);
    RowStates total = {.factor = {1.f, 1.f}};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      SoftmaxState const earlier = is_first ? SoftmaxState{} : memory.total[half];
      total.states[half] =
          combined({{earlier}, {segment.states[half]}}, params.exp_scale_log2).state;
      memory.earlier[half] = earlier;
      memory.total[half] = total.states[half];
    }
    memory.latest = segment;
    return total;
  }

  // Call this after its last PV. If its rows saw no key, `out` may hold anything.
  FAE_DEVICE void add_out(Fragment<kCols> const& out, ScoreParams const& params, bool is_first) {
    Memory& memory = in_local_memory(memory_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      SoftmaxState const earlier = memory.earlier[half], latest = memory.latest.states[half];
      float const factor = memory.latest.factor[half];
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        auto const value = [&](int i) { return out[8 * block + 2 * half + i] * factor; };
        float4& so_far = memory.out[half][block];
        so_far = combined({{earlier, is_first ? float4{} : so_far},
                           {latest, {value(0), value(1), value(4), value(5)}}},
                          params.exp_scale_log2)
                     .out;
      }
    }
  }

  // O over all segments so far, normalised.
  FAE_DEVICE Fragment<kCols> out() {
    Memory const& memory = in_local_memory(memory_);
    Fragment<kCols> values;
#pragma unroll
    for (int i = 0; i < values.kSize; i += 8) {
      float4 const upper = memory.out[0][i / 8], lower = memory.out[1][i / 8];
      float const block[] = {upper.x, upper.y, lower.x, lower.y,
                             upper.z, upper.w, lower.z, lower.w};
#pragma unroll
      for (int j = 0; j < 8; ++j) values[i + j] = block[j];
    }
    return values;
  }

 private:
  static constexpr int kBlocks = kCols / 16;

  struct Memory {
    float4 out[2][kBlocks];
    SoftmaxState earlier[2], total[2];  // without and with the latest segment
    RowStates latest;
  } memory_;
};

// Where a warp's results go once its work tile is done: to out and lse, or if that was a split, to
// a partial result.
class SplitRows {
 public:
  static constexpr int kWhole = -1;  // as `partial`

  // The first row in SplitPartials of this split, whose rows are ordered by query and then by head.
  static FAE_DEVICE int partial_of(BatchLayout const& layout, SplitWorkTile const& work) {
    if (work.splits == 1) return kWhole;
    return work.first_partial + work.split * work.sequence.q.len * layout.q.heads;
  }

  // Whether a work tile with only one segment must pass through CombinedSegments all the same, so
  // that its roundings are those of the combine kernel.
  static FAE_DEVICE bool combines_lone_segment(InferenceParams const& params, int partial) {
    return params.split_kv.is_batch_invariant & (partial == kWhole);
  }

  FAE_DEVICE SplitRows(InferenceParams const& params, WorkTile const& work, int first_row,
                       int partial)
      : params_(params), work_(work), first_row_(first_row), partial_(partial) {}

  FAE_DEVICE bool is_whole() const { return partial_ == kWhole; }

  // Stores the lse or the partial states. Returns the factors that O still needs.
  FAE_DEVICE RowPair store_states(RowStates const& rows) const {
    if (!is_whole()) store_partial_states(rows);
    if (!is_whole() || (!params_.lse && !params_.sinks)) return rows.factor;
    // The lanes of a quad divide the two rows among them.
    int const half = lane_index() % 2;
    SoftmaxState const state = half ? rows.states[1] : rows.states[0];
    auto const [token, head] = query(half);
    float lse = state.lse(params_.score.exp_scale);
    float own = 1.f;
    if (__builtin_expect(bool(params_.sinks), false)) add_sink(params_.sinks(head), lse, own);
    if (params_.lse && token < work_.sequence.q.len && lane_index() % 4 == half)
      params_.lse(work_.sequence.batch, head, work_.sequence.q.start + token) = lse;
    float const other = __shfl_xor_sync(kWholeWarp, own, 1);
    return {rows.factor[0] * (half ? other : own), rows.factor[1] * (half ? own : other)};
  }

  FAE_DEVICE void store_partial_states(RowStates const& rows) const {
    int const half = lane_index() % 2;
    auto const [token, head] = query(half);
    if (token < work_.sequence.q.len && lane_index() % 4 == half)
      params_.split_partials.states[partial_row(token, head)] =
          half ? rows.states[1] : rows.states[0];
  }

  // One of the lane's two rows in the partial result. Past the sequence's end it has no columns.
  struct PartialRow {
    float* data;
    int cols;
  };
  FAE_DEVICE PartialRow partial_out(int half) const {
    auto const [token, head] = query(half);
    return {params_.split_partials.o_partial + partial_row(token, head) * params_.out.cols,
            token < work_.sequence.q.len ? params_.out.cols : 0};
  }

  template <int kCols>
  FAE_DEVICE void store_partial(Fragment<kCols> const& out, RowPair factor,
                                int first_col = 0) const {
    int const lane_col = TileCoord{0, first_col}.lane_col();
    // Without this fence, all products would be shared with the store of a whole result, and spill.
    asm volatile("" : "+f"(factor[0]), "+f"(factor[1]));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto const [row, cols] = partial_out(half);
      float* const first = row + lane_col;
#pragma unroll
      for (int i = 2 * half; i < out.kSize; i += 4) {
        if (col_of(i) >= cols - first_col) continue;
        *reinterpret_cast<float2*>(first + col_of(i)) = {out[i] * factor[half],
                                                         out[i + 1] * factor[half]};
      }
    }
  }

 private:
  FAE_DEVICE Query query(int half) const {
    return params_.schedule.query_in(TileCoord{first_row_, 0}.lane_row(half), work_.head);
  }
  FAE_DEVICE unsigned partial_row(unsigned token, int head) const {
    return partial_ + token * params_.layout.q.heads + head;
  }

  InferenceParams const& params_;
  WorkTile const& work_;
  int first_row_;
  int partial_;
};

}  // namespace fae
