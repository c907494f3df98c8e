// A barrier in shared memory that counts arrivals and bytes.
#pragma once

#include "machine/fault.h"
#include "ptx/program.h"

namespace sim {

class MBarrier {
 public:
  explicit MBarrier(u32 count) : expected_(count), pending_(count) {
    if (count == 0 || count > kMaxCount) SIM_FAIL("an mbarrier cannot count %u arrivals", count);
  }

  u64 phase() const { return phase_; }

  void arrive(u32 count) {
    if (count > pending_)
      SIM_FAIL("too many arrivals at an mbarrier, which %s", describe().c_str());
    pending_ -= count;
    advance_if_complete();
  }

  void expect_arrival() { ++pending_; }
  void drop(u32 count) { expected_ -= count; }

  // Negative for bytes that have come.
  void expect_bytes(i64 bytes) {
    pending_bytes_ += bytes;
    if (std::abs(pending_bytes_) > kMaxCount) SIM_FAIL("an mbarrier's count of bytes overflows");
    advance_if_complete();
  }

  // A copy counts as in flight until some thread has seen the end of the phase that it came in.
  void when_seen(std::function<void()> finish) { unseen_.emplace_back(phase_, std::move(finish)); }

  bool test(u32 parity) {
    is_awaited_ = (phase_ & 1) == parity;
    if (is_awaited_) return false;
    std::erase_if(unseen_, [&](auto const& entry) {
      if (entry.first < phase_) entry.second();
      return entry.first < phase_;
    });
    return true;
  }

  bool is_awaited() const { return is_awaited_; }

  std::string describe() const {
    return text("is in phase %lu, and lacks %u of %u arrivals and %ld bytes\n", phase_, pending_,
                expected_, pending_bytes_);
  }

 private:
  static constexpr i64 kMaxCount = (1 << 20) - 1;

  void advance_if_complete() {
    if (pending_ || pending_bytes_) return;
    ++phase_;
    pending_ = expected_;
  }

  u64 phase_ = 0;
  u32 expected_, pending_;
  i64 pending_bytes_ = 0;
  bool is_awaited_ = false;
  std::vector<std::pair<u64, std::function<void()>>> unseen_;
};

}  // namespace sim
