#include "api/forward_items.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace fae {
namespace {

constexpr int kGroupRows = 64;  // of a math group

// How many items a block takes.
double rounds(Geometry const& g, int rows, int tile_q, int abreast_log2, Device const& device) {
  double const items =
      double(g.batch) * div_up(rows, tile_q >> abreast_log2) * (g.q.heads >> abreast_log2);
  return std::ceil(items / device.sm_count);
}

// The same 64 rows of several heads waste less than more rows of one, on the diagonal and at a
// sequence's end. That gains 11% on short packed sequences, but loses 4% in two rounds (H200).
int abreast_log2(Geometry const& g, int rows, int tile_q, Device const& device) {
  if (rounds(g, rows, tile_q, 0, device) <= 2) return 0;
  return std::countr_zero(unsigned(g.group | tile_q / kGroupRows));
}

// The most keys that a query sees before its own.
int reach(ForwardParams const& p, int keys) {
  int const chunk = p.window.chunk > 0 ? p.window.chunk : kMaxRows;
  return std::min({keys - 1, p.window.left, chunk - 1});
}

// The GPU runs at its power limit, so what counts is energy. Two blocks that share each load of K
// and V read half as much from L2, and gain 1 to 5% (H200).
void pair_blocks(InferenceParams& p, Sequence const& usual, Kernel const& kernel,
                 Device const& device) {
  Schedule& schedule = p.schedule;
  Geometry const& g = p.geometry;
  bool const is_masked = p.window.hides_keys();
  bool const is_dense = kernel.pass != Pass::prefill && !p.is_cache && !schedule.ragged;
  if (device.sm_count % 2 != 0 || (kernel.pass == Pass::fp8 && !is_dense)) return;
  bool const by_heads = (g.group >> schedule.abreast_log2) % 2 == 0;
  bool const by_tiles = is_dense && div_up(g.q.rows, schedule.tile_rows) % 2 == 0;
  if (!by_heads && !by_tiles) return;
  if (is_masked || schedule.ragged) {
    // The two keep in step, and of two tiles one waits while the other has the diagonal. At head
    // size 128 that breaks even at 2048 tokens, and at 96 and 128 it gains 4% at 4096 (H200).
    int const least_for_tiles = kernel.head_dim > 96 ? 2048 : kernel.head_dim > 64 ? 4096 : 8192;
    bool const has_two_groups = kernel.tile_q <= 2 * kGroupRows;
    int const least_keys = by_heads ? 1024 : has_two_groups ? least_for_tiles : 8192;
    bool const walks_are_long = reach(p, usual.k.len) + 1 >= least_keys;
    bool const walks_are_many =
        rounds(g, usual.q.len, kernel.tile_q, schedule.abreast_log2, device) > kFewRounds;
    bool const kernel_gains = has_two_groups || kernel.pass == Pass::fp8;
    if (!walks_are_long || !walks_are_many || !kernel_gains) return;
  }
  schedule.paired = true;
  schedule.pairs_heads = by_heads;
  schedule.pairs_tiles = !by_heads;
}

}  // namespace

bool large_tiles_pay(Geometry const& g, int rows, Kernel const& kernel, Device const& device) {
  constexpr double kTimePerRow = 0.87;  // of that with two groups, at head size 64 (H200)
  auto const rows_per_block = [&](int tile_q) {
    return tile_q * rounds(g, rows, tile_q, abreast_log2(g, rows, tile_q, device), device);
  };
  return kTimePerRow * rows_per_block(kernel.tile_q) <= rows_per_block(2 * kGroupRows);
}

void shape_forward_items(InferenceParams& p, Sequence const& usual, Kernel const& kernel,
                         Device const& device) {
  if (kernel.arch != Arch::sm90) return;
  if (kernel.pass != Pass::fp8) {
    p.schedule.abreast_log2 = abreast_log2(p.geometry, usual.q.len, kernel.tile_q, device);
    p.schedule.tile_rows >>= p.schedule.abreast_log2;
  }
  pair_blocks(p, usual, kernel, device);
}

bool queue_pays(ForwardParams const& p, Kernel const& kernel, Device const& device) {
  Geometry const& g = p.geometry;
  if (!p.window.hides_keys()) return false;
  // Under a causal mask each tile is longer than the last by the same, so two rounds in opposite
  // directions cancel if they hold whole heads. With few tiles that beats the queue by 3 to 5%, but
  // at head size 256 it loses 4% (H200).
  bool const grows_evenly =
      p.window.left == Window::kUnbounded && p.window.chunk == 0 && g.k.rows >= g.q.rows;
  int const tiles = std::max(div_up(g.q.rows, p.schedule.tile_rows), 1);
  bool const cancels = grows_evenly && !p.schedule.paired && 2 * device.sm_count % tiles == 0;
  return !(cancels && tiles <= 4 && kernel.head_dim <= 128);
}

}  // namespace fae
