// Device pointers are host pointers. This knows which of them a kernel may follow.
#pragma once

#include "ptx/program.h"

namespace sim {

class GlobalMemory {
 public:
  struct Range {
    u64 begin = 0, end = 0;
    bool is_constant = false;  // parameters and __constant__ variables

    bool holds(u64 address, size_t bytes) const {
      return begin <= address && address < end && bytes <= end - address;
    }
  };

  // Filled with 0xFF, which is NaN.
  u8* allocate(size_t bytes, bool is_constant = false);
  bool free(void* memory);

  // Memory that belongs to the caller.
  void lend(u64 begin, size_t bytes);
  void end_loans();

  Range const& range_of(u64 address, size_t bytes) {
    if (!latest_.holds(address, bytes)) latest_ = search(address, bytes);
    return latest_;
  }

 private:
  Range search(u64 address, size_t bytes) const;

  std::map<u64, Range> owned_;
  std::vector<Range> lent_;
  Range latest_;
};

inline GlobalMemory& global_memory() {
  static GlobalMemory memory;
  return memory;
}

}  // namespace sim
