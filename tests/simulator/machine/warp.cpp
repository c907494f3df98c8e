#include "machine/warp.h"

#include <algorithm>

#include "machine/block.h"

namespace sim {
namespace {

// A warp's virtual registers take megabytes, and fresh pages cost more than a small kernel does.
std::vector<std::vector<u32>> spare_registers;

}  // namespace

Warp::Warp(Block& block, int index)
    : block(block),
      program(block.grid.program),
      index(index),
      alive(kAllLanes >>
            std::max(0, kLanes * (index + 1) - int(block.grid.shape.threads.volume()))),
      local_((program.local_bytes + 3) / 4 * kLanes, kJunk),
      paths_{{program.start, alive, State::ready}} {
  int const threads_per_sm = program.max_threads * std::max(1, program.min_blocks_per_sm);
  register_count = std::min(255, 65536 / threads_per_sm) / 8 * 8;
  if (!spare_registers.empty()) {
    registers_ = std::move(spare_registers.back());
    spare_registers.pop_back();
  }
  fill_registers();
}

Warp::~Warp() { spare_registers.push_back(std::move(registers_)); }

void Warp::fill_registers() {
  registers_.assign(program.slots * kLanes, kJunk);
  for (Constant const& constant : program.constants) {
    u32 const window = constant.is_shared_address ? block.shared_window() : 0;
    std::fill_n(narrow(constant.reg), kLanes, constant.narrow + window);
    std::fill_n(wide(constant.reg), kLanes, constant.wide + window);
  }
  for (auto const& [name, reg] : program.special_registers) {
    for (int const lane : LanesOf{kAllLanes}) {
      narrow(reg)[lane] = wide(reg)[lane] = special_register(name, *this, lane);
    }
  }
}

u32 Warp::true_lanes(Reg predicate) {
  u32 const* const values = narrow(predicate);
  u32 lanes = 0;
  for (u32 lane = 0; lane < kLanes; ++lane) lanes |= (values[lane] & 1) << lane;
  return lanes;
}

u64 Warp::uniform(Reg reg, char const* what) {
  u64 const value = get(reg, *LanesOf{active});
  for (int const lane : LanesOf{active}) {
    if (get(reg, lane) != value) SIM_FAIL("%s differs between the lanes of the warp", what);
  }
  return value;
}

u8* Warp::local_memory(int lane, u64 offset, size_t bytes) {
  if (offset > program.local_bytes || offset + bytes > program.local_bytes) {
    SIM_FAIL("local memory out of bounds: byte %ld of %u", offset, program.local_bytes);
  }
  return reinterpret_cast<u8*>(&local_[local_.size() / kLanes * lane]) + offset;
}

int Warp::run(int budget) {
  for (int done = 0; done < budget; ++done) {
    Path* const path = next_path();
    if (!path) {
      for (Path& other : paths_) {
        if (other.state == State::yielded) other.state = State::ready;
      }
      return done;
    }
    step(*path);
  }
  return budget;
}

// The earliest in the code goes first, so that the paths meet again after an `if` or a loop.
inline Warp::Path* Warp::next_path() {
  if (paths_.size() == 1) return paths_[0].state == State::ready ? &paths_[0] : nullptr;
  std::ranges::sort(paths_, {}, &Path::pc);
  for (size_t i = paths_.size(); i-- > 1;) {
    if (paths_[i - 1].pc != paths_[i].pc) continue;
    paths_[i - 1].lanes |= paths_[i].lanes;
    paths_[i - 1].state = State::ready;
    paths_.erase(paths_.begin() + i);
  }
  auto const ready = std::ranges::find(paths_, State::ready, &Path::state);
  return ready == paths_.end() ? nullptr : &*ready;
}

inline void Warp::step(Path& path) {
  pc = path.pc++;
  Instruction const& instruction = program.code[pc];
  active = path.lanes;
  if (instruction.guard) {
    active &= true_lanes(*instruction.guard) ^ (instruction.guard_negated ? kAllLanes : 0);
    if (!active) return;
  }
  if (instruction.meeting != Meeting::none && active != alive && !meet(instruction)) return;
  if (newest_group_ > released_group_) check_accumulators(instruction);
  instruction.action(*this);
}

void Warp::move(u32 lanes, u32 target, State state) {
  if (!lanes) return;
  for (Path& path : paths_) path.lanes &= ~lanes;
  std::erase_if(paths_, [](Path const& path) { return !path.lanes; });
  if (lanes & alive) paths_.push_back({target, lanes, state});
}

void Warp::exit() {
  alive &= ~active;
  move(active, pc, State::ready);
  for (Path& path : paths_) path.state = State::ready;  // they may have waited for these lanes
  if (!alive) block.note_exit(*this);
}

u32 Warp::expected_lanes(Instruction const& instruction, u32 lanes) {
  if (instruction.meeting == Meeting::warp) return alive;
  u32 expected = 0;
  for (int const lane : LanesOf{lanes}) expected |= narrow(instruction.members)[lane];
  return expected & alive;
}

bool Warp::meet(Instruction const& instruction) {
  u32 const missing = expected_lanes(instruction, active) & ~active;
  auto const is_partner = [&](Path const& path) {
    return instruction.meets_anywhere && path.state == State::parked && (path.lanes & missing) &&
           program.code[path.pc].meets_anywhere;
  };
  u32 elsewhere = 0;
  for (Path const& path : paths_) elsewhere |= is_partner(path) ? path.lanes : 0;
  if (missing & ~elsewhere) {
    move(active, pc, State::parked);
    return false;
  }
  for (Path& path : paths_) {
    if (is_partner(path)) path = {path.pc + 1, path.lanes, State::ready};
  }
  return true;
}

void Warp::reserve_accumulator(Reg reg) {
  group_of_slot_.resize(program.slots);
  group_of_slot_[reg.slot] = newest_group_ = mma_reads.committed() + 1;
}

void Warp::release_accumulators(u32 later_groups) {
  u32 const committed = mma_reads.committed();
  released_group_ = std::max(released_group_, committed - std::min(committed, later_groups));
}

void Warp::check_accumulators(Instruction const& instruction) {
  if (instruction.accumulators == Accumulators::chain) return;
  if (instruction.accumulators == Accumulators::rename) {  // ptxas gives both the same register
    group_of_slot_[instruction.slots[0]] = group_of_slot_[instruction.slots[1]];
    return;
  }
  for (u32 const slot : instruction.slots) {
    if (group_of_slot_[slot] > released_group_) {
      SIM_FAIL("an accumulator is used before the wait for its wgmma");
    }
  }
}

std::string Warp::describe_waits() const {
  std::string result;
  for (Path const& path : paths_) {
    // A path that spins has just run its poll, which says more than what follows it.
    u32 const at = paths_.size() == 1 ? pc : path.pc;
    if (path.lanes != kAllLanes) result += text(" lanes %#010x", path.lanes);
    if (path.state == State::parked) result += ", whose other lanes never arrive,";
    result += " at " + program.describe(at) + "\n";
  }
  return result;
}

}  // namespace sim
