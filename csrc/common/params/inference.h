// A checked and planned forward call, with what only inference uses: a KV cache and e4m3.
#pragma once

#include <type_traits>

#include "common/params/decode.h"
#include "common/params/forward.h"
#include "common/problem/descale.h"
#include "common/problem/geometry.h"
#include "common/problem/kv_cache.h"
#include "common/schedule/stream_k.h"

namespace fae {

// Room in the workspace for the transposed values of a few KV heads. See
// kernels/sm90/forward/fp8/vt_cache.cuh. The KV heads of a batch are counted through, and take the
// slots in turn.
struct VtCache {
  // Over all laps so far.
  struct Progress {
    int chunks_written;
    int work_tiles_done;
  };

  int count;            // 0 if each item transposes its own values
  int tiles_each;       // of one KV head
  int work_tiles_each;  // that read one KV head
  uint16_t* tiles;
  int* next_chunk;  // to be claimed
  Progress* progress;

  FAE_PORTABLE bool are_used() const { return count > 0; }
};

// `dtype` is that of out.
struct InferenceParams : ForwardParams {
  bool is_cache;
  Fp8Inputs fp8_inputs;
  Descale q_descale, k_descale, v_descale;
  StridedView<float const> score_offsets;  // only with e4m3 q: (batch, head, row), added to q.k
  PageTable k_pages, v_pages;
  StridedView<int const> first_slot;
  StreamKSchedule stream_k;
  SplitPartials partials;
  KvPrefetch kv_prefetch;
  VtCache vt_cache;

  FAE_PORTABLE CacheLayout cache_layout() const { return {layout, first_slot}; }

  // `row` counts from the sequence's start, and may lie past its end.
  FAE_PORTABLE float score_offset(Sequence const& sequence, int head, int row) const {
    if (!score_offsets || row >= sequence.q.len) return 0.f;
    return score_offsets(sequence.batch, head, sequence.q.start + row);
  }
};

// What a row of the kernel table receives, for kernels that serve both passes.
template <class Cfg>
using ParamsOf = std::conditional_t<Cfg::kPass == Pass::forward, ForwardParams, InferenceParams>;

}  // namespace fae
