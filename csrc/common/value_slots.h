// Room in the workspace for the transposed values of a few KV heads. See sm90/fp8_slots.cuh.
#pragma once

#include "common/geometry.h"

namespace fae {

// The KV heads of a batch are counted through, and take the slots in turn.
struct ValueSlots {
  // Over all laps so far.
  struct Progress {
    int strips_written;
    int items_done;
  };

  int count;       // 0 if each item transposes its own values
  int tiles_each;  // of one KV head
  int items_each;  // that read one KV head
  uint16_t* tiles;
  int* next_strip;  // to be claimed
  Progress* progress;

  FAE_PORTABLE bool are_used() const { return count > 0; }
};

}  // namespace fae
