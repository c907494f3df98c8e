// The L2 prefetch with which a memory-bound kernel starts. A CTA needs about 3 us to find its keys
// and get its loads under way, and the memory would idle meanwhile. So one warp of each CTA first
// prefetches keys and values that some CTA will soon read. Each lane takes at most one run.
#pragma once

#include "common/params/inference.h"
#include "common/ptx/memory.cuh"
#include "common/util/fragment.cuh"

namespace fae {

class KvPrefetcher {
 public:
  FAE_DEVICE explicit KvPrefetcher(InferenceParams const& params)
      : params_(params), plan_(params.kv_prefetch) {}

  // For the decode kernels, which read from first to last: the first slots of each sequence.
  FAE_DEVICE void prefetch_first_slots() const {
    if (lane_run() >= plan_.runs) return;
    auto const [batch, head, slot] = locate(lane_run());
    if (plan_.checks_lengths && slot >= params_.layout.k.seqused(batch) / KvPrefetch::kParts)
      return;
    prefetch(batch, head, slot);
  }

  // For a dense batch in a prefill kernel, which reads from last to first: the last keys of each
  // split (SplitKv::tiles_of).
  template <int kTileKeys>
  FAE_DEVICE void prefetch_last_keys() const {
    if (lane_run() >= plan_.runs) return;
    auto const [nth_split, head, offset] = locate(lane_run());
    int const batch = plan_.splits.quotient(nth_split);
    int const splits_so_far = nth_split - batch * plan_.splits.value + 1;
    int const keys = params_.layout.k.rows;
    int const tiles = ceil_div(keys, kTileKeys);
    int const each = plan_.splits.quotient(tiles);
    int const end = splits_so_far * each + min(splits_so_far, tiles - each * plan_.splits.value);
    int const key = min(end * kTileKeys, keys) - offset - plan_.run_slots;
    if (key >= 0) prefetch(batch, head, key);
  }

 private:
  struct Run {
    int nth_split;  // among those of all sequences
    int head;
    int offset;  // in slots, from where the split's loads start
  };

  static FAE_DEVICE int lane_run() { return lane_index() * gridDim.x + blockIdx.x; }

  FAE_DEVICE Run locate(int run) const {
    int const along = plan_.runs_across.quotient(run);
    int const nth_split = plan_.runs_along.quotient(along);
    return {nth_split, (run - along * plan_.runs_across.value) * plan_.run_heads,
            (along - nth_split * plan_.runs_along.value) * plan_.run_slots};
  }

  FAE_DEVICE void prefetch(int batch, int head, int slot) const {
#if __CUDA_ARCH__ >= 900
    Place const place = params_.k_pages.place_of(slot);
    auto const from = [&](TensorView const& tensor, PageTable const& table, int bytes) {
      if (bytes == 0 || !table.rows.exists(batch)) return;
      int const page = table.pages_of(batch).page_at(place);
      if (table.has(page)) bulk_prefetch_l2(tensor.at(page, place.row, head), bytes);
    };
    from(params_.k, params_.k_pages, plan_.k_bytes);
    from(params_.v, params_.v_pages, plan_.v_bytes);
#endif
  }

  InferenceParams const& params_;
  KvPrefetch const& plan_;
};

}  // namespace fae
