// Actions in which each lane computes a result from its own operands.
#pragma once

#include <cstring>
#include <type_traits>

#include "instructions/numbers.h"
#include "machine/warp.h"

namespace sim {

inline constexpr int kMaxSources = 4;

// Computes all 32 lanes, active or not, so that the compiler can use vector instructions.
struct LaneLoop {
  void (*run)(void* __restrict result, void const* const* sources);
  int source_count;
  bool is_wide[1 + kMaxSources];  // the result, then the sources
};

namespace detail {

template <class T>
using Word = std::conditional_t<sizeof(T) == 8, u64, u32>;

template <class T>
T load(void const* lanes, int lane) {
  Word<T> const word = static_cast<Word<T> const*>(lanes)[lane];
  if constexpr (std::is_floating_point_v<T>) return std::bit_cast<T>(word);
  return T(word);
}

template <class F, class Result, class... Sources, size_t... kIndex>
LaneLoop make_loop(Result (F::*)(Sources...) const, std::index_sequence<kIndex...>) {
  auto const run = [](void* __restrict result, void const* const* sources) {
    void const* const from[] = {sources[kIndex]...};
    using Stored = std::conditional_t<std::is_floating_point_v<Result>, Result, Word<Result>>;
    for (int lane = 0; lane < kLanes; ++lane) {
      static_cast<Stored*>(result)[lane] = F{}(load<Sources>(from[kIndex], lane)...);
    }
  };
  return {run, sizeof...(Sources), {sizeof(Result) == 8, (sizeof(Sources) == 8)...}};
}

template <class F, class Result, class... Sources>
LaneLoop make_loop(Result (F::*call)(Sources...) const) {
  return make_loop(call, std::index_sequence_for<Sources...>{});
}

}  // namespace detail

// From a lambda with no captures, whose parameters have the types of the operands.
template <class F>
LaneLoop lane_loop(F) {
  return detail::make_loop(&F::operator());
}

template <class Word>
void store_active(Warp const& warp, Word* __restrict to, Word const* __restrict from) {
  if (warp.active == kAllLanes) return void(std::memcpy(to, from, kLanes * sizeof(Word)));
  for (int const lane : LanesOf{warp.active}) to[lane] = from[lane];
}

Action lanewise(Statement const& s, LaneLoop loop);

template <class F>
Action lanewise(Statement const& s, F f) {
  return lanewise(s, lane_loop(f));
}

// Slower, for rare instructions: `f` takes the bits of the sources, and may capture.
Action each_lane(Statement const& s, std::function<u64(u64 const* sources)> f);

}  // namespace sim
