// Rotary embeddings: the pair of channels (a, b) becomes (a cos - b sin, b cos + a sin).
#pragma once

#include "common/params/auxiliary.h"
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
};

// One position's rotation for a lane's channels, from `col` on. The same angles serve every head.
template <DType kDType>
class Rotation {
 public:
  static constexpr int kNoPosition = -1;

  FAE_DEVICE Rotation(Rotary const& rotary, int position, int col)
      : rotary_(rotary), col_(col), rotates_(position != kNoPosition && col < rotary.channels) {
    if (!rotates_) return;
    int const half = rotary.channels / 2;
#pragma unroll
    for (int i = 0; i < Channels::kCount; ++i) {
      bool const is_a = rotary.interleaved ? i % 2 == 0 : col < half;
      int const pair = rotary.interleaved ? (col + i) / 2 : col + i - (is_a ? 0 : half);
      cos_.v[i] = value_of(rotary.cos(position, pair));
      sin_.v[i] = value_of(rotary.sin(position, pair)) * (is_a ? -1.f : 1.f);
    }
  }

  // Called by the whole warp, whose lanes hold each head's channels in order.
  FAE_DEVICE void apply(Channels& channels) const {
    if (rotary_.channels == 0) return;
    int const lanes_apart = rotary_.channels / 2 / Channels::kCount;
    int const other_lane =
        lane_index() + (2 * col_ < rotary_.channels ? lanes_apart : -lanes_apart);
    Channels const before = channels;
#pragma unroll
    for (int i = 0; i < Channels::kCount; ++i) {
      float const partner =
          rotary_.interleaved ? before.v[i ^ 1] : __shfl_sync(kWholeWarp, before.v[i], other_lane);
      if (rotates_) channels.v[i] = before.v[i] * cos_.v[i] + partner * sin_.v[i];
    }
  }

 private:
  FAE_DEVICE float value_of(char const& entry) const {
    if (rotary_.is_fp32) return reinterpret_cast<float const&>(entry);
    return unpack_pair<kDType>(reinterpret_cast<uint16_t const&>(entry)).x;
  }

  Rotary const& rotary_;
  int col_;
  bool rotates_;
  Channels cos_, sin_;
};

}  // namespace fae
