// A thread block with its barriers, and a cluster of blocks.
#pragma once

#include <deque>

#include "machine/grid.h"
#include "machine/mbarrier.h"
#include "machine/shared_memory.h"
#include "machine/warp.h"

namespace sim {

// One of the 16 barriers of `bar.sync`.
struct NamedBarrier {
  u32 expected = 0;  // threads; 0 stands for all that have not exited
  u32 arrived = 0;
  struct Votes {
    u32 yes = 0, no = 0;
  } votes;
};

struct Event {
  std::function<void()> happen;
  Warp const* warp;
  u32 pc;
};

class Block {
 public:
  Block(Grid& grid, Cluster& cluster, Dim3 position, u32 rank, int sm);

  Grid& grid;
  Cluster& cluster;
  Dim3 const position;
  u32 const rank;  // in the cluster
  int const sm;
  SharedMemory shared;
  std::deque<Warp> warps;
  int live_warps = 0;
  int spare_registers = 0;  // what setmaxnreg has given back, per lane

  // The top byte of a shared address is the rank of the block that it lies in.
  static constexpr int kRankShift = 24;
  u32 shared_window() const { return rank << kRankShift; }
  static u32 offset_of(u32 address) { return address & ((1 << kRankShift) - 1); }
  Block& owner_of(u32 address) { return address >> kRankShift == rank ? *this : peer(address); }

  std::array<NamedBarrier, 16> barriers;
  // The result of the latest bar.red that each warp took part in.
  std::array<NamedBarrier::Votes, 32> votes_for_warp;
  std::array<int, 32> barrier_of_warp;  // that it waits at, or -1
  void release_if_complete(int barrier);

  MBarrier& init_mbarrier(u32 offset, u32 count, u32 pc);
  MBarrier& mbarrier(u32 offset);

  void note_exit(Warp& warp);
  std::string name() const;
  std::string describe_waits();

 private:
  Block& peer(u32 address);

  std::map<u32, MBarrier> mbarriers_;
};

struct Cluster {
  Cluster(Grid& grid, u64 index, int place);

  std::deque<Block> blocks;
  std::multimap<u64, Event> events;  // by round
  int live_warps = 0;
  int arrived_warps = 0;
  u64 generation = 0;

  void release_if_complete();
};

}  // namespace sim
