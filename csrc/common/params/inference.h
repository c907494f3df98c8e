// The parameters of a forward call, with what only inference uses: a KV cache, split-KV decode and
// FP8.
#pragma once

#include <type_traits>

#include "common/params/decode.h"
#include "common/params/forward.h"
#include "common/problem/cache_mask.h"
#include "common/problem/descale.h"
#include "common/problem/geometry.h"
#include "common/problem/kv_cache.h"
#include "common/schedule/split_kv.h"
#include "common/schedule/stream_k.h"

namespace fae {

// The FP8 kernel's cache of transposed V in the workspace (kernels/sm90/forward/fp8/vt_cache.cuh).
// It is a circular buffer of entries. The KV heads of a batch are numbered through, and take the
// entries in rotation.
struct VtCache {
  // An entry's two semaphores. They count over all the heads that have used the entry.
  struct Progress {
    int chunks_written;
    int work_tiles_done;
  };

  int count;            // of entries; 0 if each work tile transposes its own V
  int tiles_each;       // of one KV head
  int work_tiles_each;  // that read one KV head
  uint16_t* tiles;
  int* next_chunk;  // the counter from which CTAs fetch chunks to transpose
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
  CacheMaskParams cache_masks;
  SplitKv split_kv;
  SplitPartials split_partials;  // of the prefill kernel; `partials` are those of decode
  ShortSchedule short_schedule;
  // Absorbed MLA: V is also the latent part of the keys, and a product is qv.v + q.k. q and k hold
  // only the rotary channels, of which there may be none. An e4m3 V has `latent_descale` as a key.
  TensorView qv;
  Descale latent_descale;
  // Sparse attention: (sequence, KV head, key) gives the key's page, or kNoSlot. Each sequence has
  // one query, and each page one slot.
  StridedView<int const> indices;

  FAE_PORTABLE CacheLayout cache_layout() const { return {layout, first_slot, k_pages.rows}; }

  // What the quantiser's subtraction of the keys' mean took off this row's q.k
  // (auxiliary/key_mean.cu). `row` counts from the sequence's start, and may lie past its end.
  FAE_PORTABLE float score_offset(Sequence const& sequence, int head, int row) const {
    if (!score_offsets || row >= sequence.q.len) return 0.f;
    return score_offsets(sequence.batch, head, sequence.q.start + row);
  }
};

// The parameters of the kernel for one row of the kernel table, where one template serves calls
// with and without a KV cache.
template <class Cfg>
using ParamsOf = std::conditional_t<Cfg::kPass == Pass::forward, ForwardParams, InferenceParams>;

// Whether it is a prefill kernel, which can split the keys (schedule/split_kv.h).
template <class Cfg>
inline constexpr bool kIsPrefill = Cfg::kPass == Pass::forward_cache;

// Whether that kernel takes tree_mask and key_ranges.
template <class Cfg>
inline constexpr bool kTakesCacheMasks = Cfg::kPass != Pass::forward && Cfg::kPath == Path::general;

template <class Cfg>
using MaskOf = std::conditional_t<kTakesCacheMasks<Cfg>, CacheMask, Mask>;

template <class Cfg>
FAE_PORTABLE MaskOf<Cfg> mask_of(ParamsOf<Cfg> const& params, Sequence const& sequence) {
  if constexpr (kTakesCacheMasks<Cfg>) {
    return {params.cache_masks, params.window, sequence};
  } else {
    return {params.window, sequence};
  }
}

}  // namespace fae
