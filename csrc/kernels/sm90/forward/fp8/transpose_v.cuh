// Transposes an e4m3 V tile in shared memory, from a row per key to a row per channel, with
// ldmatrix, byte permutes and stmatrix. The transpose also permutes both axes, and this file holds
// the functions that match P and O to that order.
//
// Of each 16 keys, lane t of a quad holds the scores of keys 2t, 2t + 1, 2t + 8 and 2t + 9, but
// supplies terms 4t to 4t + 3 of an FP8 MMA's A operand. The order of a sum is free, so V's keys
// are stored as
//     0 1 8 9   2 3 10 11   4 5 12 13   6 7 14 15
// and P needs no shuffle. That is also the order in which ldmatrix delivers them.
//
// The order of the channels is free too. They are stored so that, of each 16 columns of O, a lane's
// four values are contiguous. The lane can then store them without a trip through shared memory.
#pragma once

#include "common/ptx/memory.cuh"
#include "common/util/fp8.cuh"
#include "kernels/sm90/smem_tile.cuh"

namespace fae::sm90 {

// Moves a swizzled byte address down by `rows`, a multiple of 8, and right by `cols`. The bits of
// `cols` must be clear in the address's own column.
template <class Tile>
FAE_DEVICE uint32_t move_swizzled(uint32_t address, int rows, int cols) {
  int const within_panel = cols % Tile::kPanelCols;
  return (address ^ 2 * within_panel) + 2 * Tile::offset(rows, cols - within_panel);
}

// Rounds P to e4m3, as the A operand of an MMA with a transposed V.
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

// Scales and packs the lane's four contiguous values among the 16 columns of O from `col` on.
// `half` selects one of the lane's two rows.
template <DType kDType, int kCols>
FAE_DEVICE uint2 pack_four(Fragment<kCols> const& out, int half, int col, float factor) {
  auto const pair = [&](int i) { return pack_pair<kDType>(out[i] * factor, out[i + 1] * factor); };
  int const i = col / 2 + 2 * half;
  return {pair(i), pair(i + 4)};
}

// Stores one of the lane's two rows of O to global memory, up to column `cols`.
template <DType kDType, int kCols>
FAE_DEVICE void store_in_channel_order(Fragment<kCols> const& out, int half, float factor,
                                       uint16_t* row, int cols) {
  uint16_t* const first = row + lane_index() % 4 * 4;
#pragma unroll
  for (int col = 0; col < kCols; col += 16) {
    uint2 const four = pack_four<kDType>(out, half, col, factor);
    if (col < cols - lane_index() % 4 * 4) *reinterpret_cast<uint2*>(first + col) = four;
  }
}

// The same in fp32, for a partial result.
template <int kCols>
FAE_DEVICE void store_floats_in_channel_order(Fragment<kCols> const& out, int half, float factor,
                                              float* row, int cols) {
  float* const first = row + lane_index() % 4 * 4;
#pragma unroll
  for (int col = 0; col < kCols; col += 16) {
    auto const value = [&](int i) { return out[col / 2 + 2 * half + i] * factor; };
    if (col < cols - lane_index() % 4 * 4)
      *reinterpret_cast<float4*>(first + col) = {value(0), value(1), value(4), value(5)};
  }
}

// Writes a warp's 16 rows of O, from `first_col` on, to a shared-memory tile at `first_row`.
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
      char* const place =
          reinterpret_cast<char*>(&to) + move_swizzled<To>(lane_bytes, 8 * half, col);
      *reinterpret_cast<uint2*>(place) =
          pack_four<kDType>(out, half, first_col + col, factor[half]);
    }
  }
}

// One warp transposes kKeys of a tile's keys, in patches of 32 keys by 16 channels.
//
// ldmatrix transposes 16-bit words, so lane t of quad g gets channels 2g and 2g + 1 of two keys.
// From two such registers a byte permute picks four keys of one channel, which stmatrix puts in
// that channel's row.
template <class From, class To, int kKeys>
class Transposer {
  static constexpr int kKeyPatches = kKeys / 32;
  static constexpr int kPatches = kKeyPatches * To::kRows / 16;
  // With three consumers (head sizes up to 128) the producer has registers for fewer loads.
  static constexpr int kLoadsInFlight = To::kRows > 128 ? 5 : 3;

 public:
  FAE_DEVICE explicit Transposer(int part) {
    int const first_key = part * kKeys;
    int const lane = lane_index();
    from_bytes_ = typename From::ByteSwizzle{}(2 * From::offset(first_key + lane, 0));
    // Rows 8 apart share banks, so the odd quads store their odd channel first.
    int const quad = lane % 8;  // whose row this lane addresses
    int const row = quad % 2 * 8 + quad / 2 * 2 + (lane / 8 + quad) % 2;
    to_bytes_ = typename To::ByteSwizzle{}(2 * To::offset(row, first_key / 2 + lane / 16 * 8));
    first_selector_ = lane / 4 % 2 == 0 ? kEvenBytes : kOddBytes;
  }

  FAE_DEVICE void run(From const& from, To& to) const {
    uint32_t const source = cute::cast_smem_ptr_to_uint(&from) + from_bytes_;
    uint32_t const target = cute::cast_smem_ptr_to_uint(&to) + to_bytes_;
    uint4 patches[kLoadsInFlight];
#pragma unroll
    for (int i = -kLoadsInFlight; i < kPatches; ++i) {
      uint4& patch = patches[(i + kLoadsInFlight) % kLoadsInFlight];
      if (i >= 0) store(move_swizzled<To>(target, channel_of(i), key_of(i) / 2), patch);
      if (int const next = i + kLoadsInFlight; next < kPatches) {
        patch =
            ldmatrix_transposed(move_swizzled<From>(source, key_of(next), channel_of(next) / 2));
      }
    }
  }

 private:
  static constexpr uint32_t kEvenBytes = 0x6420;
  static constexpr uint32_t kOddBytes = 0x7531;

  static FAE_DEVICE constexpr int key_of(int patch) { return patch % kKeyPatches * 32; }
  static FAE_DEVICE constexpr int channel_of(int patch) {
    // The patches visit the same place in each panel in turn, so that a swizzled address need not
    // be kept for later.
    constexpr int kPanels = From::kCols / From::kPanelCols;
    int const nth = patch / kKeyPatches;
    return nth % kPanels * 2 * From::kPanelCols + nth / kPanels * 16;
  }

  FAE_DEVICE void store(uint32_t address, uint4 words) const {
    uint32_t const second_selector = first_selector_ ^ kEvenBytes ^ kOddBytes;
    stmatrix(address, {__byte_perm(words.x, words.y, first_selector_),
                       __byte_perm(words.x, words.y, second_selector),
                       __byte_perm(words.z, words.w, first_selector_),
                       __byte_perm(words.z, words.w, second_selector)});
  }

  uint32_t from_bytes_;
  uint32_t to_bytes_;
  uint32_t first_selector_;
};

}  // namespace fae::sm90
