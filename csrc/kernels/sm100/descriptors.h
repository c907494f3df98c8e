// The words that tell tcgen05.mma what to multiply. They compile for the host, where a test
// compares them with CuTe's.
#pragma once

#include "common/util/math.h"

namespace fae::sm100 {

inline constexpr int kMmaRows = 128;       // one for each lane of tensor memory
inline constexpr int kMmaDepthBytes = 32;  // one MMA sums over this much of a row of A

enum class Element { fp16, bf16, e4m3 };

FAE_PORTABLE constexpr int bytes_of(Element element) { return element == Element::e4m3 ? 1 : 2; }

// Which of a tile's axes an MMA sums over. PTX calls these K-major and MN-major.
enum class Major { K, MN };

// For fp32 sums of A, over its columns, times B, which gives `cols` columns.
FAE_PORTABLE constexpr uint32_t instruction_descriptor(Element element, Major of_b, int cols) {
  constexpr uint32_t kFp32 = 1;
  uint32_t const format = element == Element::bf16;  // fp16 and e4m3 are each 0 in their own kind
  return kFp32 << 4 | format << 7 | format << 10 | uint32_t(of_b == Major::MN) << 16 |
         uint32_t(cols / 8) << 17 | uint32_t(kMmaRows / 16) << 24;
}

// A SwizzledTile at `address` in shared memory, as an operand of a chain of MMAs.
template <class Tile, Element kElement, Major kSum>
class Operand {
  static constexpr int kWidthBytes = 2 * Tile::kPanelCols;  // of a panel, and so of the swizzle
  static constexpr int kPanelBytes = Tile::kRows * kWidthBytes;
  static constexpr int kDepth = kMmaDepthBytes / bytes_of(kElement);

 public:
  static constexpr int kMmas =
      kSum == Major::K ? 2 * Tile::kCols / kMmaDepthBytes : Tile::kRows / kDepth;

  FAE_PORTABLE explicit Operand(uint32_t address) : start_(field(address)) {}

  // For the chain's nth MMA. No sum of addresses carries into the next field.
  FAE_PORTABLE uint64_t descriptor(int nth) const {
    constexpr uint32_t kVersion = 1;
    constexpr uint32_t kSwizzle = kWidthBytes == 128 ? 2 : kWidthBytes == 64 ? 4 : 6;
    constexpr uint32_t kHigh = field(8 * kWidthBytes) | kVersion << 14 | kSwizzle << 29;
    return uint64_t(kHigh) << 32 | (start_ + (field(offset(nth)) | field(leading_bytes()) << 16));
  }

 private:
  static FAE_PORTABLE constexpr uint32_t field(uint32_t bytes) { return bytes >> 4 & 0x3fff; }

  static FAE_PORTABLE constexpr int offset(int nth) {
    if (kSum == Major::MN) return nth * kDepth * kWidthBytes;
    int const byte = nth * kMmaDepthBytes;
    return byte / kWidthBytes * kPanelBytes + byte % kWidthBytes;
  }

  // Read only if an MMA spans several panels. Otherwise this is the value that CuTe leaves there.
  static FAE_PORTABLE constexpr int leading_bytes() {
    return kSum == Major::K ? 16 : Tile::kCols > Tile::kPanelCols ? kPanelBytes : 0;
  }

  uint32_t start_;
};

}  // namespace fae::sm100
