#include "plan/sm90_forward.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace fae {
namespace {

constexpr int kWarpgroupRows = 64;  // of a math group

bool has_two_groups(Kernel const& kernel) { return kernel.tile_q == 2 * kWarpgroupRows; }

// How many items a block takes.
double waves(BatchLayout const& layout, int rows, int tile_q, int packed_heads_log2,
             Device const& device) {
  double const items = double(layout.batch) * ceil_div(rows, tile_q >> packed_heads_log2) *
                       (layout.q.heads >> packed_heads_log2);
  return std::ceil(items / device.sm_count);
}

// The same 64 rows of several heads waste less than more rows of one, on the diagonal and at a
// sequence's end. That gains 11% on short packed sequences, but loses 4% in two rounds (H200).
int packed_heads_log2(BatchLayout const& layout, int rows, int tile_q, Device const& device) {
  if (waves(layout, rows, tile_q, 0, device) <= 2) return 0;
  return std::countr_zero(unsigned(layout.group | tile_q / kWarpgroupRows));
}

// The most keys that a query sees, up to its own.
int longest_walk(Window window, int keys) {
  return std::min({keys, window.left + 1, window.chunk > 0 ? window.chunk : keys});
}

// The two blocks of a pair keep in step, and of two tiles one waits while the other has the
// diagonal. At 1024 tokens that gains 1% at head size 128 and 7% with e4m3 at 256, and at 4096 it
// gains 4% at 96 and 128 (H200). Two heads have the same diagonal.
int least_keys_for_pairs(Kernel const& kernel, bool by_heads) {
  if (by_heads) return 1024;
  if (!has_two_groups(kernel) || kernel.head_dim <= 64) return 8192;
  return kernel.head_dim <= 96 ? 4096 : 1024;
}

// For a masked or ragged call, whose walks must be long and many.
bool uneven_pairs_pay(InferenceParams const& p, Sequence const& usual, Kernel const& kernel,
                      Device const& device, bool by_heads) {
  if (!has_two_groups(kernel) && kernel.pass != Pass::fp8) return false;
  return longest_walk(p.window, usual.k.len) >= least_keys_for_pairs(kernel, by_heads) &&
         waves(p.layout, usual.q.len, kernel.tile_q, p.schedule.packed_heads_log2, device) >
             kFewWaves;
}

// The GPU runs at its power limit, so what counts is energy. Two blocks that share each load of K
// and V read half as much from L2, and gain 1 to 5% (H200).
void pair_blocks(InferenceParams& p, Sequence const& usual, Kernel const& kernel,
                 Device const& device) {
  Schedule& schedule = p.schedule;
  BatchLayout const& layout = p.layout;
  bool const is_dense = kernel.pass != Pass::forward_cache && !p.is_cache && !schedule.varlen;
  if (device.sm_count % 2 != 0 || (kernel.pass == Pass::fp8 && !is_dense)) return;
  bool const by_heads = (layout.group >> schedule.packed_heads_log2) % 2 == 0;
  bool const by_tiles = is_dense && ceil_div(layout.q.rows, schedule.tile_rows) % 2 == 0;
  if (!by_heads && !by_tiles) return;
  bool const is_uneven = p.window.hides_keys() || schedule.varlen;
  if (is_uneven && !uneven_pairs_pay(p, usual, kernel, device, by_heads)) return;
  schedule.multicast = true;
  schedule.cluster_spans_heads = by_heads;
  schedule.cluster_spans_tiles = !by_heads;
}

}  // namespace

bool large_tiles_pay(BatchLayout const& layout, int rows, Kernel const& kernel,
                     Device const& device) {
  constexpr double kTimePerRow = 0.87;  // of that with two groups, at head size 64 (H200)
  auto const rows_per_block = [&](int tile_q) {
    return tile_q *
           waves(layout, rows, tile_q, packed_heads_log2(layout, rows, tile_q, device), device);
  };
  return kTimePerRow * rows_per_block(kernel.tile_q) <= rows_per_block(2 * kWarpgroupRows);
}

void shape_forward_items(InferenceParams& p, Sequence const& usual, Kernel const& kernel,
                         Device const& device) {
  if (kernel.arch != Arch::sm90) return;
  if (kernel.pass != Pass::fp8) {
    p.schedule.packed_heads_log2 = packed_heads_log2(p.layout, usual.q.len, kernel.tile_q, device);
    p.schedule.tile_rows >>= p.schedule.packed_heads_log2;
  }
  pair_blocks(p, usual, kernel, device);
}

}  // namespace fae
