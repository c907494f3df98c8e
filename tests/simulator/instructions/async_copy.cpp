// cp.async: each lane's own small copies from global to shared memory.
#include <cstring>

#include "machine/address.h"
#include "ptx/statement.h"

namespace sim {
namespace {

constexpr auto kProxy = SharedMemory::Proxy::generic;

auto landing(Warp& warp) {
  return
      [&warp](SharedSpan span) { warp.block.shared.finish_write(span.offset, span.bytes, kProxy); };
}

Action start_copy(Statement& s) {
  Address const to(s[0], s.take_space()), from(s[1], s.take_space());
  u32 const bytes = s[2].constant.value();
  // How many bytes to read, or a predicate that says to read none. Zeros fill the rest.
  bool const has_limit = s.operands.size() > 3u + s.take("L2::cache_hint");
  return [=, limit = has_limit ? s[3] : s[2]](Warp& warp) {
    u32 const ignoring = limit.bits == 1 ? warp.true_lanes(limit) : 0;
    for (int const lane : LanesOf{warp.active}) {
      u32 const read = limit.bits > 1 ? warp.get(limit, lane) : ignoring >> lane & 1 ? 0 : bytes;
      if (read > bytes) SIM_FAIL("a copy of %u bytes is told to read %u", bytes, read);
      u32 const offset = to.own_offset(warp, lane, bytes);
      u8* const target = warp.block.shared.start_write(offset, bytes, warp.pc, kProxy);
      std::memset(target, 0, bytes);
      if (read) {
        u64 const source = from.value(warp, lane);
        check_alignment(source, bytes);
        std::memcpy(target, global_pointer(warp, source, read, Access::read), read);
      }
      warp.async_copies[lane].add({offset, bytes});
    }
  };
}

Action arrive_after_copies(Statement& s) {
  s.take("arrive");
  s.take("b64");
  return [counts = s.take("noinc"), address = Address(s[0], s.take_space())](Warp& warp) {
    for (int const lane : LanesOf{warp.active}) {
      u32 const offset = address.own_offset(warp, lane, 8);
      if (!counts) warp.block.mbarrier(offset).expect_arrival();
      auto& copies = warp.async_copies[lane];
      warp.block.grid.later(warp, [&warp, &copies, offset, total = copies.added()] {
        MBarrier& barrier = warp.block.mbarrier(offset);
        barrier.when_seen([&warp, &copies, total] { copies.finish_first(total, landing(warp)); });
        barrier.arrive(1);
      });
    }
  };
}

Action async_copy(Statement& s) {
  if (!s.take("async") || s.take("bulk")) return {};
  if (s.take("mbarrier")) return arrive_after_copies(s);
  int const which = s.take_one_of({"commit_group", "wait_all", "wait_group"});
  if (which < 0) return start_copy(s);
  return [which, later = which == 2 ? s[0].constant.value() : 0](Warp& warp) {
    for (int const lane : LanesOf{warp.active}) {
      if (which <= 1) warp.async_copies[lane].commit();
      if (which >= 1) warp.async_copies[lane].finish_groups(later, landing(warp));
    }
  };
}

Decoders const decoders = {{"cp", async_copy}};

}  // namespace
}  // namespace sim
