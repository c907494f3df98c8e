// Loads, stores, atomics and addresses.
#include "instructions/lanewise.h"
#include "machine/address.h"

namespace sim {
namespace {

u64 load_bits(u8 const* from, int bytes) {
  if (bytes == 4) return *reinterpret_cast<u32 const*>(from);
  u64 bits = 0;
  std::memcpy(&bits, from, bytes);
  return bits;
}

void store_bits(u8* to, u64 bits, int bytes) {
  if (bytes == 4) return void(*reinterpret_cast<u32*>(to) = bits);
  std::memcpy(to, &bits, bytes);
}

Type take_element(Statement& s) {
  s.take_one_of({"v2", "v4", "v8"});
  return s.take_type();
}

Action load(Statement& s) {
  bool const may_poll = s.take_one_of({"volatile", "acquire", "relaxed"}) >= 0;
  Address const address(s[1], s.take_space());
  Type const type = take_element(s);
  return [=, results = s[0].elements(), bytes = type.bytes()](Warp& warp) {
    for (int const lane : LanesOf{warp.active}) {
      u8 const* from = address.pointer(warp, lane, bytes * results.size(), Access::read);
      for (Reg const result : results) {
        warp.set(result, lane, extend(load_bits(from, bytes), type));
        from += bytes;
      }
    }
    if (may_poll) warp.yield();
  };
}

// One word to a block of the cluster, counted on an mbarrier there.
Action store_async(Statement& s) {
  Space const space = s.take_space();
  s.take("mbarrier::complete_tx::bytes");
  return [to = Address(s[0], space), value = Reg(s[1]), counter = Address(s[2], space),
          bytes = s.take_type().bytes()](Warp& warp) {
    for (int const lane : LanesOf{warp.active}) {
      store_bits(to.pointer(warp, lane, bytes, Access::write), warp.get(value, lane), bytes);
      u32 const at = counter.shared(warp, lane, 8);
      warp.block.owner_of(at).mbarrier(Block::offset_of(at)).expect_bytes(-bytes);
    }
    warp.block.grid.note_progress();
  };
}

Action store(Statement& s) {
  if (s.take("async")) return store_async(s);
  s.take("volatile");
  Address const address(s[0], s.take_space());
  return [=, values = s[1].elements(), bytes = take_element(s).bytes()](Warp& warp) {
    for (int const lane : LanesOf{warp.active}) {
      u8* to = address.pointer(warp, lane, bytes * values.size(), Access::write);
      for (Reg const value : values) {
        store_bits(to, warp.get(value, lane), bytes);
        to += bytes;
      }
    }
  };
}

Action atomic(Statement& s) {
  bool const returns = s.name == "atom", compares = s.take("cas");
  Address const address(s[returns], s.take_space());
  Type const type = take_element(s);
  Reduction const reduce = compares ? Reduction() : reduction(take_reduction(s), type);
  auto const results = returns ? s[0].elements() : std::vector<Reg>();
  auto const values = s[returns + 1].elements();
  Reg const replacement = compares ? Reg(s[3]) : Reg();
  return [=, bytes = type.bytes()](Warp& warp) {
    for (int const lane : LanesOf{warp.active}) {
      u8* at = address.pointer(warp, lane, bytes * values.size(), Access::read);
      for (size_t i = 0; i < values.size(); ++i, at += bytes) {
        u64 const old = load_bits(at, bytes), value = warp.get(values[i], lane);
        u64 const next = !compares                                  ? reduce(old, value)
                         : extend(old, type) == extend(value, type) ? warp.get(replacement, lane)
                                                                    : old;
        // One that changes nothing is a poll, and must not pass for progress.
        if (next != old) address.pointer(warp, lane, bytes * values.size(), Access::write);
        store_bits(at, next, bytes);
        if (returns) warp.set(results[i], lane, old);
      }
    }
    if (returns) warp.yield();
  };
}

Action convert_address(Statement& s) {
  bool const to_space = s.take("to");
  u64 const window = window_of(s.take_space());
  s.take_type();
  i64 const added = std::exchange(s.operands.at(1).offset, 0) + (to_space ? -window : window);
  return each_lane(s, [=](u64 const* x) { return x[0] + added; });
}

Action is_in_space(Statement& s) {
  return each_lane(s, [space = s.take_space()](u64 const* x) { return space_of(x[0]) == space; });
}

Action map_to_block(Statement& s) {
  s.take_space();
  s.take_type();
  return each_lane(s, [](u64 const* x) {
    return (x[0] & ~(u64(0xFF) << Block::kRankShift)) | u32(x[1]) << Block::kRankShift;
  });
}

Action prefetch(Statement& s) {
  s.take_space();
  s.take_one_of({"L1", "L2", "tensormap"});
  return [](Warp&) {};
}

// The line may then hold anything, so it gets NaN.
Action discard(Statement& s) {
  constexpr int kLineBytes = 128;
  Address const address(s[0], s.take_space());
  s.take("L2");
  return [=](Warp& warp) {
    for (int const lane : LanesOf{warp.active}) {
      std::memset(address.pointer(warp, lane, kLineBytes, Access::write), 0xFF, kLineBytes);
    }
  };
}

Action create_cache_policy(Statement& s) {
  s.take("fractional");
  s.take_type();
  return each_lane(s, [](u64 const*) { return 0; });
}

Action fence(Statement& s) {
  bool const is_proxy = s.take("proxy") && s.take("async");
  Space const space = s.take_space();
  if (s.take("gl")) {  // see see_inputs in sync.cuh
    return [](Warp& warp) { warp.sees = std::max(warp.sees, Sees::inputs); };
  }
  s.take_one_of({"sc", "mbarrier_init", "alias"});
  if (!is_proxy || space == Space::global) return [](Warp&) {};
  return [](Warp& warp) { warp.block.shared.fence_proxies(); };
}

Decoders const decoders = {
    {"ld", load},
    {"ldu", load},
    {"st", store},
    {"atom", atomic},
    {"red", atomic},
    {"cvta", convert_address},
    {"isspacep", is_in_space},
    {"mapa", map_to_block},
    {"prefetch", prefetch},
    {"discard", discard},
    {"createpolicy", create_cache_policy},
    {"fence", fence},
    {"membar", fence},
};

}  // namespace
}  // namespace sim
