#include "machine/block.h"

namespace sim {

Block::Block(Grid& grid, Cluster& cluster, Dim3 position, u32 rank, int sm)
    : grid(grid),
      cluster(cluster),
      position(position),
      rank(rank),
      sm(sm),
      shared(grid.program, grid.shape.dynamic_shared_bytes
                               ? grid.program.dynamic_shared_start + grid.shape.dynamic_shared_bytes
                               : kFirstSharedByte + grid.program.static_shared_bytes) {
  barrier_of_warp.fill(-1);
  while (u64(live_warps) * kLanes < grid.shape.threads.volume()) {
    warps.emplace_back(*this, live_warps++);
  }
}

Block& Block::peer(u32 address) {
  u32 const other = address >> kRankShift;
  if (other >= cluster.blocks.size()) SIM_FAIL("shared memory out of bounds: address %#x", address);
  if (cluster.blocks[other].live_warps == 0) {
    SIM_FAIL("an access to the shared memory of the cluster's block %u, which has exited", other);
  }
  return cluster.blocks[other];
}

void Block::release_if_complete(int index) {
  NamedBarrier& barrier = barriers[index];
  u32 const expected = barrier.expected ? barrier.expected : live_warps * kLanes;
  if (barrier.arrived == 0 || barrier.arrived < expected) return;
  for (Warp const& warp : warps) {
    if (barrier_of_warp[warp.index] != index) continue;
    barrier_of_warp[warp.index] = -1;
    votes_for_warp[warp.index] = barrier.votes;
  }
  barrier = {};
}

MBarrier& Block::init_mbarrier(u32 offset, u32 count, u32 pc) {
  shared.mark_barrier(offset, pc);
  return mbarriers_.insert_or_assign(offset, MBarrier(count)).first->second;
}

MBarrier& Block::mbarrier(u32 offset) {
  if (offset % 8 || !shared.holds_barrier(offset)) {
    SIM_FAIL("no mbarrier at byte %u of shared memory: it was never initialised, or overwritten",
             offset - kFirstSharedByte);
  }
  return mbarriers_.at(offset);
}

void Block::note_exit(Warp& warp) {
  grid.note_progress();
  for (auto& writes : warp.bulk_writes) {
    writes.finish_first(writes.added(), [](auto const& write) { write(); });
  }
  --live_warps;
  --cluster.live_warps;
  spare_registers += warp.register_count;
  for (size_t index = 0; index < barriers.size(); ++index) release_if_complete(index);
  if (warp.cluster_generation == cluster.generation) --cluster.arrived_warps;
  cluster.release_if_complete();
  if (live_warps == 0) shared.check_all_finished();
}

std::string Block::name() const {
  return text("block (%u, %u, %u)", position[0], position[1], position[2]);
}

std::string Block::describe_waits() {
  std::map<std::string, std::string> warps_at;
  for (Warp& warp : warps) {
    // Up to its next poll, which says more than the rest of the loop.
    if (warp.alive) warp.run(256);
    if (warp.alive) warps_at[warp.describe_waits()] += text(" %d", warp.index);
  }
  std::string result;
  for (auto const& [place, indices] : warps_at)
    result += "  " + name() + ", warp" + indices + place;
  for (auto const& [offset, barrier] : mbarriers_) {
    if (!barrier.is_awaited()) continue;
    result += text("    the mbarrier at byte %u ", offset - kFirstSharedByte) + barrier.describe();
  }
  return result;
}

Cluster::Cluster(Grid& grid, u64 index, int place) {
  Shape const& shape = grid.shape;
  Dim3 clusters;
  for (int axis = 0; axis < 3; ++axis) clusters[axis] = shape.blocks[axis] / shape.cluster[axis];
  for (u32 rank = 0; rank < shape.cluster.volume(); ++rank) {
    Dim3 position = shape.cluster.position(rank);
    for (int axis = 0; axis < 3; ++axis) {
      position[axis] += clusters.position(index)[axis] * shape.cluster[axis];
    }
    int const sm = (place * shape.cluster.volume() + rank) % grid.settings.sm_count;
    live_warps += blocks.emplace_back(grid, *this, position, rank, sm).live_warps;
  }
}

void Cluster::release_if_complete() {
  if (arrived_warps == 0 || arrived_warps < live_warps) return;
  arrived_warps = 0;
  ++generation;
}

}  // namespace sim
