// Whether strided tensors have a byte in common. The answer is exact, as that of
// numpy.shares_memory is: it searches for a solution of the bounded linear equation that a common
// byte would satisfy.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <span>

namespace fae {

// The bytes of a tensor: `lowest` plus any sum of 0 to `steps` strides along each axis. The bytes
// of one element count as one more axis.
class Footprint {
 public:
  // Nothing for a tensor without elements, or of more than four dimensions. `strides` count
  // elements, and may be negative.
  static std::optional<Footprint> of(void const* data, int element_bytes,
                                     std::span<int64_t const> sizes, int64_t const* strides) {
    if (sizes.size() >= kMaxAxes || element_bytes < 1) return std::nullopt;
    Footprint footprint;
    footprint.lowest_ = reinterpret_cast<intptr_t>(data);
    footprint.add_axis(element_bytes, 1);
    for (size_t axis = sizes.size(); axis-- > 0;) {
      if (sizes[axis] < 1) return std::nullopt;
      if (sizes[axis] > 1) footprint.add_axis(sizes[axis], strides[axis] * element_bytes);
    }
    return footprint;
  }

  // A common byte lies some steps up from this footprint's lowest byte, and some steps down from
  // the other's highest. So there is one if steps along the axes of both can add up to the distance
  // between those two bytes.
  bool overlaps(Footprint const& other) const {
    int64_t const distance = other.lowest_ + reach(other.axes()) - lowest_;
    if (distance < 0 || distance > reach(axes()) + reach(other.axes())) return false;
    std::array<Axis, 2 * kMaxAxes> both;
    auto const end =
        std::ranges::copy(other.axes(), std::ranges::copy(axes(), both.begin()).out).out;
    return can_reach(distance, fused({both.begin(), end}));
  }

  // If two indices name one byte, they first differ along some axis, and can be shifted so that one
  // of them is 0 there. So it suffices to test, for each axis, its first slice against the others.
  bool overlaps_itself() const {
    Footprint slice = *this;
    while (slice.count_ > 0) {
      Footprint others = slice;
      Axis& axis = others.axes_[--slice.count_];
      others.lowest_ += axis.stride;
      if (--axis.steps >= 0 && slice.overlaps(others)) return true;
    }
    return false;
  }

 private:
  static constexpr size_t kMaxAxes = 5;

  struct Axis {
    int64_t stride;
    int64_t steps;
  };

  // An axis that continues the one before only lengthens it, so a contiguous tensor has just one.
  void add_axis(int64_t size, int64_t stride_bytes) {
    if (stride_bytes < 0) lowest_ += (size - 1) * stride_bytes;
    int64_t const stride = stride_bytes < 0 ? -stride_bytes : stride_bytes;
    Axis* const last = count_ > 0 ? &axes_[count_ - 1] : nullptr;
    if (last && stride == last->stride * (last->steps + 1)) {
      last->steps = (last->steps + 1) * size - 1;
    } else {
      axes_[count_++] = {stride, size - 1};
    }
  }

  std::span<Axis const> axes() const { return {axes_.data(), count_}; }

  static int64_t reach(std::span<Axis const> axes) {
    int64_t sum = 0;
    for (Axis const& axis : axes) sum += axis.steps * axis.stride;
    return sum;
  }

  // Sorts the axes by stride, and joins each to the one before if together they leave no gap. Views
  // of one buffer have the same strides, so the search below is then left with next to no choice.
  static std::span<Axis const> fused(std::span<Axis> axes) {
    std::ranges::sort(axes, {}, &Axis::stride);
    size_t count = 0;
    for (Axis const axis : axes) {
      if (axis.stride == 0 || axis.steps == 0) continue;
      Axis* const last = count > 0 ? &axes[count - 1] : nullptr;
      if (last && axis.stride % last->stride == 0 &&
          axis.stride / last->stride <= last->steps + 1) {
        last->steps += axis.stride / last->stride * axis.steps;
      } else {
        axes[count++] = axis;
      }
    }
    return axes.first(count);
  }

  // Tries each number of the longest strides that leaves no more than the other axes can reach.
  static bool can_reach(int64_t distance, std::span<Axis const> axes) {
    if (axes.empty()) return distance == 0;
    auto const [stride, max_steps] = axes.back();
    auto const others = axes.first(axes.size() - 1);
    for (int64_t steps = std::min(max_steps, distance / stride); steps >= 0; --steps) {
      int64_t const rest = distance - steps * stride;
      if (rest > reach(others)) return false;
      if (can_reach(rest, others)) return true;
    }
    return false;
  }

  int64_t lowest_ = 0;
  std::array<Axis, kMaxAxes> axes_ = {};
  size_t count_ = 0;
};

}  // namespace fae
