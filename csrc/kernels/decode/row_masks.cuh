// tree_mask and key_ranges (problem/cache_mask.h) in the decode kernel. A warp reads those of its
// rows while the first tile is in flight, and keeps them in shared memory. So the main loop neither
// waits for global memory nor holds registers for them.
#pragma once

#include "common/params/inference.h"
#include "common/util/warp.cuh"

namespace fae::decode {

struct RowMask {
  // Word w has a bit for each key from 32 w on, and a tree may start anywhere in a word.
  static constexpr int kWords = FAE_MAX_TREE_QUERIES / 32 + 1;

  Range range;
  int first_word;
  uint32_t hidden[kWords];  // by the tree, from `first_word` on

  // Two lanes call this for one query, with a `part` of 0 and of 1.
  FAE_DEVICE void load(CacheMask const& mask, int query, int part) {
    int const first = floor_div(mask.tree_keys().begin, 32);
    if (part == 1) {
      range = mask.range_of(query);
      first_word = first;
    }
#pragma unroll 1
    for (int nth = part; nth < kWords; nth += 2)
      hidden[nth] = hidden_word(mask, query, first + nth);
  }

  // Bit j is set if the row sees key first_key + j. `first_key` is a multiple of kKeys.
  template <int kKeys>
  FAE_DEVICE uint32_t visible(Range window, int first_key) const {
    static_assert(32 % kKeys == 0);
    auto const before = [&](int key) {
      return __funnelshift_lc(~0u, 0u, clamp(key - first_key, 0, kKeys));
    };
    auto const bits_of = [&](Range keys) { return before(keys.end) & ~before(keys.begin); };
    unsigned const nth = floor_div(first_key, 32) - first_word;
    uint32_t const tree = nth < kWords ? hidden[nth] : 0;
    return (bits_of(window) | bits_of(range)) & ~(tree >> (first_key & 31));
  }

 private:
  static FAE_DEVICE uint32_t hidden_word(CacheMask const& mask, int query, int word) {
    constexpr int kLoadsAtOnce = 8;
    Range const bits = mask.tree_keys().shifted(-32 * word).clamped({0, 32});
    uint32_t all = 0;
#pragma unroll 1
    for (int begin = bits.begin; begin < bits.end; begin += kLoadsAtOnce) {
      uint32_t some = 0;
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce; ++i) {
        if (mask.tree_hides(query, 32 * word + begin + i)) some += 1u << i;
      }
      all += some << begin;
    }
    return all;
  }
};

}  // namespace fae::decode
