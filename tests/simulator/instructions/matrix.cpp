// The tensor cores' instructions, and the loads and stores of their fragments.
//
// In every fragment, lane 4 g + t holds parts of rows g and g + 8. Of each 16 bytes along a row it
// has the t-th word, and of each 8 columns of an accumulator, the t-th pair.
#include <cmath>
#include <cstring>

#include "instructions/numbers.h"
#include "machine/address.h"
#include "machine/tensor_map.h"

namespace sim {
namespace {

constexpr int kRows = 16;  // of one warp
constexpr int kMaxCols = 256;
constexpr int kMaxDepth = 32;
constexpr u32 kChunkBytes = SharedMemory::kChunkBytes;

void check_whole_warp(Warp const& warp) {
  if (warp.active != kAllLanes) SIM_FAIL("only lanes %#010x of the warp take part", warp.active);
}

// An 8 x 8 matrix of 16-bit values, whose words are also those of the 32 lanes.
using Square = std::array<u16, 64>;

Square transposed(Square const& square) {
  Square result;
  for (int i = 0; i < 64; ++i) result[i] = square[i % 8 * 8 + i / 8];
  return result;
}

Action load_or_store_squares(Statement& s) {
  bool const stores = s.name == "stmatrix", transposes = s.take("trans");
  s.needs_whole_warp();
  s.take_one_of({"x1", "x2", "x4"});
  if (!s.take("m8n8") || !s.take("b16")) return {};
  Address const address(s[!stores], s.take_space());
  return [=, regs = s[stores].elements()](Warp& warp) {
    check_whole_warp(warp);
    u8* rows[kLanes];
    for (size_t lane = 0; lane < 8 * regs.size(); ++lane) {
      rows[lane] = address.pointer(warp, lane, kChunkBytes, stores ? Access::write : Access::read);
    }
    for (size_t i = 0; i < regs.size(); ++i) {
      Square square;
      if (stores) std::memcpy(&square, warp.narrow(regs[i]), sizeof(square));
      for (int row = 0; row < 8 && !stores; ++row)
        std::memcpy(&square[8 * row], rows[8 * i + row], 16);
      if (transposes) square = transposed(square);
      for (int row = 0; row < 8 && stores; ++row)
        std::memcpy(rows[8 * i + row], &square[8 * row], 16);
      if (!stores) std::memcpy(warp.narrow(regs[i]), &square, sizeof(square));
    }
  };
}

Action transpose_square(Statement& s) {
  s.needs_whole_warp();
  if (!s.take("m8n8") || !s.take("trans") || !s.take("b16")) return {};
  return [to = Reg(s[0]), from = Reg(s[1])](Warp& warp) {
    check_whole_warp(warp);
    Square square;
    std::memcpy(&square, warp.narrow(from), sizeof(square));
    square = transposed(square);
    std::memcpy(warp.narrow(to), &square, sizeof(square));
  };
}

// An operand as floats: [k * extent + i], where i is a row of A or a column of B.
class Matrix {
 public:
  Matrix(Type type, int extent) : table_(value_table(type)), bits_(type.bits), extent_(extent) {}

  float const* at_depth(int k) const { return values_ + k * extent_; }

  // The registers cover 8 of the extent each, and then go on by 16 bytes of depth.
  void read_registers(Warp& warp, std::vector<Reg> const& regs) {
    for (int r = 0; r < int(regs.size()); ++r) {
      u8 const* const lanes = reinterpret_cast<u8 const*>(warp.narrow(regs[r]));
      float* const corner = values_ + r / (extent_ / 8) * per_chunk() * extent_ + 8 * r % extent_;
      for (int g = 0; g < 8; ++g) unpack(lanes + g * kChunkBytes, corner + g, extent_);
    }
  }

  // From `first` on along the extent. Notes in `chunks` what it reads.
  void read_shared(Warp& warp, u64 descriptor, bool is_transposed, int first,
                   std::vector<u32>& chunks) {
    if (descriptor >> 49 & 7) SIM_FAIL("a descriptor's base offset is not simulated");
    auto const field = [&](int shift) { return u32(descriptor >> shift & 0x3FFF) << 4; };
    u32 const start = field(0), leading = field(16), stride = field(32);
    u32 const width = descriptor >> 62 ? 256 >> (descriptor >> 62) : kChunkBytes;
    bool const is_plain = width == kChunkBytes;
    if (!is_plain && start / 128 % (width / 16)) {
      SIM_FAIL("misaligned descriptor: byte %u is not in the first row of a %u-byte swizzle",
               start - kFirstSharedByte, width);
    }
    auto const read = [&](u32 offset, float* to, int step) {
      chunks.push_back(swizzled(start + offset, width));
      unpack(warp.block.shared.start_read(chunks.back(), kChunkBytes, warp.pc), to, step);
    };
    for (int i = 0; i < extent_ && !is_transposed; ++i) {
      u32 const row = (first + i) / 8 * stride + (first + i) % 8 * width;
      read(row, values_ + i, extent_);
      read(row + (is_plain ? leading : kChunkBytes), values_ + per_chunk() * extent_ + i, extent_);
    }
    u32 const extent_step = is_plain ? stride : leading, depth_step = is_plain ? leading : stride;
    for (int i = 0; i < extent_ && is_transposed; i += 8) {
      u32 const column = 2 * (first + i) / width * extent_step + 2 * (first + i) % width;
      for (int k = 0; k < 16; ++k) {
        read(column + k / 8 * depth_step + k % 8 * width, values_ + k * extent_ + i, 1);
      }
    }
  }

 private:
  int per_chunk() const { return 8 * kChunkBytes / bits_; }

  void unpack(u8 const* chunk, float* to, int step) const {
    if (bits_ == 8) {
      for (int i = 0; i < 16; ++i) to[i * step] = table_[chunk[i]];
    } else {
      for (int i = 0; i < 8; ++i) to[i * step] = table_[reinterpret_cast<u16 const*>(chunk)[i]];
    }
  }

  float const* table_;
  int bits_, extent_;
  alignas(32) float values_[kMaxDepth * kMaxCols];
};

// Columns `col` to `col + 8` of a b, which in this order are the values of four registers.
using Product = std::array<std::array<float, kLanes>, 4>;

Product multiply(Matrix const& a, Matrix const& b, int depth, int col) {
  using Eight = float __attribute__((vector_size(32), aligned(4)));
  Product product;
  for (int half = 0; half < 2; ++half) {
    Eight sums[8] = {};
    for (int k = 0; k < depth; ++k) {
      Eight const columns = *reinterpret_cast<Eight const*>(b.at_depth(k) + col);
      for (int g = 0; g < 8; ++g) sums[g] += a.at_depth(k)[8 * half + g] * columns;
    }
    float const* const flat = reinterpret_cast<float const*>(sums);
    for (int lane = 0; lane < kLanes; ++lane) {
      product[2 * half][lane] = flat[2 * lane];
      product[2 * half + 1][lane] = flat[2 * lane + 1];
    }
  }
  return product;
}

struct MmaShape {
  int rows = 0, cols = 0, depth = 0;
  Type a, b;

  explicit MmaShape(Statement& s) {
    std::sscanf(std::string(s.take_starting_with("m")).c_str(), "m%dn%dk%d", &rows, &cols, &depth);
    bool const sums_in_f32 = s.take_type() == kF32;
    a = s.take_type();
    b = s.take_type();
    if (!sums_in_f32 || !a.is_float() || a.bits > 16 || !depth) SIM_FAIL("types or shape");
  }
};

Action warp_mma(Statement& s) {
  s.needs_whole_warp();
  MmaShape const shape(s);
  if (shape.rows != kRows || !s.take("row") || !s.take("col") || !s.take("f32")) return {};
  return [=, d = s[0].items, a_regs = s[1].items, b_regs = s[2].elements(),
          c = s[3].items](Warp& warp) {
    check_whole_warp(warp);
    Matrix a(shape.a, kRows), b(shape.b, 8);
    a.read_registers(warp, a_regs);
    b.read_registers(warp, b_regs);
    Product sums = multiply(a, b, shape.depth, 0);
    for (int r = 0; r < 4; ++r) {
      float const* const old = reinterpret_cast<float*>(warp.narrow(c[r]));
      for (int lane = 0; lane < kLanes; ++lane) sums[r][lane] += old[lane];
    }
    for (int r = 0; r < 4; ++r) std::memcpy(warp.narrow(d[r]), &sums[r], sizeof(sums[r]));
  };
}

// Each warp of the group computes its own 16 rows, whenever it gets there.
Action start_group_mma(Statement& s) {
  MmaShape const shape(s);
  s.instruction().accumulators = Accumulators::chain;
  bool const a_in_registers = s[1].is_vector(), can_transpose = shape.a.bits == 16;
  bool const a_transposed = can_transpose && !a_in_registers && s[6].constant.value();
  bool const b_transposed = can_transpose && s.operands.back().constant.value();
  float const sign = i32(s[4].constant.value() * s[5].constant.value());
  // With 8-bit inputs, Hopper is reported to keep about 13 bits of the sum's mantissa.
  u32 const kept_bits = can_transpose ? ~0u : ~0u << (23 - 13);
  return [=, d = s[0].items, left = s[1], right = Reg(s[2]), adds = s[3]](Warp& warp) {
    check_whole_warp(warp);
    Matrix a(shape.a, kRows), b(shape.b, shape.cols);
    std::vector<u32> chunks;
    chunks.reserve(2 * (kRows + shape.cols));
    if (a_in_registers) {
      a.read_registers(warp, left.items);
    } else {
      int const first_row = warp.index % 4 * kRows;
      a.read_shared(warp, warp.uniform(left, "A's descriptor"), a_transposed, first_row, chunks);
    }
    b.read_shared(warp, warp.uniform(right, "B's descriptor"), b_transposed, 0, chunks);
    warp.mma_reads.add(std::move(chunks));

    u32 const old_bits = warp.true_lanes(adds) ? ~0u : 0;
    for (int col = 0; col < shape.cols; col += 8) {
      Product const product = multiply(a, b, shape.depth, col);
      for (int r = 0; r < 4; ++r) {
        u32* const sums = warp.narrow(d[col / 2 + r]);
        for (int lane = 0; lane < kLanes; ++lane) {
          float const sum = std::bit_cast<float>(sums[lane] & old_bits) + sign * product[r][lane];
          sums[lane] = std::bit_cast<u32>(sum) & kept_bits;
        }
        warp.reserve_accumulator(d[col / 2 + r]);
      }
    }
  };
}

Action group_mma(Statement& s) {
  s.needs_whole_warp();
  if (s.take("mma_async")) return start_group_mma(s);
  if (s.take("fence")) return [](Warp&) {};
  if (s.take("commit_group")) return [](Warp& warp) { warp.mma_reads.commit(); };
  if (!s.take("wait_group")) return {};
  return [later = s[0].constant.value()](Warp& warp) {
    warp.release_accumulators(later);
    warp.mma_reads.finish_groups(later, [&](std::vector<u32> const& chunks) {
      for (u32 const chunk : chunks) warp.block.shared.finish_read(chunk, kChunkBytes);
    });
  };
}

Decoders const decoders = {{"ldmatrix", load_or_store_squares},
                           {"stmatrix", load_or_store_squares},
                           {"movmatrix", transpose_square},
                           {"mma", warp_mma},
                           {"wgmma", group_mma}};

}  // namespace
}  // namespace sim
