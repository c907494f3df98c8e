// The bits of PTX's numbers, to and from the host's.
#pragma once

#include <bit>

#include "ptx/statement.h"

namespace sim {

// In the order of `take_rounding`.
enum class Rounding { nearest, zero, down, up };

inline Rounding take_rounding(Statement& s) {
  return Rounding(std::max(0, s.take_one_of({"rn", "rz", "rm", "rp"})));
}

// The low bits of `value`, with the type's sign or zeros above them.
inline u64 extend(u64 value, Type type) {
  int const spare = 64 - type.bits * type.count;
  return type.is_signed() ? u64(i64(value << spare) >> spare) : value << spare >> spare;
}

// One element, from the low bits.
double decode_float(u64 bits, Type type);
u64 encode_float(double value, Type type, Rounding rounding = {}, bool stays_finite = false);

// Every value of an 8-bit or 16-bit type.
float const* value_table(Type type);

double flush_subnormal(double value, Type type);

// PTX's min and max: a number beats NaN unless `keeps_nan`, and -0 is less than +0.
template <bool kIsMax, class T>
T extreme(T a, T b, bool keeps_nan = false) {
  if (a != a || b != b) return keeps_nan ? a + b : a != a ? b : a;
  if (a == b) return __builtin_signbit(a) != 0 ? (kIsMax ? b : a) : (kIsMax ? a : b);
  return (a > b) == kIsMax ? a : b;
}

// What atom, red and reducing bulk copies do to memory.
using Reduction = std::function<u64(u64 old, u64 value)>;
int take_reduction(Statement& s);
Reduction reduction(int which, Type type);

}  // namespace sim
