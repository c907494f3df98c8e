// Decodes the instruction and shared-memory descriptors for the model. This shares no code with the
// kernel, which builds the descriptors, and probes.cu compares its reading with wgmma's.
#pragma once

#include "state.cuh"

namespace fae::sm100::model {

FAE_DEVICE uint32_t bits(uint64_t word, int first, int count) {
  return word >> first & ((1u << count) - 1);
}

struct Instruction {
  enum class Format { fp16, bf16, e4m3 };

  Format format;
  bool a_is_mn_major, b_is_mn_major;
  int cols;

  FAE_DEVICE Instruction(uint32_t word, Command::Kind kind)
      : a_is_mn_major(bits(word, 15, 1)),
        b_is_mn_major(bits(word, 16, 1)),
        cols(8 * bits(word, 17, 6)) {
    require((word & 0xe080604f) == 0, "an MMA is sparse or negated, or sets a reserved bit");
    require(bits(word, 4, 2) == 1, "an MMA does not sum in fp32");
    require(16 * bits(word, 24, 5) == kLanes, "an MMA does not have 128 rows");
    require(cols % 16 == 0 && 16 <= cols && cols <= 256, "an MMA has an illegal width");
    uint32_t const code = bits(word, 7, 3);
    require(code == bits(word, 10, 3) && code <= (kind == Command::Kind::f16),
            "an MMA has formats that are not modelled");
    format = kind == Command::Kind::f16 ? Format(code) : Format::e4m3;
  }

  FAE_DEVICE int element_bytes() const { return format == Format::e4m3 ? 1 : 2; }
};

// An operand in shared memory. Index i runs over A's rows or B's columns (the MN axis).
class SharedOperand {
 public:
  FAE_DEVICE SharedOperand(uint64_t descriptor, bool is_mn_major, int element_bytes)
      : start_(16 * bits(descriptor, 0, 14)),
        leading_(16 * bits(descriptor, 16, 14)),
        stride_(16 * bits(descriptor, 32, 14)),
        width_log2_(8 - bits(descriptor, 62, 2)),
        is_mn_major_(is_mn_major),
        element_bytes_(element_bytes) {
    require(bits(descriptor, 46, 3) == 1, "a descriptor lacks Blackwell's version");
    require((descriptor & 0x1ffe0000c000c000) == 0, "a descriptor sets a bit that is not modelled");
    require(bits(descriptor, 61, 1) == 0 && width_log2_ < 8, "a swizzle is not modelled");
    require(swizzled(start_) == start_, "a descriptor starts inside its swizzle's pattern");
  }

  // The elements of row i that lie `byte` to `byte + 4` bytes along the K axis.
  FAE_DEVICE uint32_t word(int i, int byte) const {
    if (!is_mn_major_) return read<uint32_t>(row_offset(i) + byte);
    uint32_t const along = i * element_bytes_;
    uint32_t const column = (along >> width_log2_) * leading_ + (along & (1 << width_log2_) - 1);
    if (element_bytes_ == 2) {
      return read<uint16_t>(column + row_offset(byte / 2)) |
             read<uint16_t>(column + row_offset(byte / 2 + 1)) << 16;
    }
    uint32_t word = 0;
#pragma unroll
    for (int k = 0; k < 4; ++k) word |= read<uint8_t>(column + row_offset(byte + k)) << 8 * k;
    return word;
  }

 private:
  // Rows are one swizzle wide, and come in groups of 8.
  FAE_DEVICE uint32_t row_offset(uint32_t row) const {
    return row / 8 * stride_ + (row % 8 << width_log2_);
  }

  // Bits 7 and up of an address flip its bits 4 and up.
  FAE_DEVICE uint32_t swizzled(uint32_t address) const {
    return address ^ (address >> 3 & (1 << width_log2_) - 16);
  }

  template <class T>
  FAE_DEVICE uint32_t read(uint32_t offset) const {
    return *static_cast<T const*>(__cvta_shared_to_generic(swizzled(start_ + offset)));
  }

  uint32_t start_, leading_, stride_, width_log2_;
  bool is_mn_major_;
  int element_bytes_;
};

}  // namespace fae::sm100::model
