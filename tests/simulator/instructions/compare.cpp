// Comparisons, and choosing by their results.
#include <cmath>

#include "instructions/lanewise.h"

namespace sim {
namespace {

enum Relation : u32 { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

template <class T>
u32 relation(T a, T b) {
  return a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered;
}

// The relations that make the comparison true. The first list is in the order of their bits.
u32 take_accepted(Statement& s) {
  u32 const accepted = 1 + s.take_one_of({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu",
                                          "equ", "leu", "gtu", "neu", "geu"});
  constexpr u32 kUnsigned[] = {0, kLess, kLess | kEqual, kGreater, kGreater | kEqual};
  return accepted ? accepted : kUnsigned[1 + s.take_one_of({"lo", "ls", "hi", "hs"})];
}

template <class T>
LaneLoop relation_loop() {
  return lane_loop([](T a, T b) { return relation(a, b); });
}

std::optional<LaneLoop> fast_relations(Type type, bool flushes) {
  if (type == kF32 && flushes) {
    return lane_loop([](float a, float b) {
      return relation(std::abs(a) < 0x1p-126f ? 0 : a, std::abs(b) < 0x1p-126f ? 0 : b);
    });
  }
  if (type.is_float()) return type == kF32 ? std::optional(relation_loop<float>()) : std::nullopt;
  if (type.bits == 64) return type.is_signed() ? relation_loop<i64>() : relation_loop<u64>();
  if (type.bits == 16) return type.is_signed() ? relation_loop<i16>() : relation_loop<u16>();
  return type.is_signed() ? relation_loop<i32>() : relation_loop<u32>();
}

Action set_predicate(Statement& s) {
  u32 const accepted = take_accepted(s);
  int const joint = s.take_one_of({"and", "or", "xor"});
  Type const type = s.take_type();
  if (!accepted || type.count > 1) return {};
  auto const loop = fast_relations(type, s.take("ftz"));
  Operand const other = joint >= 0 ? s[3] : Operand{};
  return [=, result = s[0], a = Reg(s[1]), b = Reg(s[2])](Warp& warp) {
    alignas(32) u32 relations[kLanes], answers[kLanes];
    if (loop) {
      void const* narrow[] = {warp.narrow(a), warp.narrow(b)};
      void const* wide[] = {warp.wide(a), warp.wide(b)};
      loop->run(relations, type.bits == 64 ? wide : narrow);
    } else {
      for (int const lane : LanesOf{kAllLanes}) {
        relations[lane] =
            relation(decode_float(warp.get(a, lane), type), decode_float(warp.get(b, lane), type));
      }
    }
    u32 const others = joint >= 0 ? warp.true_lanes(other) : 0;
    auto const answer = [&](Reg to, u32 wanted) {
      for (int lane = 0; lane < kLanes; ++lane) answers[lane] = (relations[lane] & wanted) != 0;
      for (int const lane : LanesOf{joint >= 0 ? warp.active : 0}) {
        u32 const x = answers[lane], y = others >> lane & 1;
        answers[lane] = joint == 0 ? x & y : joint == 1 ? x | y : x ^ y;
      }
      store_active(warp, warp.narrow(to), answers);
    };
    answer(result, accepted);
    if (!result.items.empty()) answer(result.items[0], ~accepted);
  };
}

// `set` on floats: all ones, or 1.0, in each element for which the comparison holds.
Action set_value(Statement& s) {
  u32 const accepted = take_accepted(s);
  Type const to = s.take_type(), from = s.take_type();
  if (!accepted || !from.is_float()) return {};
  s.take("ftz");
  int const width = 8 * to.bytes() / from.count;
  u64 const truth = to.is_float() ? encode_float(1, to) : (u64(1) << width) - 1;
  return each_lane(s, [=](u64 const* x) {
    u64 result = 0;
    for (int i = 0; i < from.count; ++i) {
      auto const element = [&](u64 bits) { return decode_float(bits >> i * from.bits, from); };
      if (relation(element(x[0]), element(x[1])) & accepted) result |= truth << i * width;
    }
    return result;
  });
}

Action select(Statement& s) {
  if (s.take_type().bits == 64)
    return lanewise(s, [](u64 a, u64 b, u32 p) { return p & 1 ? a : b; });
  return lanewise(s, [](u32 a, u32 b, u32 p) { return p & 1 ? a : b; });
}

Decoders const decoders = {{"setp", set_predicate}, {"set", set_value}, {"selp", select}};

}  // namespace
}  // namespace sim
