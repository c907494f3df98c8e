// Transposing e4m3 values in shared memory, from a row per key to a row per channel.
//
// Of each 16 keys, lane t of a quad holds the scores of keys 2t, 2t + 1, 2t + 8 and 2t + 9, but
// gives an MMA terms 4t to 4t + 3. The order of a sum is free, so V's keys are stored as
//     0 1 8 9   2 3 10 11   4 5 12 13   6 7 14 15
// and P needs no shuffle. That is also the order in which ldmatrix delivers them.
//
// The order of the channels is free too. They are stored so that a lane's four values of each 16 of
// O are neighbours, which it can write out without a trip through shared memory.
#pragma once

#include "common/ptx/memory.cuh"
#include "common/util/fp8.cuh"
#include "kernels/sm90/smem_tile.cuh"

namespace fae::sm90 {

// A swizzled address, some multiple of 8 rows further, and at a column with these bits set too.
template <class Tile>
FAE_DEVICE uint32_t moved(uint32_t address, int rows, int cols) {
  int const within_panel = cols % Tile::kPanelCols;
  return (address ^ 2 * within_panel) + 2 * Tile::offset(rows, cols - within_panel);
}

// P as the A operand of an MMA with a transposed V.
template <int kKeys>
FAE_DEVICE PackedFragment<kKeys / 2> pack_in_key_order(Fragment<kKeys> const& probs) {
  PackedFragment<kKeys / 2> packed;
#pragma unroll
  for (int word = 0; word < packed.kSize; ++word) {
    int const i = word / 2 * 8 + word % 2 * 2;
    packed.v[word] = pack_e4m3(probs[i], probs[i + 1], probs[i + 4], probs[i + 5]);
  }
  return packed;
}

// Of a product with a transposed V: the lane's four neighbours among the 16 columns from `col` on,
// in one of its two rows.
template <DType kDType, int kCols>
FAE_DEVICE uint2 run_of(Fragment<kCols> const& out, int half, int col, float factor) {
  auto const pair = [&](int i) { return pack_pair<kDType>(out[i] * factor, out[i + 1] * factor); };
  int const i = col / 2 + 2 * half;
  return {pair(i), pair(i + 4)};
}

// One of those rows, up to column `cols`.
template <DType kDType, int kCols>
FAE_DEVICE void store_in_channel_order(Fragment<kCols> const& out, int half, float factor,
                                       uint16_t* row, int cols) {
  uint16_t* const first = row + lane_index() % 4 * 4;
#pragma unroll
  for (int col = 0; col < kCols; col += 16) {
    uint2 const run = run_of<kDType>(out, half, col, factor);
    if (col < cols - lane_index() % 4 * 4) *reinterpret_cast<uint2*>(first + col) = run;
  }
}

// A warp's 16 rows of it, into a tile from `first_row` on.
template <DType kDType, int kCols, class To>
FAE_DEVICE void write_in_channel_order(Fragment<kCols> const& out, int first_col, RowPair factor,
                                       To& to, int first_row) {
  int const lane = lane_index();
  int const lane_bytes =
      typename To::ByteSwizzle{}(2 * To::offset(first_row + lane / 4, lane % 4 * 4));
#pragma unroll
  for (int col = 0; col < To::kCols; col += 16) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      char* const place = reinterpret_cast<char*>(&to) + moved<To>(lane_bytes, 8 * half, col);
      *reinterpret_cast<uint2*>(place) = run_of<kDType>(out, half, first_col + col, factor[half]);
    }
  }
}

// One warp moves a part of kKeys keys, in patches of 32 keys by 16 channels.
//
// ldmatrix transposes 16-bit words, so lane t of quad g gets channels 2g and 2g + 1 of two keys.
// From two such registers it picks four keys of one channel, which stmatrix puts in their row.
template <class From, class To, int kKeys>
class Transposer {
  static constexpr int kKeyPatches = kKeys / 32;
  static constexpr int kPatches = kKeyPatches * To::kRows / 16;
  // Loads in flight. Beside three math groups there are registers for fewer.
  static constexpr int kAhead = To::kRows > 128 ? 5 : 3;

 public:
  FAE_DEVICE explicit Transposer(int part) {
    int const first_key = part * kKeys;
    int const lane = lane_index();
    from_bytes_ = typename From::ByteSwizzle{}(2 * From::offset(first_key + lane, 0));
    // Rows 8 apart share banks, so the odd quads store their odd channel first.
    int const quad = lane % 8;  // whose row this lane addresses
    int const row = quad % 2 * 8 + quad / 2 * 2 + (lane / 8 + quad) % 2;
    to_bytes_ = typename To::ByteSwizzle{}(2 * To::offset(row, first_key / 2 + lane / 16 * 8));
    first_pick_ = lane / 4 % 2 == 0 ? kEvenBytes : kOddBytes;
  }

  FAE_DEVICE void run(From const& from, To& to) const {
    uint32_t const source = cute::cast_smem_ptr_to_uint(&from) + from_bytes_;
    uint32_t const target = cute::cast_smem_ptr_to_uint(&to) + to_bytes_;
    uint4 patches[kAhead];
#pragma unroll
    for (int i = -kAhead; i < kPatches; ++i) {
      uint4& patch = patches[(i + kAhead) % kAhead];
      if (i >= 0) store(moved<To>(target, channel_of(i), key_of(i) / 2), patch);
      if (int const next = i + kAhead; next < kPatches) {
        patch = ldmatrix_transposed(moved<From>(source, key_of(next), channel_of(next) / 2));
      }
    }
  }

 private:
  static constexpr uint32_t kEvenBytes = 0x6420;
  static constexpr uint32_t kOddBytes = 0x7531;

  static FAE_DEVICE constexpr int key_of(int patch) { return patch % kKeyPatches * 32; }
  static FAE_DEVICE constexpr int channel_of(int patch) {
    // The same place in each panel in turn, so that a swizzled address is not needed again later.
    constexpr int kPanels = From::kCols / From::kPanelCols;
    int const nth = patch / kKeyPatches;
    return nth % kPanels * 2 * From::kPanelCols + nth / kPanels * 16;
  }

  FAE_DEVICE void store(uint32_t address, uint4 words) const {
    uint32_t const second_pick = first_pick_ ^ kEvenBytes ^ kOddBytes;
    stmatrix(
        address,
        {__byte_perm(words.x, words.y, first_pick_), __byte_perm(words.x, words.y, second_pick),
         __byte_perm(words.z, words.w, first_pick_), __byte_perm(words.z, words.w, second_pick)});
  }

  uint32_t from_bytes_;
  uint32_t to_bytes_;
  uint32_t first_pick_;
};

}  // namespace fae::sm90
