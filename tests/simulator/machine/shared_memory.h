// A block's shared memory, and what is going on in each part of it.
//
// Asynchronous operations move their data at once, and mark it until the wait that ends them. An
// access that could see or disturb one, at any timing that a GPU may choose, is then a fault.
#pragma once

#include "ptx/program.h"

namespace sim {

// NaN as f32, f16, bf16 and e4m3, and far out of range as an index.
inline constexpr u32 kJunk = 0x7FFF7FFF;

class SharedMemory {
 public:
  SharedMemory(Program const& program, u32 end);

  // By ld, st, ldmatrix and the like.
  u8 const* read(u32 offset, u32 bytes) const;
  u8* write(u32 offset, u32 bytes, u32 pc);

  // cp.async writes through the generic proxy, and TMA through the async one.
  enum class Proxy { generic, async };
  u8* start_write(u32 offset, u32 bytes, u32 pc, Proxy proxy);
  void finish_write(u32 offset, u32 bytes, Proxy proxy);

  // By wgmma and bulk copies, in whole chunks.
  static constexpr u32 kChunkBytes = 16;
  u8 const* start_read(u32 offset, u32 bytes, u32 pc);
  void finish_read(u32 offset, u32 bytes);

  void fence_proxies();

  // An mbarrier lasts until something is written over it.
  void mark_barrier(u32 offset, u32 pc);
  bool holds_barrier(u32 offset) const;

  void check_all_finished() const;

 private:
  enum Mark : u8 { kArriving = 1, kUnfenced = 2, kBarrier = 4 };
  struct Chunk {
    u32 readers = 0, reader_pc = 0, writer_pc = 0;
  };

  void check_bounds(u32 offset, u32 bytes) const;
  u8 marks_of(u32 offset, u32 bytes) const;
  void set_marks(u32 offset, u32 bytes, u8 marks);
  u8* overwrite(u32 offset, u32 bytes, u32 pc, u8 marks, u8 forbidden);
  [[noreturn]] void fail(char const* what, u32 offset, u32 other_pc) const;

  Program const& program_;
  u32 end_;
  std::vector<u32> words_;
  std::vector<u8> marks_;  // of each word
  std::vector<Chunk> chunks_;
  bool any_unfenced_ = false;
};

}  // namespace sim
