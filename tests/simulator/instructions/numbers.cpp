#include "instructions/numbers.h"

#include <cmath>

namespace sim {
namespace {

struct Format {
  int mantissa_bits, bias;
  u64 sign, largest, overflow;  // bit patterns; e4m3 overflows to NaN, and the others to infinity
};

Format format_of(Type type) {
  if (type.kind == Type::e4m3) return {3, 7, 0x80, 0x7E, 0x7F};
  if (type.kind == Type::e5m2) return {2, 15, 0x80, 0x7B, 0x7C};
  if (type.kind == Type::brain) return {7, 127, 0x8000, 0x7F7F, 0x7F80};
  if (type.bits == 16) return {10, 15, 0x8000, 0x7BFF, 0x7C00};
  return {23, 127, 0x80000000, 0x7F7FFFFF, 0x7F800000};
}

double value_of(u64 bits, Format format) {
  u64 const size = bits & (format.sign - 1), one = u64(1) << format.mantissa_bits;
  int const exponent = size >> format.mantissa_bits;
  double value = std::ldexp(size % one + (exponent ? one : 0),
                            std::max(exponent, 1) - format.bias - format.mantissa_bits);
  if (size > format.largest) value = size % one ? NAN : INFINITY;
  return bits & format.sign ? -value : value;
}

}  // namespace

float const* value_table(Type type) {
  static std::vector<float> tables[Type::e5m2 + 1];
  std::vector<float>& table = tables[type.kind];
  while (table.size() < 1u << type.bits) table.push_back(value_of(table.size(), format_of(type)));
  return table.data();
}

double decode_float(u64 bits, Type type) {
  if (type.bits == 64) return std::bit_cast<double>(bits);
  if (type.bits == 32) return std::bit_cast<float>(u32(bits));
  return value_table(type)[bits & ((1 << type.bits) - 1)];
}

u64 encode_float(double value, Type type, Rounding rounding, bool stays_finite) {
  u64 const bits = std::bit_cast<u64>(value);
  if (type.bits == 64) return bits;
  Format const format = format_of(type);
  if (value != value) return format.sign - 1;
  u64 const sign = bits >> 63 ? format.sign : 0;
  if (value == 0) return sign;

  constexpr u64 kOne = u64(1) << 52;
  int const exponent = int(bits >> 52 & 0x7FF) - 1023 + format.bias;
  int const dropped = std::min(52 - format.mantissa_bits + std::max(0, 1 - exponent), 63);
  u64 const mantissa = bits % kOne + kOne, unit = u64(1) << dropped;
  bool const away = rounding == (sign ? Rounding::down : Rounding::up);
  bool const nearest = rounding == Rounding::nearest;
  u64 const nudge = nearest ? unit / 2 - 1 + (mantissa >> dropped & 1) : away ? unit - 1 : 0;
  u64 const size =
      (u64(std::max(exponent - 1, 0)) << format.mantissa_bits) + ((mantissa + nudge) >> dropped);
  if (size <= format.largest) return sign | size;
  bool const overflows = !stays_finite && (nearest || away || std::isinf(value));
  return sign | (overflows ? format.overflow : format.largest);
}

double flush_subnormal(double value, Type type) {
  double const smallest = type.kind == Type::ieee && type.bits == 16 ? 0x1p-14 : 0x1p-126;
  return type.bits < 64 && std::abs(value) < smallest ? std::copysign(0., value) : value;
}

int take_reduction(Statement& s) {
  s.take("noftz");
  return s.take_one_of({"add", "min", "max", "and", "or", "xor", "exch", "inc", "dec"});
}

Reduction reduction(int which, Type type) {
  if (type.is_float() && 0 <= which && which <= 2) {
    return [=](u64 old, u64 value) {
      u64 result = 0;
      for (int shift = 0; shift < type.bits * type.count; shift += type.bits) {
        double const a = decode_float(old >> shift, type), b = decode_float(value >> shift, type);
        double const c = which == 0 ? a + b : which == 1 ? extreme<0>(a, b) : extreme<1>(a, b);
        result |= encode_float(c, type) << shift;
      }
      return result;
    };
  }
  if (which < 0) SIM_FAIL("no known operation");
  return [=](u64 old, u64 value) {
    u64 const a = extend(old, type), b = extend(value, type);
    bool const less = type.is_signed() ? i64(a) < i64(b) : a < b;
    u64 const results[] = {a + b,
                           less ? a : b,
                           less ? b : a,
                           a & b,
                           a | b,
                           a ^ b,
                           b,
                           less ? a + 1 : 0,
                           a == 0 || a > b ? b : a - 1};
    return results[which];
  };
}

}  // namespace sim
