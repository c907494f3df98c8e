// Rotary embeddings: the pair of channels (a, b) becomes (a cos - b sin, b cos + a sin).
#pragma once

#include "common/params/auxiliary.h"
#include "common/util/fp8.cuh"
#include "common/util/fragment.cuh"

namespace fae {

// Eight neighbouring channels of one head, which one lane holds.
struct Channels {
  static constexpr int kCount = 8;
  float v[kCount];

  template <DType kDType>
  static FAE_DEVICE Channels from(uint4 chunk) {
    float2 const a = unpack_pair<kDType>(chunk.x), b = unpack_pair<kDType>(chunk.y);
    float2 const c = unpack_pair<kDType>(chunk.z), d = unpack_pair<kDType>(chunk.w);
    return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
  }

  template <DType kDType>
  FAE_DEVICE uint4 packed() const {
    return {pack_pair<kDType>(v[0], v[1]), pack_pair<kDType>(v[2], v[3]),
            pack_pair<kDType>(v[4], v[5]), pack_pair<kDType>(v[6], v[7])};
  }

  // As an e4m3 cache stores them.
  FAE_DEVICE uint2 quantized(float descale) const {
    auto const stored = [&](int i) { return __fdiv_rn(v[i], descale); };
    return {pack_e4m3(stored(0), stored(1), stored(2), stored(3)),
            pack_e4m3(stored(4), stored(5), stored(6), stored(7))};
  }
};

inline constexpr int kNoPosition = -1;  // of a token that is not rotated

// One position's rotation for a lane's channels, from `col` on. The same angles serve every head.
// Unless kAnyWidth, the width is a multiple of 16, so that a lane's channels all turn or all stay,
// and their partners lie in one other lane. That takes fewer registers.
template <DType kDType, bool kAnyWidth>
class Rotation {
 public:
  FAE_DEVICE Rotation(Rotary const& rotary, int position, int col)
      : rotary_(rotary), col_(col), count_(position == kNoPosition ? 0 : rotary.channels - col) {
    if (count_ <= 0) return;
#pragma unroll
    for (int i = 0; i < Channels::kCount; ++i) {
      if (!turns(i)) continue;
      bool const is_a = rotary.interleaved ? i % 2 == 0 : col + (kAnyWidth ? i : 0) < half();
      int const pair = rotary.interleaved ? (col + i) / 2 : col + i - (is_a ? 0 : half());
      cos_.v[i] = value_of(rotary.cos(position, pair));
      sin_.v[i] = value_of(rotary.sin(position, pair)) * (is_a ? -1.f : 1.f);
    }
  }

  // Called by the whole warp, whose lanes hold each head's channels in order. `head` is where this
  // lane's head was read from, or null if it has none.
  FAE_DEVICE void apply(Channels& channels, uint16_t const* head) const {
    if (rotary_.channels == 0) return;
    int const other_lane = lane_index() + (partner_of(col_) - col_) / Channels::kCount;
    Channels const before = channels;
#pragma unroll
    for (int i = 0; i < Channels::kCount; ++i) {
      float const partner = rotary_.interleaved ? before.v[i ^ 1]
                            : kAnyWidth         ? read_partner(head, i)
                                                : __shfl_sync(kWholeWarp, before.v[i], other_lane);
      if (turns(i)) channels.v[i] = before.v[i] * cos_.v[i] + partner * sin_.v[i];
    }
    if (kAnyWidth) __syncwarp();  // the head may be rotated in place
  }

 private:
  FAE_DEVICE bool turns(int i) const { return (kAnyWidth ? i : 0) < count_; }
  FAE_DEVICE int half() const { return rotary_.channels / 2; }

  // The partner of channel `col`, unless the pairs are interleaved.
  FAE_DEVICE int partner_of(int col) const { return col < half() ? col + half() : col - half(); }

  // A lane's partners may lie in several lanes, so they are read again, from L1.
  FAE_DEVICE float read_partner(uint16_t const* head, int i) const {
    return head && turns(i) ? unpack_pair<kDType>(head[partner_of(col_ + i)]).x : 0.f;
  }

  FAE_DEVICE float value_of(char const& entry) const {
    if (rotary_.is_fp32) return reinterpret_cast<float const&>(entry);
    return unpack_pair<kDType>(reinterpret_cast<uint16_t const&>(entry)).x;
  }

  Rotary const& rotary_;
  int col_;
  int count_;  // the channels from `col_` on that are rotated
  Channels cos_, sin_;
};

}  // namespace fae
