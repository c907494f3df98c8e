// How a batch of prefills and decodes divides Hopper's SMs.
//
// Decode needs all of the memory's bandwidth but not all SMs, and prefill needs little bandwidth.
// So some of the prefill kernel's blocks leave at once, and decode's blocks pass through their SMs
// while the others work. The power limit holds the gain to between 2 and 7% (H200).
#pragma once

#include "common/schedule/stream_k.h"

namespace fae {

// Times, in units of one score in the prefill kernel.
struct PrefillDecodeSplit {
  // A key of a decode item takes an SM as long as 75 scores (H200). It counts for less, because SMs
  // that decode leaves early stay idle, whereas prefill's go to decode.
  static constexpr float kDecodeKey = 60.f;
  // With less, decode has too few blocks left to fill the gaps at prefill's end: up to 5% is lost.
  static constexpr float kLeastSpared = 1.f / 5;
  // With more, little is gained and the decode blocks that start last end late.
  static constexpr float kMostSpared = 1.f / 3;
  // With fewer items, fewer blocks could need a whole round more.
  static constexpr int kLeastWaves = 3;

  float prefill = 0.f;
  float decode = 0.f;

  FAE_PORTABLE void add(BatchLayout const& layout, Window window, StreamKSchedule const& stream_k,
                        Sequence const& sequence) {
    float const mean_keys = Mask(window, sequence).keys_of(sequence.q.len / 2).size();
    if (stream_k.takes(sequence)) {
      decode += kDecodeKey * mean_keys * layout.k.heads * (sequence.q.len > 0);
    } else {
      prefill += mean_keys * layout.q.heads * sequence.q.len;
    }
  }

  // Of the prefill kernel's. An even number, since they may be paired.
  FAE_PORTABLE int sms_for_decode(int blocks, int items) const {
    if (decode <= kLeastSpared * (prefill + decode) || items < kLeastWaves * blocks) return 0;
    float const share = decode / (prefill + decode);
    return int(blocks * (share < kMostSpared ? share : kMostSpared)) / 2 * 2;
  }
};

}  // namespace fae
