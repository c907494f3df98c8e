// What the lanes of a warp do together: shuffles, votes and reductions.
#include "instructions/lanewise.h"
#include "machine/shared_memory.h"

namespace sim {
namespace {

// `f(warp, lane, members)` gives a lane's result, and the predicate after the bar. The member mask
// is the last operand.
template <class F>
Action among_members(Statement& s, F f) {
  Reg const mask = s.operands.back();
  s.needs_members(mask);
  return [=, result = s[0]](Warp& warp) {
    std::pair<u32, bool> answers[kLanes];
    for (int const lane : LanesOf{warp.active}) {
      u32 const members = warp.narrow(mask)[lane] & warp.active;
      if (!(members >> lane & 1)) SIM_FAIL("lane %d is not in its own member mask", lane);
      answers[lane] = f(warp, lane, members);
    }
    for (int const lane : LanesOf{warp.active}) {
      warp.set(result, lane, answers[lane].first);
      if (!result.items.empty()) warp.set(result.items[0], lane, answers[lane].second);
    }
  };
}

Action shuffle(Statement& s) {
  enum { kUp, kDown, kButterfly, kIndex };
  int const mode = s.take_one_of({"up", "down", "bfly", "idx"});
  s.take("b32");
  Reg const value = s[1], step = s[2], bounds = s[3];
  return among_members(s, [=](Warp& warp, int lane, u32 members) {
    int const b = warp.narrow(step)[lane] & 31, c = warp.narrow(bounds)[lane];
    int const segment = c >> 8 & 31, first = lane & segment, limit = first | (c & 31 & ~segment);
    int source = mode == kUp          ? lane - b
                 : mode == kDown      ? lane + b
                 : mode == kButterfly ? lane ^ b
                                      : first | (b & ~segment);
    bool const is_inside = mode == kUp ? source >= limit : source <= limit;
    if (!is_inside) source = lane;
    return std::pair(members >> source & 1 ? warp.narrow(value)[source] : kJunk, is_inside);
  });
}

Action vote(Statement& s) {
  int const mode = s.take_one_of({"all", "any", "uni", "ballot"});
  if (mode < 0) return {};
  s.take_type();
  return among_members(s, [mode, predicate = s[1]](Warp& warp, int, u32 members) {
    u32 const yes = warp.true_lanes(predicate) & members;
    u32 const answers[] = {yes == members, yes != 0, yes == members || yes == 0, yes};
    return std::pair(answers[mode], false);
  });
}

Action match(Statement& s) {
  bool const wants_all = s.take_one_of({"any", "all"}) == 1;
  s.take_type();
  return among_members(s, [=, value = Reg(s[1])](Warp& warp, int lane, u32 members) {
    u32 same = 0;
    for (int const other : LanesOf{members}) {
      same |= u32(warp.get(value, other) == warp.get(value, lane)) << other;
    }
    return std::pair(wants_all && same != members ? 0 : same, same == members);
  });
}

Action reduce(Statement& s) {
  Reduction const join = reduction(take_reduction(s), s.take_type());
  return among_members(s, [=, value = Reg(s[1])](Warp& warp, int, u32 members) {
    u32 total = warp.get(value, *LanesOf{members});
    for (int const other : LanesOf{members & (members - 1)}) {
      total = join(total, warp.get(value, other));
    }
    return std::pair(total, false);
  });
}

Action elect(Statement& s) {
  return among_members(s, [](Warp&, int lane, u32 members) {
    return std::pair<u32, bool>(*LanesOf{members}, lane == *LanesOf{members});
  });
}

Action active_mask(Statement& s) {
  s.take("b32");
  return [result = Reg(s[0])](Warp& warp) {
    for (int const lane : LanesOf{warp.active}) warp.set(result, lane, warp.active);
  };
}

Decoders const decoders = {{"shfl", shuffle}, {"vote", vote},   {"match", match},
                           {"redux", reduce}, {"elect", elect}, {"activemask", active_mask}};

}  // namespace
}  // namespace sim
