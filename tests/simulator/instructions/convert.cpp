// Moves between registers, and conversions between types.
#include <algorithm>
#include <cmath>

#include "instructions/lanewise.h"
#include "machine/block.h"

namespace sim {
namespace {

Action pack_or_unpack(Statement& s, Type type) {
  bool const packs = s[1].is_vector();
  std::vector<Reg> const parts = s[packs].items;
  Type const part = {Type::untyped, 8 * type.bytes() / int(parts.size())};
  return [=, whole = Reg(s[!packs])](Warp& warp) {
    for (int const lane : LanesOf{warp.active}) {
      u64 bits = packs ? 0 : warp.get(whole, lane);
      for (size_t i = 0; i < parts.size(); ++i) {
        if (packs) bits |= extend(warp.get(parts[i], lane), part) << i * part.bits;
        if (!packs) warp.set(parts[i], lane, extend(bits >> i * part.bits, part));
      }
      if (packs) warp.set(whole, lane, bits);
    }
  };
}

Action move(Statement& s) {
  Type const type = s.take_type();
  if (s[0].is_vector() || s[1].is_vector()) return pack_or_unpack(s, type);
  bool const is_time = s[1].name.starts_with("%clock") || s[1].name.starts_with("%globaltimer");
  if (is_time || s[1].offset) {
    return [is_time, to = Reg(s[0]), from = s[1]](Warp& warp) {
      u64 const added = is_time ? warp.block.grid.instructions() : from.offset;
      for (int const lane : LanesOf{warp.active}) warp.set(to, lane, warp.get(from, lane) + added);
    };
  }
  s.instruction().accumulators = Accumulators::rename;
  if (type.bits == 64) return lanewise(s, [](u64 a) { return a; });
  return lanewise(s, [](u32 a) { return a; });
}

// Long doubles hold every 64-bit integer.
u64 clamp_to_integer(long double value, Type type) {
  long double const end = std::ldexp(1.L, type.bits - type.is_signed());
  value = value != value ? 0 : std::clamp(value, type.is_signed() ? -end : 0, end - 1);
  return type.is_signed() ? u64(i64(value)) : u64(value);
}

long double integer_value(u64 bits, Type type) {
  return type.is_signed() ? static_cast<long double>(i64(extend(bits, type))) : extend(bits, type);
}

Action between_integers(Statement& s, Type to, Type from) {
  if (s.take("sat")) {
    return each_lane(s,
                     [=](u64 const* x) { return clamp_to_integer(integer_value(*x, from), to); });
  }
  if (to.bits == 64 && from.bits == 32 && s[1].bits == 32) {
    if (from.is_signed()) return lanewise(s, [](i32 a) { return i64(a); });
    return lanewise(s, [](u32 a) { return u64(a); });
  }
  return each_lane(s, [=](u64 const* x) { return extend(extend(*x, from), to); });
}

double round_to_whole(double x, Rounding rounding) {
  return rounding == Rounding::nearest ? std::nearbyint(x)
         : rounding == Rounding::zero  ? std::trunc(x)
         : rounding == Rounding::down  ? std::floor(x)
                                       : std::ceil(x);
}

Action convert(Statement& s) {
  Type const to = s.take_type(), from = s.take_type();
  if (!to.is_float() && !from.is_float()) return between_integers(s, to, from);
  int const whole = s.take_one_of({"rni", "rzi", "rmi", "rpi"});
  Rounding const rounding = take_rounding(s);
  bool const flushes = s.take("ftz"), saturates = s.take("sat"), clips_negative = s.take("relu");
  bool const stays_finite = s.take("satfinite");
  auto const one = [=](u64 bits) {
    double x = from == kF32      ? std::bit_cast<float>(u32(bits))
               : from.is_float() ? decode_float(bits, from)
                                 : double(integer_value(bits, from));
    if (flushes && from == kF32) x = flush_subnormal(x, from);
    if (whole >= 0) x = round_to_whole(x, Rounding(whole));
    if (!to.is_float()) return clamp_to_integer(x, to);
    if (flushes && to == kF32) x = flush_subnormal(x, to);
    if (saturates) x = x > 0 ? std::min(x, 1.) : 0;
    if (clips_negative && x < 0) x = 0;
    return encode_float(x, to, rounding, stays_finite);
  };
  if (to.count == 1) return each_lane(s, [=](u64 const* x) { return one(x[0]); });
  // Of two sources, the first goes to the upper half.
  return each_lane(s, [=](u64 const* x) {
    if (from.count == 2) return one(x[0] >> from.bits) << to.bits | one(x[0]);
    return one(x[0]) << to.bits | one(x[1]);
  });
}

Decoders const decoders = {{"mov", move}, {"cvt", convert}};

}  // namespace
}  // namespace sim
