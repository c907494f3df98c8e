// What the simulated driver keeps in the 128 bytes of a CUtensorMap.
#pragma once

#include "ptx/statement.h"

namespace sim {

struct TensorMap {
  static constexpr u64 kMagic = 0x70616d726f736e65;
  static constexpr int kMaxRank = 5;

  u64 magic;
  u64 base;
  u64 stride_bytes[kMaxRank];
  u32 last_index[kMaxRank];
  u32 box[kMaxRank];
  Type element;
  u32 swizzle_bytes;  // 16 for none
  u32 rank;
  bool fills_with_nan;
};

static_assert(sizeof(TensorMap) <= 128);

// TMA and wgmma permute the 16-byte chunks of each row by the bits of its address.
inline u32 swizzled(u32 offset, u32 swizzle_bytes) {
  return offset ^ (offset >> 3 & (swizzle_bytes - 16));
}

}  // namespace sim
