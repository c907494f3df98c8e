// Laying out the caller's workspace.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fae {

// Hands out consecutive pieces of the workspace, each starting on a cache line.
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

  size_t bytes() const { return taken_ > 0 ? taken_ + kAlignment : 0; }

 private:
  static size_t round_up(size_t x) { return (x + kAlignment - 1) / kAlignment * kAlignment; }

  uintptr_t base_;
  size_t taken_ = 0;
};

}  // namespace fae
