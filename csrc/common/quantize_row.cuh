// One head of one token in the registers of a quad: loaded, rotated, measured and stored as e4m3.
//
// Lane t holds chunks t, t + 4, t + 8 and so on, so that the quad moves whole 32-byte sectors, and
// only two stages of the Hadamard transform cross lanes.
#pragma once

#include "common/e4m3.cuh"
#include "common/quantize.h"
#include "common/rotary.cuh"

namespace fae {

template <DType kDType, int kCols>
class QuadRow {
 public:
  static constexpr int kLanes = 4;

  // Channels from `cols` on are not read, and count as zeros. By the whole warp.
  FAE_DEVICE QuadRow(uint16_t const* row, int cols, Hadamard const& hadamard, bool is_rotated) {
    uint4 words[kChunks];
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      words[c] = col(c) < cols ? *reinterpret_cast<uint4 const*>(row + col(c)) : uint4{};
    }
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if (is_rotated) negate(words[c], hadamard.signs[col(c) / Channels::kCount]);
      chunks_[c] = Channels::from<kDType>(words[c]);
    }
    if (is_rotated) transform(hadamard);
    // e4m3 has no infinity, and a finite stand-in would hide the overflow. This makes it NaN.
    for_each([](float& x) { x = fmaf(x, 0.f, x); });
  }

  // Of this lane's values that are not NaN.
  FAE_DEVICE float largest_size() {
    float largest = 0.f;
    for_each([&](float x) { largest = fmaxf(largest, fabsf(x)); });
    return largest;
  }

  FAE_DEVICE void store(uint16_t* row, int cols, float scale) {
    for_each([&](float& x) { x *= scale; });
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if (col(c) >= cols) continue;
      float const* const x = chunks_[c].v;
      *reinterpret_cast<uint2*>(row + col(c) / 2) = {pack_e4m3(x[0], x[1], x[2], x[3]),
                                                     pack_e4m3(x[4], x[5], x[6], x[7])};
    }
  }

 private:
  static_assert(Channels::kCount == Hadamard::kChunkCols);
  static constexpr int kQuadCols = kLanes * Channels::kCount;
  static constexpr int kChunks = kCols / kQuadCols;

  static FAE_DEVICE int col(int chunk) {
    return chunk * kQuadCols + threadIdx.x % kLanes * Channels::kCount;
  }

  template <class Visit>
  FAE_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
#pragma unroll
      for (int i = 0; i < Channels::kCount; ++i) visit(chunks_[c].v[i]);
    }
  }

  // Before widening, one XOR serves two channels.
  static FAE_DEVICE void negate(uint4& words, uint32_t signs) {
    uint32_t const twice = signs | signs << 15;  // bits 2i and 2i + 1 now lie 16 apart
    auto const of_pair = [&](int i) { return twice << (15 - 2 * i) & 0x80008000; };
    words = {words.x ^ of_pair(0), words.y ^ of_pair(1), words.z ^ of_pair(2),
             words.w ^ of_pair(3)};
  }

  static FAE_DEVICE void butterfly(float& low, float& high) {
    float const sum = low + high;
    high = low - high;
    low = sum;
  }

  // The stages go from near to far, as in the tiled path, whose bits they give.
  FAE_DEVICE void transform(Hadamard const& hadamard) {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if (col(c) < hadamard.channels) {
        transform_chunk(chunks_[c], hadamard.norms[col(c) / Channels::kCount]);
      }
      pair_lanes(c, 1, hadamard);
      pair_lanes(c, 2, hadamard);
    }
    pair_chunks<1>(hadamard);
  }

  // The norm comes first, so that no sum overflows unless a result does.
  static FAE_DEVICE void transform_chunk(Channels& chunk, float norm) {
#pragma unroll
    for (int i = 0; i < Channels::kCount; ++i) chunk.v[i] = __fmul_rn(chunk.v[i], norm);  // no FMA
    pair_channels<1>(chunk);
    pair_channels<2>(chunk);
    pair_channels<4>(chunk);
  }

  template <int kApart>
  static FAE_DEVICE void pair_channels(Channels& chunk) {
#pragma unroll
    for (int i = 0; i < Channels::kCount; ++i) {
      if (!(i & kApart)) butterfly(chunk.v[i], chunk.v[i | kApart]);
    }
  }

  // A lane without a partner reads its own value and adds nothing, which costs less than a select.
  FAE_DEVICE void pair_lanes(int chunk, int apart, Hadamard const& hadamard) {
    bool const is_paired = hadamard.pairs(col(chunk), apart * Channels::kCount);
    float const own_share = !is_paired ? 0.f : threadIdx.x & apart ? -1.f : 1.f;
#pragma unroll
    for (int i = 0; i < Channels::kCount; ++i) {
      float& x = chunks_[chunk].v[i];
      x = fmaf(x, own_share, __shfl_xor_sync(kWholeWarp, x, is_paired ? apart : 0));
    }
  }

  // This stage and all later ones.
  template <int kApart>
  FAE_DEVICE void pair_chunks(Hadamard const& hadamard) {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if (c & kApart || !hadamard.pairs(c * kQuadCols, kApart * kQuadCols)) continue;
#pragma unroll
      for (int i = 0; i < Channels::kCount; ++i) {
        butterfly(chunks_[c].v[i], chunks_[c | kApart].v[i]);
      }
    }
    if constexpr (2 * kApart < kChunks) pair_chunks<2 * kApart>(hadamard);
  }

  Channels chunks_[kChunks];
};

}  // namespace fae
