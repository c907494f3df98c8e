#include "instructions/lanewise.h"

namespace sim {
namespace {

std::array<Reg, 1 + kMaxSources> registers_of(Statement const& s) {
  if (s.operands.size() > 1 + kMaxSources) SIM_FAIL("too many operands");
  std::array<Reg, 1 + kMaxSources> regs;
  for (size_t i = 0; i < s.operands.size(); ++i) {
    if (s[i].negated || s[i].offset || !s[i].items.empty()) SIM_FAIL("an operand of another form");
    regs[i] = s[i];
  }
  return regs;
}

}  // namespace

Action lanewise(Statement const& s, LaneLoop loop) {
  if (int(s.operands.size()) != 1 + loop.source_count) return {};
  auto const regs = registers_of(s);
  std::array<u32, 1 + kMaxSources> slots;
  for (int i = 0; i <= kMaxSources; ++i)
    slots[i] = loop.is_wide[i] ? regs[i].wide_slot : regs[i].slot;
  return [slots, run = loop.run, is_wide = loop.is_wide[0]](Warp& warp) {
    void const* sources[kMaxSources];
    for (int i = 0; i < kMaxSources; ++i) sources[i] = warp.narrow({slots[1 + i]});
    alignas(32) u64 result[kLanes];
    run(result, sources);
    if (is_wide) return store_active(warp, warp.wide({0, slots[0]}), result);
    store_active(warp, warp.narrow({slots[0]}), reinterpret_cast<u32*>(result));
  };
}

Action each_lane(Statement const& s, std::function<u64(u64 const*)> f) {
  return [regs = registers_of(s), count = s.operands.size(), f](Warp& warp) {
    for (int const lane : LanesOf{warp.active}) {
      u64 sources[kMaxSources] = {};
      for (size_t i = 1; i < count; ++i) sources[i - 1] = warp.get(regs[i], lane);
      warp.set(regs[0], lane, f(sources));
    }
  };
}

}  // namespace sim
