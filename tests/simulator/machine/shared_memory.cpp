#include "machine/shared_memory.h"

#include "machine/fault.h"

namespace sim {
namespace {

constexpr char kUnawaited[] = "a copy into it has not been waited for";

}  // namespace

SharedMemory::SharedMemory(Program const& program, u32 end)
    : program_(program),
      end_(end),
      words_(end / 4 + 1, kJunk),
      marks_(words_.size()),
      chunks_(end / kChunkBytes + 1) {}

void SharedMemory::fail(char const* what, u32 offset, u32 other_pc) const {
  SIM_FAIL("race at byte %d of shared memory: %s\n    that is %s", int(offset - kFirstSharedByte),
           what, program_.describe(other_pc).c_str());
}

inline void SharedMemory::check_bounds(u32 offset, u32 bytes) const {
  if (offset >= kFirstSharedByte && u64(offset) + bytes <= end_) return;
  SIM_FAIL("shared memory out of bounds: %u bytes at byte %d of %u", bytes,
           int(offset - kFirstSharedByte), end_ - kFirstSharedByte);
}

inline u8 SharedMemory::marks_of(u32 offset, u32 bytes) const {
  u8 const* const marks = &marks_[offset / 4];
  if (bytes == kChunkBytes) return marks[0] | marks[1] | marks[2] | marks[3];
  u8 all = 0;
  for (u32 word = 0; 4 * word < bytes; ++word) all |= marks[word];
  return all;
}

inline void SharedMemory::set_marks(u32 offset, u32 bytes, u8 marks) {
  std::fill_n(&marks_[offset / 4], (bytes + 3) / 4, marks);
  any_unfenced_ |= marks == kUnfenced;
}

u8 const* SharedMemory::read(u32 offset, u32 bytes) const {
  check_bounds(offset, bytes);
  if (marks_of(offset, bytes) & kArriving) {
    fail(kUnawaited, offset, chunks_[offset / kChunkBytes].writer_pc);
  }
  return reinterpret_cast<u8 const*>(words_.data()) + offset;
}

u8* SharedMemory::overwrite(u32 offset, u32 bytes, u32 pc, u8 marks, u8 forbidden) {
  check_bounds(offset, bytes);
  for (u32 at = offset; at < offset + bytes; at += kChunkBytes) {
    Chunk& chunk = chunks_[at / kChunkBytes];
    if (chunk.readers) fail("a read of it has not been waited for", at, chunk.reader_pc);
    if (marks_of(at, std::min(bytes, kChunkBytes)) & forbidden) {
      fail(kUnawaited, at, chunk.writer_pc);
    }
    chunk.writer_pc = pc;
  }
  set_marks(offset, bytes, marks);
  return reinterpret_cast<u8*>(words_.data()) + offset;
}

u8* SharedMemory::write(u32 offset, u32 bytes, u32 pc) {
  return overwrite(offset, bytes, pc, kUnfenced, kArriving);
}

u8* SharedMemory::start_write(u32 offset, u32 bytes, u32 pc, Proxy proxy) {
  // Spare threads may repeat another's cp.async rather than branch around it.
  bool const may_repeat =
      proxy == Proxy::generic && offset < end_ && chunks_[offset / kChunkBytes].writer_pc == pc;
  return overwrite(offset, bytes, pc, kArriving, may_repeat ? 0 : kArriving);
}

void SharedMemory::finish_write(u32 offset, u32 bytes, Proxy proxy) {
  set_marks(offset, bytes, proxy == Proxy::generic ? kUnfenced : 0);
}

u8 const* SharedMemory::start_read(u32 offset, u32 bytes, u32 pc) {
  check_bounds(offset, bytes);
  for (u32 at = offset; at < offset + bytes; at += kChunkBytes) {
    Chunk& chunk = chunks_[at / kChunkBytes];
    u8 const marks = marks_of(at, kChunkBytes);
    if (marks & kArriving) fail(kUnawaited, at, chunk.writer_pc);
    if (marks & kUnfenced) fail("no fence.proxy.async followed a write to it", at, chunk.writer_pc);
    ++chunk.readers;
    chunk.reader_pc = pc;
  }
  return reinterpret_cast<u8 const*>(words_.data()) + offset;
}

void SharedMemory::finish_read(u32 offset, u32 bytes) {
  for (u32 at = offset; at < offset + bytes; at += kChunkBytes) --chunks_[at / kChunkBytes].readers;
}

void SharedMemory::fence_proxies() {
  if (!any_unfenced_) return;
  for (u8& marks : marks_) marks &= ~kUnfenced;
  any_unfenced_ = false;
}

void SharedMemory::mark_barrier(u32 offset, u32 pc) {
  overwrite(offset, 8, pc, kBarrier, kArriving);
}

bool SharedMemory::holds_barrier(u32 offset) const {
  check_bounds(offset, 8);
  return marks_[offset / 4] & marks_[offset / 4 + 1] & kBarrier;
}

void SharedMemory::check_all_finished() const {
  for (u32 at = kFirstSharedByte; at < end_; at += 4) {
    Chunk const& chunk = chunks_[at / kChunkBytes];
    if (marks_[at / 4] & kArriving) {
      fail("the block exits with a copy into it in flight", at, chunk.writer_pc);
    }
    if (chunk.readers) fail("the block exits with a read of it in flight", at, chunk.reader_pc);
  }
}

}  // namespace sim
