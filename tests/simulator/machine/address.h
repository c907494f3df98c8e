// From an instruction's address to host memory, with every check on the way.
#pragma once

#include "machine/block.h"
#include "machine/global_memory.h"

namespace sim {

// Where shared and local memory lie among generic addresses. No host pointer is so high.
inline constexpr u64 kSharedWindow = u64(0x51) << 56;
inline constexpr u64 kLocalWindow = u64(0x52) << 56;

inline u64 window_of(Space space) {
  return space == Space::shared ? kSharedWindow : space == Space::local ? kLocalWindow : 0;
}

inline Space space_of(u64 generic) {
  u64 const window = generic >> 32 << 32;
  return window == kSharedWindow  ? Space::shared
         : window == kLocalWindow ? Space::local
                                  : Space::global;
}

inline void check_alignment(u64 address, u32 alignment) {
  if (address & (alignment - 1)) {
    SIM_FAIL("misaligned address: %#lx is no multiple of %u", address, alignment);
  }
}

enum class Access { read, write };

inline u8* global_pointer(Warp const& warp, u64 address, size_t bytes, Access access) {
  if (global_memory().range_of(address, bytes).is_constant) {
    if (access == Access::write) SIM_FAIL("a write to a parameter or a constant");
  } else if (access == Access::write) {
    overlap().write(warp.sees, address, bytes);
  } else {
    overlap().read(warp.sees, address, bytes);
  }
  return reinterpret_cast<u8*>(address);
}

// An operand in brackets.
class Address {
 public:
  Address(Operand const& operand, Space space)
      : base_(operand),
        offset_(operand.offset),
        space_(operand.space == Space::generic ? space : operand.space) {}

  u64 value(Warp& warp, int lane) const { return warp.get(base_, lane) + offset_; }

  u32 shared(Warp& warp, int lane, u32 alignment) const {
    u64 const address = value(warp, lane);
    if (space_ == Space::generic && space_of(address) != Space::shared) {
      SIM_FAIL("%#lx is not an address in shared memory", address);
    }
    check_alignment(address, alignment);
    return address;
  }

  // The same, where the instruction cannot reach another block.
  u32 own_offset(Warp& warp, int lane, u32 alignment) const {
    u32 const address = shared(warp, lane, alignment);
    if (&warp.block.owner_of(address) != &warp.block) SIM_FAIL("the address is another block's");
    return Block::offset_of(address);
  }

  // Of one aligned value.
  u8* pointer(Warp& warp, int lane, u32 bytes, Access access) const {
    u64 const address = value(warp, lane);
    check_alignment(address, bytes);
    Space const space = space_ == Space::generic ? space_of(address) : space_;
    if (space == Space::local) return warp.local_memory(lane, u32(address), bytes);
    if (access == Access::write) warp.block.grid.note_progress();
    if (space != Space::shared) return global_pointer(warp, address, bytes, access);
    SharedMemory& memory = warp.block.owner_of(address).shared;
    u32 const offset = Block::offset_of(address);
    return access == Access::write ? memory.write(offset, bytes, warp.pc)
                                   : const_cast<u8*>(memory.read(offset, bytes));
  }

 private:
  Reg base_;
  i64 offset_;
  Space space_;
};

}  // namespace sim
