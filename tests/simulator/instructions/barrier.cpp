// The barriers of warps, blocks and clusters, and mbarriers.
#include "machine/address.h"
#include "ptx/statement.h"

namespace sim {
namespace {

Action warp_barrier(Statement& s) {
  s.needs_members(s[0]);
  s.instruction().meets_anywhere = true;
  return [](Warp&) {};
}

Action cluster_barrier(Statement& s) {
  if (s.take("arrive")) {
    return [](Warp& warp) {
      if (warp.cluster_generation) SIM_FAIL("two arrivals at the cluster's barrier with no wait");
      Cluster& cluster = warp.block.cluster;
      warp.cluster_generation = cluster.generation;
      ++cluster.arrived_warps;
      cluster.release_if_complete();
      warp.block.grid.note_progress();
    };
  }
  s.take("wait");
  return [](Warp& warp) {
    u64 const generation = warp.block.cluster.generation;
    if (warp.cluster_generation.value_or(generation) == generation) return warp.stall();
    warp.cluster_generation.reset();
  };
}

void arrive(Warp& warp, int index, u32 expected) {
  NamedBarrier& barrier = warp.block.barriers[index];
  if (expected % kLanes) SIM_FAIL("a barrier for %u threads, which are not whole warps", expected);
  u32 const all = warp.block.warps.size() * kLanes;
  if (barrier.arrived &&
      (barrier.expected ? barrier.expected : all) != (expected ? expected : all)) {
    SIM_FAIL("barrier %d is used for %u threads and for %u at once", index, barrier.expected,
             expected);
  }
  barrier.expected = expected;
  barrier.arrived += kLanes;
  warp.block.release_if_complete(index);
  warp.block.grid.note_progress();
}

Action barrier(Statement& s) {
  if (s.take("warp")) return warp_barrier(s);
  s.needs_whole_warp();
  if (s.take("cluster")) return cluster_barrier(s);
  bool const waits = !s.take("arrive"), votes = s.take("red");
  int const tally = votes ? s.take_one_of({"and", "or", "popc"}) : 0;
  if (votes) s.take_type();
  auto const count =
      s.operands.size() > 1u + 2 * votes ? std::optional<Reg>(s[votes + 1]) : std::nullopt;
  return [=, result = Reg(s[0]), id = Reg(s[votes]), vote = s.operands.back()](Warp& warp) {
    Block& block = warp.block;
    u32 const index = warp.uniform(id, "the barrier's number");
    if (index >= block.barriers.size()) SIM_FAIL("there is no barrier %u", index);
    NamedBarrier& barrier = block.barriers[index];
    if (!warp.is_at_barrier) {
      if (votes) barrier.votes.yes += std::popcount(warp.true_lanes(vote) & warp.active);
      if (votes) barrier.votes.no += std::popcount(~warp.true_lanes(vote) & warp.active);
      if (waits) block.barrier_of_warp[warp.index] = index;
      arrive(warp, index, count ? warp.uniform(*count, "the barrier's count") : 0);
    }
    warp.is_at_barrier = block.barrier_of_warp[warp.index] >= 0;
    if (warp.is_at_barrier) return warp.stall();
    auto const [yes, no] = block.votes_for_warp[warp.index];
    for (int const lane : LanesOf{votes ? warp.active : 0}) {
      warp.set(result, lane, tally == 0 ? no == 0 : tally == 1 ? yes > 0 : yes);
    }
  };
}

// `f(warp, lane, barrier)` changes the mbarrier, which may be another block's.
template <class F>
Action update_mbarrier(Address address, F f) {
  return [=](Warp& warp) {
    for (int const lane : LanesOf{warp.active}) {
      u32 const at = address.shared(warp, lane, 8);
      f(warp, lane, warp.block.owner_of(at).mbarrier(Block::offset_of(at)));
    }
    warp.block.grid.note_progress();
  };
}

Action test_mbarrier(Statement& s, Address address) {
  s.take("parity");  // the state that an arrival returns is its phase, with the same low bit
  return [=, result = Reg(s[0]), phase = Reg(s[2])](Warp& warp) {
    MBarrier* barrier = nullptr;
    u32 latest = 0;
    bool all_passed = true;
    for (int const lane : LanesOf{warp.active}) {
      u32 const offset = address.own_offset(warp, lane, 8);
      if (!barrier || offset != latest) barrier = &warp.block.mbarrier(latest = offset);
      bool const passed = barrier->test(warp.get(phase, lane) & 1);
      warp.set(result, lane, passed);
      all_passed &= passed;
    }
    if (!all_passed) warp.yield();
  };
}

Action mbarrier(Statement& s) {
  Space const space = s.take_space();
  s.take("b64");
  if (s.take_one_of({"try_wait", "test_wait"}) >= 0) return test_mbarrier(s, {s[1], space});
  if (int const which = s.take_one_of({"init", "inval"}); which >= 0) {
    return [which, address = Address(s[0], space), count = Reg(s.operands.back())](Warp& warp) {
      for (int const lane : LanesOf{warp.active}) {
        u32 const offset = address.own_offset(warp, lane, 8);
        if (which == 0) warp.block.init_mbarrier(offset, warp.get(count, lane), warp.pc);
        if (which == 1) warp.block.shared.write(offset, 8, warp.pc);
      }
    };
  }
  if (int const drops = s.take_one_of({"arrive", "arrive_drop"}); drops >= 0) {
    bool const expects = s.take("expect_tx");
    s.take("noComplete");
    auto const amount = s.operands.size() > 2 ? std::optional<Reg>(s[2]) : std::nullopt;
    return update_mbarrier(
        {s[1], space}, [=, state = Reg(s[0])](Warp& warp, int lane, MBarrier& b) {
          u32 const value = amount ? warp.get(*amount, lane) : 1, arrivals = expects ? 1 : value;
          warp.set(state, lane, b.phase());
          if (expects) b.expect_bytes(value);
          if (drops) b.drop(arrivals);
          b.arrive(arrivals);
        });
  }
  int const completes = s.take_one_of({"expect_tx", "complete_tx"});
  if (completes < 0) return {};
  return update_mbarrier({s[0], space}, [=, bytes = Reg(s[1])](Warp& warp, int lane, MBarrier& b) {
    b.expect_bytes((completes ? -1 : 1) * i64(u32(warp.get(bytes, lane))));
  });
}

Decoders const decoders = {{"bar", barrier}, {"barrier", barrier}, {"mbarrier", mbarrier}};

}  // namespace
}  // namespace sim
