// How a mixed batch of prefills and decodes divides Hopper's SMs between the two kernels.
//
// Decode needs all of the memory's bandwidth but not all SMs, and prefill needs little bandwidth.
// So some CTAs of the persistent prefill kernel exit at once, and the decode kernel's CTAs pass
// through their SMs while the others work. The power limit holds the gain to between 2 and 7%
// (H200).
#pragma once

#include "common/schedule/stream_k.h"

namespace fae {

// The estimated times of the two kernels. The unit is the time of one score in the prefill kernel.
struct PrefillDecodeSplit {
  // A key of a decode work tile takes an SM as long as 75 scores do (H200). It counts for less,
  // because SMs that decode leaves early stay idle, whereas those that prefill leaves go to decode.
  static constexpr float kDecodeKeyTime = 60.f;
  // If decode is a smaller fraction of the time, it has too few CTAs left to fill the idle SMs at
  // prefill's end, and up to 5% is lost.
  static constexpr float kMinDecodeFraction = 1.f / 5;
  // With a larger fraction of the SMs, little is gained, and the decode CTAs that start last end
  // late.
  static constexpr float kMaxDecodeFraction = 1.f / 3;
  // If prefill has fewer waves, taking CTAs away could cost it a whole further wave.
  static constexpr int kMinWaves = 3;

  float prefill = 0.f;
  float decode = 0.f;

  FAE_PORTABLE void add(BatchLayout const& layout, Window window, StreamKSchedule const& stream_k,
                        Sequence const& sequence) {
    float const mean_keys = Mask(window, sequence).keys_of(sequence.q.len / 2).size();
    if (stream_k.takes(sequence)) {
      decode += kDecodeKeyTime * mean_keys * layout.k.heads * (sequence.q.len > 0);
    } else {
      prefill += mean_keys * layout.q.heads * sequence.q.len;
    }
  }

  // How many of the prefill kernel's `ctas` exit at once. The number is even, since they may form
  // clusters of two.
  FAE_PORTABLE int sms_for_decode(int ctas, int work_tiles) const {
    if (decode <= kMinDecodeFraction * (prefill + decode) || work_tiles < kMinWaves * ctas)
      return 0;
    float const fraction = decode / (prefill + decode);
    return int(ctas * (fraction < kMaxDecodeFraction ? fraction : kMaxDecodeFraction)) / 2 * 2;
  }
};

}  // namespace fae
