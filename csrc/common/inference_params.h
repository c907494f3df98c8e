// A checked and planned forward call, with what only inference uses: a KV cache and e4m3.
#pragma once

#include <type_traits>

#include "common/cache.h"
#include "common/decode_line.h"
#include "common/params.h"
#include "common/value_slots.h"

namespace fae {

// The factors from the stored values of an e4m3 tensor to the true ones.
struct Descale {
  Strided<float const> values;  // (batch, head / heads_together, block); absent: all 1
  int heads_together = 1;
  int blocks = kMaxRows;  // that many if one value serves every token

  // `token` counts from the sequence's start. Only the GPU knows whether the blocks suffice for
  // packed sequences.
  FAE_PORTABLE float at(int batch, int head, int token, int* error_word) const {
    int const block = div_down(token, FAE_FP8_BLOCK);
    if (block < blocks) return values ? values(batch, div_down(head, heads_together), block) : 1.f;
    if (error_word) *error_word = FAE_DESCALE_IS_SHORT;
    return NAN;
  }
};

struct Weight;

// The pieces of items that the decode kernel leaves for the join kernel. See DecodeLine::slot_of.
struct PieceSlots {
  Weight* weights;  // (slot, row)
  float* means;     // (slot, row, column of out)
  int rows;
};

// What decode_head_start.cuh prefetches. A run is rows of K, or of V, that lie side by side.
struct HeadStart {
  // At most one of so many parts of a sequence is fetched. More would hold up the first loads of
  // the blocks that read the rest.
  static constexpr int kParts = 4;

  int runs;
  int run_heads;
  int run_slots;
  Divisor runs_across;  // the heads
  Divisor runs_along;   // the slots of one sequence
  bool heeds_lengths;   // and not only the capacity
};

// `dtype` is that of out.
struct InferenceParams : ForwardParams {
  bool is_cache;
  int e4m3_inputs;  // 0; 2 for k and v; 3 for q too
  Descale q_descale, k_descale, v_descale;
  Strided<float const> score_offsets;  // only with e4m3 q: (batch, head, row), added to q.k
  PageTable k_pages, v_pages;
  Strided<int const> first_slot;
  DecodeLine line;
  PieceSlots slots;
  HeadStart head_start;
  ValueSlots value_slots;

  FAE_PORTABLE CacheGeometry cache_geometry() const { return {geometry, first_slot}; }

  // `row` counts from the sequence's start, and may lie past its end.
  FAE_PORTABLE float score_offset(Sequence const& sequence, int head, int row) const {
    if (!score_offsets || row >= sequence.q.len) return 0.f;
    return score_offsets(sequence.batch, head, sequence.q.start + row);
  }
};

// What a row of the kernel table receives, for kernels that serve both passes.
template <class Row>
using ParamsOf = std::conditional_t<Row::kPass == Pass::forward, ForwardParams, InferenceParams>;

}  // namespace fae
