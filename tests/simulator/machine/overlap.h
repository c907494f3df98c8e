// What a launch may touch while the one before it may still run. The rules are those of sync.cuh.
#pragma once

#include <unordered_set>
#include <utility>

#include "machine/fault.h"
#include "ptx/program.h"

namespace sim {

// How much of the earlier work a warp can count on.
enum class Sees { nothing, inputs, everything };

class Overlap {
 public:
  void start_launch(bool overlaps) {
    written_before_ = std::exchange(written_, {});
    overlaps_ = owes_wait_ = overlaps;
  }

  void note_wait() { owes_wait_ = false; }

  void end_launch() const {
    if (owes_wait_) SIM_FAIL("no warp does griddepcontrol.wait, in a launch that overlaps");
  }

  void read(Sees sees, u64 address, size_t bytes) const {
    if (!overlaps_ || sees == Sees::everything) return;
    check_sees_inputs(sees);
    for (u64 chunk = address / kChunkBytes; chunk * kChunkBytes < address + bytes; ++chunk) {
      if (written_before_.contains(chunk)) {
        SIM_FAIL("a result of the earlier launch is read before griddepcontrol.wait");
      }
    }
  }

  void write(Sees sees, u64 address, size_t bytes) {
    if (overlaps_) check_sees_inputs(sees);
    for (u64 chunk = address / kChunkBytes; chunk * kChunkBytes < address + bytes; ++chunk) {
      written_.insert(chunk);
    }
  }

 private:
  static constexpr u64 kChunkBytes = 16;

  static void check_sees_inputs(Sees sees) {
    if (sees != Sees::nothing) return;
    SIM_FAIL("global memory is touched before griddepcontrol.wait, in a launch that overlaps");
  }

  std::unordered_set<u64> written_, written_before_;
  bool overlaps_ = false;
  bool owes_wait_ = false;
};

inline Overlap& overlap() {
  static Overlap state;
  return state;
}

}  // namespace sim
