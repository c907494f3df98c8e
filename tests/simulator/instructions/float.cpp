// Floating-point arithmetic. The .approx functions are the host's, which are more exact.
#include <cfenv>
#include <cmath>

#include "instructions/lanewise.h"

namespace sim {
namespace {

struct Finish {
  bool flushes, saturates, clips_negative;
};

Action with_rounding(Rounding rounding, Action action) {
  if (rounding == Rounding::nearest || !action) return action;
  constexpr int kModes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  return [mode = kModes[int(rounding)], action](Warp& warp) {
    std::fesetround(mode);
    action(warp);
    std::fesetround(FE_TONEAREST);
  };
}

void flush_lanes(u32* __restrict to, u32 const* __restrict from, bool flushes) {
  u32 const kept = flushes ? 0x80000000 : ~0u;
  for (int lane = 0; lane < kLanes; ++lane) {
    to[lane] = from[lane] & (from[lane] & 0x7F800000 ? ~0u : kept);
  }
}

Action single_precision(Statement const& s, LaneLoop loop, Finish finish) {
  if (int(s.operands.size()) != 1 + loop.source_count) return {};
  std::array<Reg, 1 + kMaxSources> regs;
  std::copy(s.operands.begin(), s.operands.end(), regs.begin());
  bool const moves_sign = s.name == "neg" || s.name == "abs" || s.name == "copysign";
  return [=](Warp& warp) {
    alignas(32) u32 inputs[kMaxSources][kLanes];
    alignas(32) float result[kLanes];
    void const* sources[kMaxSources];
    for (int i = 0; i < loop.source_count; ++i) {
      flush_lanes(inputs[i], warp.narrow(regs[1 + i]), finish.flushes);
      sources[i] = inputs[i];
    }
    loop.run(result, sources);
    if (finish.saturates) {
      for (float& x : result) x = x > 0 ? std::min(x, 1.f) : 0;
    }
    if (!moves_sign) {
      for (float& x : result) x = x == x ? x : std::bit_cast<float>(0x7FFFFFFF);
    }
    flush_lanes(inputs[0], reinterpret_cast<u32*>(result), finish.flushes);
    store_active(warp, warp.narrow(regs[0]), inputs[0]);
  };
}

// Through doubles, which hold the exact result or enough of it to round once.
Action half_precision(Statement const& s, Type type, double (*f)(double const*), Finish finish) {
  return each_lane(s, [=, count = s.operands.size() - 1](u64 const* bits) {
    auto const flush = [&](double x) { return finish.flushes ? flush_subnormal(x, type) : x; };
    u64 result = 0;
    for (int shift = 0; shift < 16 * type.count; shift += 16) {
      double x[kMaxSources];
      for (size_t i = 0; i < count; ++i) x[i] = flush(decode_float(bits[i] >> shift, type));
      double y = flush(f(x));
      if (finish.saturates) y = y > 0 ? std::min(y, 1.) : 0;
      if (finish.clips_negative && y < 0) y = 0;
      result |= encode_float(y, type) << shift;
    }
    return result;
  });
}

// `F` is a generic lambda of kCount numbers.
template <int kCount, class F>
Action arithmetic(Statement& s, F) {
  Type const type = s.take_type();
  if (!type.is_float()) return {};
  s.take_one_of({"approx", "full"});
  Rounding const rounding = take_rounding(s);
  Finish const finish = {s.take("ftz"), s.take("sat"), type.bits == 16 && s.take("relu")};
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) -> Action {
    if (type.bits == 16) {
      if (rounding != Rounding::nearest || s.operands.size() != 1 + kCount) return {};
      return half_precision(s, type, [](double const* x) { return F{}(x[kIndex]...); }, finish);
    }
    if (type.bits == 64) {
      return with_rounding(rounding, each_lane(s, [](u64 const* x) {
                             return std::bit_cast<u64>(F{}(std::bit_cast<double>(x[kIndex])...));
                           }));
    }
    constexpr auto kRun = [](void* __restrict result, void const* const* sources) {
      void const* const from[] = {sources[kIndex]...};
      for (int lane = 0; lane < kLanes; ++lane) {
        static_cast<float*>(result)[lane] = F{}(static_cast<float const*>(from[kIndex])[lane]...);
      }
    };
    return with_rounding(rounding, single_precision(s, {kRun, kCount}, finish));
  }(std::make_index_sequence<kCount>{});
}

#define UNARY(expression) \
  [](Statement& s) { return arithmetic<1>(s, [](auto a) { return expression; }); }
#define BINARY(expression) \
  [](Statement& s) { return arithmetic<2>(s, [](auto a, auto b) { return expression; }); }

Action fused_multiply_add(Statement& s) {
  return arithmetic<3>(s, [](auto a, auto b, auto c) { return std::fma(a, b, c); });
}

template <bool kIsMax>
Action min_or_max(Statement& s) {
  if (s.take("NaN")) return BINARY(extreme<kIsMax>(a, b, true))(s);
  return BINARY(extreme<kIsMax>(a, b))(s);
}

// The approximate division multiplies by a reciprocal, which is 0 beyond 2^126.
Action divide(Statement& s) {
  if (s.take("approx")) return BINARY(std::abs(b) > 0x1p126f ? a * (0 * (1 / b)) : a / b)(s);
  return BINARY(a / b)(s);
}

Action test_class(Statement& s) {
  int const which =
      s.take_one_of({"finite", "infinite", "number", "notanumber", "normal", "subnormal"});
  if (which < 0) return {};
  return each_lane(s, [which, type = s.take_type()](u64 const* bits) {
    double const x = decode_float(bits[0], type);
    bool const tiny = std::isfinite(x) && flush_subnormal(x, type) != x;
    bool const answers[] = {std::isfinite(x),          std::isinf(x), x == x, x != x,
                            std::isfinite(x) && !tiny, tiny};
    return answers[which];
  });
}

Decoders const decoders = {
    {"add", BINARY(a + b)},
    {"sub", BINARY(a - b)},
    {"mul", BINARY((a * b))},
    {"div", divide},
    {"fma", fused_multiply_add},
    {"mad", fused_multiply_add},
    {"min", min_or_max<false>},
    {"max", min_or_max<true>},
    {"copysign", BINARY(std::copysign(b, a))},
    {"neg", UNARY(-a)},
    {"abs", UNARY(std::abs(a))},
    {"rcp", UNARY(1 / a)},
    {"sqrt", UNARY(std::sqrt(a))},
    {"rsqrt", UNARY(1 / std::sqrt(a))},
    {"ex2", UNARY(std::exp2(a))},
    {"lg2", UNARY(std::log2(a))},
    {"tanh", UNARY(std::tanh(a))},
    {"sin", UNARY(std::sin(a))},
    {"cos", UNARY(std::cos(a))},
    {"testp", test_class},
};

}  // namespace
}  // namespace sim
