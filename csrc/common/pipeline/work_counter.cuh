// The counter from which the blocks of a forward kernel draw their items.
//
// It lies in the workspace, which may hold anything, and a launch to zero it would cost a small
// call 1 to 13% (H200). So the word is encoded, to tell a count from foreign bytes. The first block
// to find such bytes replaces them, and the last block to retire leaves a count of zero.
#pragma once

#include "common/schedule/tile_scheduler.h"
#include "common/util/fragment.cuh"

namespace fae {

class WorkCounter {
  using Word = unsigned long long;

 public:
  static constexpr int kMaxPerFetch = 4;  // items that a block draws

  FAE_DEVICE explicit WorkCounter(Schedule const& schedule)
      : schedule_(schedule), word_(&schedule.queue->work_counter) {}

  // These two are for a whole warp.

  // Returns the first of `count` numbers that no other block gets.
  FAE_DEVICE int fetch(int count) const {
    Word const step = count * kItem;
    auto const add = [&] { return atomicAdd(word_, step); };
    Word seen = once(add);
    if (__builtin_expect(!is_count(seen), false)) {
      for (seen += step; !is_count(seen);) {
        Word const found = once([&] { return atomicCAS(word_, seen, kZero + step); });
        if (found == seen) return 0;
        seen = found;
      }
      seen = once(add);
    }
    return decode(seen).items;
  }

  // Once for every block, after its last draw.
  FAE_DEVICE void retire() const {
    Word const seen = once([&] { return atomicAdd(word_, kBlock); });
    if (decode(seen).blocks + 1 == schedule_.ctas) once([&] { return atomicExch(word_, kZero); });
  }

 private:
  // With only the atomic in a branch, ptxas can tell that the warp stays together.
  template <class Atomic>
  static FAE_DEVICE Word once(Atomic atomic) {
    Word result = 0;
    if (lane_index() == 0) result = atomic();
    return __shfl_sync(kWholeWarp, result, 0);
  }

  // word = kZero + (items * kMaxCtas + blocks) * kBlock, modulo 2^64. An odd factor can be
  // undone, and spreads a count over all bytes, so that a word which was partly overwritten is no
  // count either. With 4096 items, foreign bytes pass for one with a chance of 2^-44.
  static constexpr Word kZero = WorkQueue::kZeroCount;
  static constexpr Word kBlock = 0x9e3779b97f4a7c15;
  static constexpr Word kInverse = 0xf1de83e19937733d;
  static constexpr Word kItem = kBlock * Schedule::kMaxCtas;
  static_assert(kBlock * kInverse == 1);

  struct Count {
    Word items;       // drawn
    uint32_t blocks;  // retired
  };

  static FAE_DEVICE Count decode(Word word) {
    Word const fields = (word - kZero) * kInverse;
    return {fields / Schedule::kMaxCtas, uint32_t(fields % Schedule::kMaxCtas)};
  }

  // Every block ends on a draw that goes past the last item.
  FAE_DEVICE bool is_count(Word word) const {
    Count const count = decode(word);
    uint32_t const blocks = schedule_.ctas;
    return count.items <= schedule_.max_work_tiles + kMaxPerFetch * blocks && count.blocks < blocks;
  }

  Schedule const& schedule_;
  Word* word_;
};

}  // namespace fae
