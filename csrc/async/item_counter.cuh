// The counter from which the blocks of a forward kernel draw their items.
//
// It lies in the workspace, which may hold anything, and a launch to zero it would cost a small
// call more than its imbalance does. So the word is encoded, to tell a count from foreign bytes.
// The first block to find such bytes replaces them, and the last block to retire leaves a count of
// zero.
#pragma once

#include "common/schedule.h"

namespace fae {

class ItemCounter {
  using Word = unsigned long long;

 public:
  static constexpr int kMostAtOnce = 4;  // items that a block draws

  FAE_DEVICE explicit ItemCounter(Schedule const& schedule)
      : schedule_(schedule), word_(&schedule.queue->item_counter) {}

  // By one thread. Returns the first of `count` numbers that no other block gets.
  FAE_DEVICE int draw(int count) const {
    Word const step = count * kItem;
    Word seen = atomicAdd(word_, step);
    if (__builtin_expect(!is_count(seen), false)) {
      for (seen += step; !is_count(seen);) {
        Word const found = atomicCAS(word_, seen, kZero + step);
        if (found == seen) return 0;
        seen = found;
      }
      seen = atomicAdd(word_, step);
    }
    return decode(seen).items;
  }

  // By one thread of every block, after its last draw.
  FAE_DEVICE void retire() const {
    if (decode(atomicAdd(word_, kBlock)).blocks + 1 == schedule_.blocks) atomicExch(word_, kZero);
  }

 private:
  // word = kZero + items * kItem + blocks * kBlock, modulo 2^64. An odd factor can be undone, and
  // spreads a count over all bytes, so that a word which was partly overwritten is no count either.
  // With 4096 items, foreign bytes pass for one with a chance of 2^-44.
  static constexpr Word kZero = WorkQueue::kZeroCount;
  static constexpr Word kItem = 0x9e3779b97f4a7c15;
  static constexpr Word kInverse = 0xf1de83e19937733d;
  static constexpr Word kBlock = kItem << 32;
  static_assert(kItem * kInverse == 1);

  struct Count {
    uint32_t items;   // drawn
    uint32_t blocks;  // retired
  };

  static FAE_DEVICE Count decode(Word word) {
    Word const fields = (word - kZero) * kInverse;
    return {uint32_t(fields), uint32_t(fields >> 32)};
  }

  // Every block ends on a draw that goes past the last item.
  FAE_DEVICE bool is_count(Word word) const {
    Count const count = decode(word);
    uint32_t const blocks = schedule_.blocks;
    return count.items <= schedule_.max_items + kMostAtOnce * blocks && count.blocks < blocks;
  }

  Schedule const& schedule_;
  Word* word_;
};

}  // namespace fae
