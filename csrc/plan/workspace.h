// Laying out the caller's workspace.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fae {

// A bump allocator whose every allocation starts on a cache line. With a null workspace it only
// counts bytes, so a size query runs the same code as the call.
class WorkspaceAllocator {
 public:
  static constexpr size_t kAlignment = 128;

  explicit WorkspaceAllocator(void* workspace) : base_(reinterpret_cast<uintptr_t>(workspace)) {}

  template <class T>
  T* take(size_t count) {
    uintptr_t const address = round_up(base_) + taken_;
    taken_ += round_up(count * sizeof(T));
    return reinterpret_cast<T*>(address);
  }

  // The workspace may start at any address, so this includes the room to align it.
  size_t bytes() const { return taken_ > 0 ? taken_ + kAlignment : 0; }

 private:
  static size_t round_up(size_t x) { return (x + kAlignment - 1) / kAlignment * kAlignment; }

  uintptr_t base_;
  size_t taken_ = 0;
};

}  // namespace fae
