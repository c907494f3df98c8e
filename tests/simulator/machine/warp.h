// A warp: its registers, where each lane is, and what it has started and not yet waited for.
#pragma once

#include <array>
#include <bit>

#include "machine/fault.h"
#include "machine/overlap.h"
#include "ptx/program.h"

namespace sim {

class Block;

// For `for (int lane : LanesOf{mask})`.
struct LanesOf {
  u32 mask;

  LanesOf begin() const { return *this; }
  LanesOf end() const { return {0}; }
  int operator*() const { return std::countr_zero(mask); }
  void operator++() { mask &= mask - 1; }
  bool operator==(LanesOf const&) const = default;
};

// Asynchronous operations that are committed in groups, and end in order.
template <class Operation>
class Groups {
 public:
  void add(Operation operation) { pending_.emplace_back(committed_, std::move(operation)); }
  void commit() { ++committed_; }
  u32 committed() const { return committed_; }
  u64 added() const { return finished_ + pending_.size(); }

  // All but the `later` newest groups.
  template <class Finish>
  void finish_groups(u32 later, Finish finish) {
    size_t count = 0;
    while (count < pending_.size() && pending_[count].first + later < committed_) ++count;
    finish_first(finished_ + count, finish);
  }

  template <class Finish>
  void finish_first(u64 total, Finish finish) {
    if (total <= finished_) return;
    auto const end = pending_.begin() + (total - finished_);
    for (auto entry = pending_.begin(); entry != end; ++entry) finish(entry->second);
    pending_.erase(pending_.begin(), end);
    finished_ = total;
  }

 private:
  std::vector<std::pair<u32, Operation>> pending_;
  u32 committed_ = 0;
  u64 finished_ = 0;
};

struct SharedSpan {
  u32 offset, bytes;
};

class Warp {
 public:
  Warp(Block& block, int index);
  Warp(Warp const&) = delete;
  ~Warp();

  Block& block;
  Program const& program;
  int const index;
  u32 alive;       // the lanes that have not exited
  u32 active = 0;  // those that run the present instruction
  u32 pc = 0;      // of that instruction

  // Runs at most so many instructions, and returns how many it ran.
  int run(int budget);
  std::string describe_waits() const;

  u32* narrow(Reg reg) { return &registers_[reg.slot * kLanes]; }
  u64* wide(Reg reg) { return reinterpret_cast<u64*>(&registers_[reg.wide_slot * kLanes]); }
  u64 get(Reg reg, int lane) { return reg.bits > 32 ? wide(reg)[lane] : narrow(reg)[lane]; }
  void set(Reg reg, int lane, u64 value) {
    reg.bits > 32 ? wide(reg)[lane] = value : narrow(reg)[lane] = value;
  }
  u32 true_lanes(Reg predicate);
  u32 true_lanes(Operand const& p) { return true_lanes(Reg(p)) ^ (p.negated ? kAllLanes : 0); }
  // A value that must be the same in all active lanes.
  u64 uniform(Reg reg, char const* what);
  u8* local_memory(int lane, u64 offset, size_t bytes);

  // What an instruction can do to the active lanes, in place of going on to the next.
  void jump(u32 lanes, u32 target) { move(lanes, target, State::ready); }
  void stall() { move(active, pc, State::yielded); }
  void yield() { move(active, pc + 1, State::yielded); }
  void exit();

  u64 wake_round = 0;
  int register_count;
  bool is_at_barrier = false;
  Sees sees = Sees::nothing;
  std::optional<u64> cluster_generation;  // that it has arrived in, and not yet waited for
  std::array<Groups<SharedSpan>, kLanes> async_copies;
  std::array<Groups<std::vector<SharedSpan>>, kLanes> bulk_reads;
  std::array<Groups<std::function<void()>>, kLanes> bulk_writes;
  Groups<std::vector<u32>> mma_reads;  // the chunks of each wgmma's operands

  // Until the wait for the open group of wgmmas, nothing but a wgmma may use this register.
  void reserve_accumulator(Reg reg);
  void release_accumulators(u32 later_groups);

 private:
  // Lanes at one instruction. A yielded path lets the others run, and a parked one awaits them.
  enum class State { ready, yielded, parked };
  struct Path {
    u32 pc, lanes;
    State state;
  };

  void fill_registers();
  Path* next_path();
  void step(Path& path);
  void move(u32 lanes, u32 target, State state);
  u32 expected_lanes(Instruction const& instruction, u32 lanes);
  bool meet(Instruction const& instruction);
  void check_accumulators(Instruction const& instruction);

  std::vector<u32> registers_;
  std::vector<u32> local_;
  std::vector<Path> paths_;
  std::vector<u32> group_of_slot_;  // the wgmma group that writes it, from 1
  u32 newest_group_ = 0, released_group_ = 0;
};

// The value of %tid.x and the like.
u64 special_register(std::string_view name, Warp const& warp, int lane);

}  // namespace sim
