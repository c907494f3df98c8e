// One head of one token in the registers of a quad: loaded, rotated, measured and stored as e4m3.
//
// Lane t holds chunks t, t + 4, t + 8 and so on, so that the quad moves whole 32-byte sectors, and
// only two stages of the Hadamard transform cross lanes.
#pragma once

#include "common/attention/rotary.cuh"
#include "common/params/quantize.h"
#include "common/ptx/memory.cuh"
#include "common/util/fp8.cuh"

namespace fae {

template <DType kDType, int kCols>
class QuadRow {
 public:
  static constexpr int kLanes = 4;
  static constexpr int kChunks = kCols / (kLanes * Channels::kCount);  // of each lane

  // The shared memory into which a CTA's rows are loaded. A thread reads only what it loaded
  // itself, so it needs no barrier.
  using LoadBuffer = uint4[kChunks][kLanes * FAE_FP8_BLOCK];

  // Channels from `cols` on are not read, and count as zeros.
  static FAE_DEVICE void start_load(LoadBuffer& buffer, uint16_t const* row, int cols) {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      uint32_t const to = __cvta_generic_to_shared(&buffer[c][threadIdx.x]);
      cp_async_if_below(to, row + col(c), col(c), cols);
    }
  }

  static FAE_DEVICE void finish_load() { cp_async_wait_all(); }

  // One head's mean, from KeyMeans.
  struct Mean {
    uint16_t const* values;
    int cols;

    FAE_DEVICE uint4 chunk(int c) const {
      return col(c) < cols ? *reinterpret_cast<uint4 const*>(values + col(c)) : uint4{};
    }
  };

  // The dot product of the loaded row and the mean. Called by the whole warp.
  static FAE_DEVICE float dot(LoadBuffer const& buffer, Mean mean) {
    float sum = 0.f;
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      Channels const x = Channels::from<kDType>(buffer[c][threadIdx.x]);
      Channels const y = Channels::from<DType::bf16>(mean.chunk(c));
#pragma unroll
      for (int i = 0; i < Channels::kCount; ++i) sum = fmaf(x.v[i], y.v[i], sum);
    }
    return quad_sum(sum);
  }

  // Called by the whole warp. Takes the loaded row, subtracts `mean` unless that is null, and
  // rotates. `buffer_is_free` runs before the arithmetic, so that the next load overlaps it.
  template <class Callback>
  FAE_DEVICE QuadRow(LoadBuffer const& buffer, Mean mean, Hadamard const& hadamard, bool is_rotated,
                     Callback buffer_is_free) {
    uint4 words[kChunks];
#pragma unroll
    for (int c = 0; c < kChunks; ++c) words[c] = buffer[c][threadIdx.x];
    buffer_is_free();
    auto const with_signs = [&](uint4 chunk, int c) {
      if (is_rotated) negate(chunk, hadamard.signs[col(c) / Channels::kCount]);
      return chunk;
    };
#pragma unroll
    for (int c = 0; c < kChunks; ++c) chunks_[c] = Channels::from<kDType>(with_signs(words[c], c));
    if (mean.values) {
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        Channels const part = Channels::from<DType::bf16>(with_signs(mean.chunk(c), c));
#pragma unroll
        for (int i = 0; i < Channels::kCount; ++i) chunks_[c].v[i] -= part.v[i];
      }
    }
    if (!is_rotated) return;
    if (hadamard.channels == kCols) {
      transform(OneRun{hadamard.norms[0]});
    } else {
      transform(hadamard);
    }
  }

  // The largest magnitude among this lane's finite values. This also turns infinities into NaN,
  // because e4m3 has no infinity, and a finite stand-in would hide the overflow.
  FAE_DEVICE float max_finite_magnitude() {
    float const largest = max_magnitude();
    if (__builtin_expect(largest < kInfinity, true)) return largest;
    for_each([](float& x) { x = fmaf(x, 0.f, x); });
    return max_magnitude();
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

  // Stands in for a Hadamard whose one run spans all kCols. Its constant answers save a third of
  // the instructions.
  struct OneRun {
    float run_norm;

    FAE_DEVICE bool rotates(int) const { return true; }
    FAE_DEVICE float norm(int) const { return run_norm; }
    FAE_DEVICE bool pairs(int, int) const { return true; }
  };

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

  // The largest magnitude among the values that are not NaN.
  FAE_DEVICE float max_magnitude() {
    float largest = 0.f;
    for_each([&](float x) { largest = fmaxf(largest, fabsf(x)); });
    return largest;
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

  // The fast Walsh-Hadamard transform. Its butterfly stages go from near channels to far ones, as
  // in the tiled path, so that both give the same bits.
  template <class Runs>
  FAE_DEVICE void transform(Runs const& runs) {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if (runs.rotates(col(c))) transform_chunk(chunks_[c], runs.norm(col(c)));
      pair_lanes(c, 1, runs.pairs(col(c), Channels::kCount));
      pair_lanes(c, 2, runs.pairs(col(c), 2 * Channels::kCount));
    }
    pair_chunks<1>(runs);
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
  FAE_DEVICE void pair_lanes(int chunk, int apart, bool is_paired) {
    float const own_factor = !is_paired ? 0.f : threadIdx.x & apart ? -1.f : 1.f;
#pragma unroll
    for (int i = 0; i < Channels::kCount; ++i) {
      float& x = chunks_[chunk].v[i];
      x = fmaf(x, own_factor, __shfl_xor_sync(kWholeWarp, x, is_paired ? apart : 0));
    }
  }

  // This stage and all later ones.
  template <int kApart, class Runs>
  FAE_DEVICE void pair_chunks(Runs const& runs) {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if (c & kApart || !runs.pairs(c * kQuadCols, kApart * kQuadCols)) continue;
#pragma unroll
      for (int i = 0; i < Channels::kCount; ++i) {
        butterfly(chunks_[c].v[i], chunks_[c | kApart].v[i]);
      }
    }
    if constexpr (2 * kApart < kChunks) pair_chunks<2 * kApart>(runs);
  }

  Channels chunks_[kChunks];
};

}  // namespace fae
