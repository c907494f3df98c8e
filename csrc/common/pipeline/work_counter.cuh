// The global counter from which the CTAs of a persistent forward kernel fetch their work tiles.
//
// The counter lies in the workspace, which may hold anything, and a launch to zero it would cost a
// small call 1 to 13% (H200). So the counter initialises itself. Its 64-bit word is encoded such
// that a count can be told from foreign bytes. The first CTA to find foreign bytes replaces them,
// and the last CTA to retire leaves a count of zero for the next call.
#pragma once

#include "common/schedule/tile_scheduler.h"
#include "common/util/fragment.cuh"

namespace fae {

class WorkCounter {
  using Word = unsigned long long;

 public:
  static constexpr int kMaxPerFetch = 4;  // work tiles that a CTA fetches at once

  FAE_DEVICE explicit WorkCounter(Schedule const& schedule)
      : schedule_(schedule), word_(&schedule.queue->work_counter) {}

  // `fetch` and `retire` are called by a whole warp.

  // Returns the first of `count` indices that no other CTA gets.
  FAE_DEVICE int fetch(int count) const {
    Word const step = count * kOneWorkTile;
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
    return decode(seen).fetched;
  }

  // Every CTA calls this once, after its last fetch.
  FAE_DEVICE void retire() const {
    Word const seen = once([&] { return atomicAdd(word_, kOneCta); });
    if (decode(seen).retired + 1 == schedule_.ctas) once([&] { return atomicExch(word_, kZero); });
  }

 private:
  // Runs `atomic` in one lane. With only the atomic inside the branch, ptxas can tell that the warp
  // stays together.
  template <class Atomic>
  static FAE_DEVICE Word once(Atomic atomic) {
    Word result = 0;
    if (lane_index() == 0) result = atomic();
    return __shfl_sync(kWholeWarp, result, 0);
  }

  // word = kZero + (fetched * kMaxCtas + retired) * kOneCta, modulo 2^64. The factor kOneCta is
  // odd, so multiplying by kInverse undoes it. It spreads a count over all bytes, so that a word
  // which was partly overwritten is no count either. With 4096 work tiles, foreign bytes pass for a
  // count with a chance of 2^-44.
  static constexpr Word kZero = 0x6a09e667f3bcc908;
  static constexpr Word kOneCta = 0x9e3779b97f4a7c15;
  static constexpr Word kInverse = 0xf1de83e19937733d;
  static constexpr Word kOneWorkTile = kOneCta * Schedule::kMaxCtas;
  static_assert(kOneCta * kInverse == 1);

  struct Count {
    Word fetched;      // work tiles
    uint32_t retired;  // CTAs
  };

  static FAE_DEVICE Count decode(Word word) {
    Word const fields = (word - kZero) * kInverse;
    return {fields / Schedule::kMaxCtas, uint32_t(fields % Schedule::kMaxCtas)};
  }

  // Every CTA ends on a fetch that goes past the last work tile, so a count may exceed their
  // number.
  FAE_DEVICE bool is_count(Word word) const {
    Count const count = decode(word);
    uint32_t const ctas = schedule_.ctas;
    return count.fetched <= schedule_.max_work_tiles + kMaxPerFetch * ctas && count.retired < ctas;
  }

  Schedule const& schedule_;
  Word* word_;
};

}  // namespace fae
