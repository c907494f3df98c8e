// The instruction descriptor and the shared-memory descriptors that tell tcgen05.mma what to
// multiply. They compile for the host, where tests/sm100/sm100_descriptors.cpp compares them with
// CuTe's.
#pragma once

#include "common/util/math.h"

namespace fae::sm100 {

inline constexpr int kMmaRows = 128;   // the M of an MMA: one row for each lane of TMEM
inline constexpr int kMmaKBytes = 32;  // the K of an MMA, in bytes

enum class Element { fp16, bf16, e4m3 };

FAE_PORTABLE constexpr int bytes_of(Element element) { return element == Element::e4m3 ? 1 : 2; }

// Whether an MMA sums over a tile's columns (K-major) or over its rows (MN-major).
enum class Major { K, MN };

// Describes an MMA with a K-major A and an fp32 accumulator that has `cols` columns.
FAE_PORTABLE constexpr uint32_t instruction_descriptor(Element element, Major b_major, int cols) {
  constexpr uint32_t kFp32 = 1;
  uint32_t const format = element == Element::bf16;  // fp16 and e4m3 are each 0 in their own kind
  return kFp32 << 4 | format << 7 | format << 10 | uint32_t(b_major == Major::MN) << 16 |
         uint32_t(cols / 8) << 17 | uint32_t(kMmaRows / 16) << 24;
}

// A SwizzledTile at `address` in shared memory, as an operand of the kMmas MMAs that together cover
// its K axis.
template <class Tile, Element kElement, Major kMajor>
class Operand {
  static constexpr int kWidthBytes = 2 * Tile::kPanelCols;  // of a panel, and so of the swizzle
  static constexpr int kPanelBytes = Tile::kRows * kWidthBytes;
  static constexpr int kMmaK = kMmaKBytes / bytes_of(kElement);

 public:
  static constexpr int kMmas =
      kMajor == Major::K ? 2 * Tile::kCols / kMmaKBytes : Tile::kRows / kMmaK;

  FAE_PORTABLE explicit Operand(uint32_t address) : start_(field(address)) {}

  // The descriptor for the nth of those MMAs. The address plus an offset always fits its field, so
  // the addition cannot carry into the next one.
  FAE_PORTABLE uint64_t descriptor(int nth) const {
    constexpr uint32_t kVersion = 1;
    constexpr uint32_t kSwizzle = kWidthBytes == 128 ? 2 : kWidthBytes == 64 ? 4 : 6;
    constexpr uint32_t kHigh = field(8 * kWidthBytes) | kVersion << 14 | kSwizzle << 29;
    return uint64_t(kHigh) << 32 | (start_ + (field(offset(nth)) | field(leading_bytes()) << 16));
  }

 private:
  static FAE_PORTABLE constexpr uint32_t field(uint32_t bytes) { return bytes >> 4 & 0x3fff; }

  static FAE_PORTABLE constexpr int offset(int nth) {
    if (kMajor == Major::MN) return nth * kMmaK * kWidthBytes;
    int const byte = nth * kMmaKBytes;
    return byte / kWidthBytes * kPanelBytes + byte % kWidthBytes;
  }

  // The hardware reads the leading byte offset only if an MMA spans several panels. In the other
  // cases this returns the value that CuTe leaves there.
  static FAE_PORTABLE constexpr int leading_bytes() {
    return kMajor == Major::K ? 16 : Tile::kCols > Tile::kPanelCols ? kPanelBytes : 0;
  }

  uint32_t start_;
};

}  // namespace fae::sm100
