// The part of a backward plan for a kernel that works in rounds (common/schedule/rounds.h).
#include <algorithm>
#include <bit>

#include "plan/schedule.h"

namespace fae {
namespace {

using namespace wide_backward;

// Each phase ends with some SMs idle, and each round adds to the fp32 sums, so a round should give
// an SM several work tiles of either kind. 132 SMs get 32 x 64 tiles, which take 128 MiB.
RoundLimits limits_for(BatchLayout const& layout, Device const& device) {
  int const kv_tiles = clamp(std::bit_ceil(unsigned(device.sm_count / 3)), 2, kMaxTerms);
  int const q_tiles = kv_tiles / 2;
  double const all_tiles = double(layout.batch) * layout.q.heads *
                           ceil_div(layout.q.rows, kTileRows) * ceil_div(layout.k.rows, kTileRows);
  // A call without scores needs no slot, but Rounds divides by their number.
  return {q_tiles, kv_tiles, int(std::clamp<double>(all_tiles, 1, q_tiles * kv_tiles))};
}

}  // namespace

size_t plan_rounds(BackwardParams& p, Device const& device, WorkspaceAllocator& allocator) {
  size_t const before = allocator.bytes();
  RoundPlan& rounds = p.rounds;
  rounds.ctas = device.sm_count;
  rounds.limits = limits_for(p.layout, device);
  rounds.slots = allocator.take<uint16_t>(size_t(rounds.limits.slots) * RoundPlan::kSlotValues);

  size_t const before_cleared = allocator.bytes();
  rounds.counters = allocator.take<RoundCounters>(1);
  for (Accumulator* sums : {&p.dk_acc, &p.dv_acc}) {
    sums->lane_major = p.dq_acc.lane_major;
    sums->data = allocator.take<float>(sums->floats());
  }
  rounds.cleared_bytes = allocator.bytes() - before_cleared;
  return allocator.bytes() - before;
}

}  // namespace fae
