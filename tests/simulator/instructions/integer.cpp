// Integer arithmetic and bit operations. Signed overflow wraps, by a compiler flag.
#include <algorithm>

#include "instructions/lanewise.h"

namespace sim {
namespace {

// `make` gets a value of the C++ type.
template <class Make>
Action by_type(Statement& s, Make make) {
  Type const type = s.take_type();
  if (type.is_float() || type.count > 1) return {};
  if (type.bits == 64) return type.is_signed() ? make(i64()) : make(u64());
  if (type.bits == 16) return type.is_signed() ? make(i16()) : make(u16());
  return type.is_signed() ? make(i32()) : make(u32());
}

// Where the low bits of the result do not depend on the sign or on the bits above.
template <class Make>
Action by_width(Statement& s, Make make) {
  Type const type = s.take_type();
  if (type.is_float() || type.count > 1) return {};
  return type.bits == 64 ? make(u64()) : make(u32());
}

#define LANEWISE(dispatch, parameters, expression)                                            \
  [](Statement& s) {                                                                          \
    return dispatch(                                                                          \
        s, [&]<class T>(T) { return lanewise(s, [] parameters { return T(expression); }); }); \
  }

Action multiply(Statement& s) {
  bool const adds = s.name == "mad";
  if (s.take("lo")) {
    if (adds) return LANEWISE(by_width, (T a, T b, T c), a * b + c)(s);
    return LANEWISE(by_width, (T a, T b), a * b)(s);
  }
  int const part = s.take_one_of({"wide", "hi"});
  if (part < 0) return {};
  Type const type = s.take_type();
  if (part == 0 && type.bits == 32 && !adds) {
    if (type.is_signed()) return lanewise(s, [](i32 a, i32 b) { return i64(a) * b; });
    return lanewise(s, [](u32 a, u32 b) { return u64(a) * b; });
  }
  return each_lane(s, [=](u64 const* x) {
    auto const widen = [&](u64 value) -> unsigned __int128 {
      return type.is_signed() ? __int128(i64(extend(value, type))) : extend(value, type);
    };
    return u64(widen(x[0]) * widen(x[1]) >> part * type.bits) + x[2];
  });
}

// A GPU gives some value for a division by zero, and lanes that discard it may well do one.
Action divide(Statement& s) {
  Type const type = s.take_type();
  if (type.is_float()) return {};
  return each_lane(s, [=, wants_rest = s.name == "rem"](u64 const* x) -> u64 {
    u64 const a = extend(x[0], type), b = extend(x[1], type);
    if (b == 0) return ~u64(0);
    if (!type.is_signed()) return wants_rest ? a % b : a / b;
    if (i64(b) == -1) return wants_rest ? 0 : -a;
    return wants_rest ? i64(a) % i64(b) : i64(a) / i64(b);
  });
}

template <class T>
T shift_right(T value, u32 count) {
  constexpr u32 kBits = 8 * sizeof(T);
  if (std::is_signed_v<T>) return value >> std::min(count, kBits - 1);
  return count < kBits ? value >> count : 0;
}

Action funnel_shift(Statement& s) {
  bool const left = s.take_one_of({"l", "r"}) == 0, wraps = s.take_one_of({"wrap", "clamp"}) == 0;
  s.take("b32");
  return each_lane(s, [=](u64 const* x) {
    u64 const both = x[1] << 32 | u32(x[0]), count = wraps ? x[2] & 31 : std::min(u32(x[2]), 32u);
    return left ? both << count >> 32 : both >> count;
  });
}

u64 low_bits(u64 count) { return count < 64 ? (u64(1) << count) - 1 : ~u64(0); }

// `f` gets the bits of the sources, and the type.
template <auto kF>
Action on_bits(Statement& s) {
  return each_lane(s, [type = s.take_type()](u64 const* x) { return u64(kF(x, type)); });
}

u64 extract_field(u64 const* x, Type type) {
  u64 const start = x[1] & 255, length = x[2] & 255, value = extend(x[0], type);
  u64 const moved = type.is_signed() ? shift_right(i64(value), start) : shift_right(value, start);
  bool const is_negative = type.is_signed() && length && shift_right(i64(moved), length - 1) & 1;
  return is_negative ? moved | ~low_bits(length) : moved & low_bits(length);
}

u64 insert_field(u64 const* x, Type) {
  u64 const start = x[2] & 255;
  if (start >= 64) return x[1];
  u64 const field = low_bits(x[3] & 255) << start;
  return (x[1] & ~field) | (x[0] << start & field);
}

u64 reverse_bits(u64 const* x, Type type) {
  u64 result = 0;
  for (int bit = 0; bit < type.bits; ++bit) result = result << 1 | (x[0] >> bit & 1);
  return result;
}

u64 count_ones(u64 const* x, Type type) { return std::popcount(extend(x[0], type)); }

u64 count_leading_zeros(u64 const* x, Type type) {
  return type.bits - std::bit_width(extend(x[0], type));
}

u64 permute_bytes(u64 const* x, Type) {
  u64 const bytes = x[1] << 32 | u32(x[0]);
  u32 result = 0;
  for (int i = 0; i < 4; ++i) {
    u32 const choice = x[2] >> 4 * i;
    u8 const byte = bytes >> 8 * (choice & 7);
    result |= u32(choice & 8 ? (byte & 0x80 ? 0xFF : 0) : byte) << 8 * i;
  }
  return result;
}

u64 look_up_bits(u64 const* x, Type) {
  u64 result = 0;
  for (int row = 0; row < 8; ++row) {
    if (!(x[3] >> row & 1)) continue;
    result |= (row & 4 ? x[0] : ~x[0]) & (row & 2 ? x[1] : ~x[1]) & (row & 1 ? x[2] : ~x[2]);
  }
  return result;
}

Action find_top_bit(Statement& s) {
  return each_lane(s, [as_shift = s.take("shiftamt"), type = s.take_type()](u64 const* x) -> u64 {
    u64 const value = extend(x[0], type);
    int const width = std::bit_width(type.is_signed() && i64(value) < 0 ? ~value : value);
    return width == 0 ? ~0u : as_shift ? type.bits - width : width - 1;
  });
}

Decoders const decoders = {
    {"add", LANEWISE(by_width, (T a, T b), a + b)},
    {"sub", LANEWISE(by_width, (T a, T b), a - b)},
    {"neg", LANEWISE(by_width, (T a), -a)},
    {"and", LANEWISE(by_width, (T a, T b), (a & b))},
    {"or", LANEWISE(by_width, (T a, T b), a | b)},
    {"xor", LANEWISE(by_width, (T a, T b), a ^ b)},
    {"not", LANEWISE(by_width, (T a), ~a)},
    {"shl", LANEWISE(by_width, (T a, u32 count), count < 8 * sizeof(T) ? a << count : 0)},
    {"shr", LANEWISE(by_type, (T a, u32 count), shift_right(a, count))},
    {"abs", LANEWISE(by_type, (T a), a < 0 ? -a : a)},
    {"min", LANEWISE(by_type, (T a, T b), std::min(a, b))},
    {"max", LANEWISE(by_type, (T a, T b), std::max(a, b))},
    {"mul", multiply},
    {"mad", multiply},
    {"div", divide},
    {"rem", divide},
    {"shf", funnel_shift},
    {"bfe", on_bits<extract_field>},
    {"bfi", on_bits<insert_field>},
    {"brev", on_bits<reverse_bits>},
    {"popc", on_bits<count_ones>},
    {"clz", on_bits<count_leading_zeros>},
    {"prmt", on_bits<permute_bytes>},
    {"lop3", on_bits<look_up_bits>},
    {"bfind", find_top_bit},
};

}  // namespace
}  // namespace sim
