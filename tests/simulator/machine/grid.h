// One launch, and the order in which its warps and delayed events run.
#pragma once

#include <array>
#include <memory>

#include "ptx/program.h"

namespace sim {

struct Dim3 : std::array<u32, 3> {
  u64 volume() const { return u64(at(0)) * at(1) * at(2); }
  Dim3 position(u64 index) const {
    return {{u32(index % at(0)), u32(index / at(0) % at(1)), u32(index / at(0) / at(1))}};
  }
};

struct Shape {
  Dim3 blocks, threads, cluster = {{1, 1, 1}};
  u32 dynamic_shared_bytes = 0;
  bool overlaps_earlier_kernel = false;
};

struct Settings {
  int capability = 90;
  int sm_count = 4;
  u64 seed = 0;
  u64 instruction_limit = u64(1) << 29;
};

inline constexpr u32 kMaxSharedBytesPerBlock = 227 * 1024;

int blocks_per_sm(Program const& program, Shape const& shape);

struct Cluster;

class Grid {
 public:
  Grid(Program const& program, Shape const& shape, Settings const& settings);
  ~Grid();

  Program const& program;
  Shape const shape;
  Settings const settings;

  // Throws a Fault that says where it happened.
  void run();

  u64 instructions() const { return instructions_; }
  // Something has happened that another warp may be waiting for.
  void note_progress() { progress_round_ = round_; }
  // Runs `event` after a random time, on behalf of the warp's present instruction.
  void later(Warp& warp, std::function<void()> event);

 private:
  u64 random(u64 bound);
  // Below 2^bits, with short and long values equally likely.
  u64 random_span(int bits) { return random(u64(1) << random(bits + 1)); }

  void start_clusters();
  void run_events(Cluster& cluster);
  void run_slice(Warp& warp);
  [[noreturn]] void fail_as_stuck(char const* why) const;

  std::vector<std::unique_ptr<Cluster>> resident_;  // empty where SMs are free
  std::vector<Warp*> warps_;
  u64 started_clusters_ = 0;
  u64 round_ = 0, progress_round_ = 0, instructions_ = 0;
  u64 random_state_;
};

}  // namespace sim
