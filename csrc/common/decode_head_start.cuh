// A decode block needs about 3 us to find its keys and get its loads under way, and the memory
// would idle meanwhile. So the blocks first ask L2 for the first slots of every sequence, which
// some block will read later. That saves 4 us a call (H200).
#pragma once

#include "common/fragment.cuh"
#include "common/inference_params.h"

namespace fae {

FAE_DEVICE void prefetch_run(Rows const& tensor, PageTable const& table, int batch, Place place,
                             int head, int rows) {
#if __CUDA_ARCH__ >= 900
  int const page = table.pages_of(batch).page_at(place);
  if (!table.has(page)) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(tensor.at(page, place.row, head)),
               "r"(2 * rows * tensor.cols));
#endif
}

// By one warp of each block, a run to a lane.
FAE_DEVICE void take_head_start(InferenceParams const& params) {
  HeadStart const& start = params.head_start;
  int const run = lane_index() * gridDim.x + blockIdx.x;
  if (run >= start.runs) return;
  int const along = start.runs_across.quotient(run);
  int const head = (run - along * start.runs_across.value) * start.run_heads;
  int const batch = start.runs_along.quotient(along);
  int const slot = (along - batch * start.runs_along.value) * start.run_slots;
  if (start.heeds_lengths && slot >= params.geometry.k.used(batch) / HeadStart::kParts) return;
  Place const place = params.k_pages.place_of(slot);
  int const rows = start.run_heads * start.run_slots;
  prefetch_run(params.k, params.k_pages, batch, place, head, rows);
  prefetch_run(params.v, params.v_pages, batch, place, head, rows);
}

}  // namespace fae
