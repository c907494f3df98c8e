#include "machine/global_memory.h"

#include <cstdlib>
#include <cstring>

#include "machine/fault.h"
#include "machine/overlap.h"

namespace sim {

u8* GlobalMemory::allocate(size_t bytes, bool is_constant) {
  constexpr size_t kAlignment = 256;
  void* memory = nullptr;
  // The spare bytes keep a small overrun from reaching the next allocation.
  if (bytes > SIZE_MAX / 2 || posix_memalign(&memory, kAlignment, bytes + kAlignment)) return {};
  owned_[u64(memory)] = {u64(memory), u64(memory) + bytes, is_constant};
  return static_cast<u8*>(std::memset(memory, 0xFF, bytes));
}

bool GlobalMemory::free(void* memory) {
  if (!owned_.erase(u64(memory))) return false;
  latest_ = {};
  std::free(memory);
  return true;
}

void GlobalMemory::lend(u64 begin, size_t bytes) { lent_.push_back({begin, begin + bytes}); }

void GlobalMemory::end_loans() {
  lent_.clear();
  overlap() = {};  // other tensors may take these addresses
  latest_ = {};
}

GlobalMemory::Range GlobalMemory::search(u64 address, size_t bytes) const {
  for (Range const& range : lent_) {
    if (range.holds(address, bytes)) return range;
  }
  if (auto after = owned_.upper_bound(address); after != owned_.begin()) {
    if ((--after)->second.holds(address, bytes)) return after->second;
  }
  Range nearest;
  auto const distance = [&](Range const& range) {
    return address < range.begin ? range.begin - address : address - std::min(address, range.end);
  };
  for (Range const& range : lent_) {
    if (distance(range) < distance(nearest)) nearest = range;
  }
  SIM_FAIL(
      "global memory out of bounds: %zu bytes at %#lx, which is byte %ld of the nearest tensor, of "
      "%lu bytes",
      bytes, address, i64(address - nearest.begin), nearest.end - nearest.begin);
}

}  // namespace sim
