#include "machine/grid.h"

#include <algorithm>

#include "machine/block.h"

namespace sim {
namespace {

// In a round each warp runs a slice of instructions, unless it sleeps. Events take rounds too.
constexpr int kSliceBits = 10;
constexpr int kDelayBits = 7;
constexpr u64 kRoundsToDeadlock = 20000;

[[noreturn]] void fail_at(Warp const& warp, u32 pc, Fault const& fault) {
  throw Fault{fault.message + "\n  in " + warp.block.name() + text(", warp %d, ", warp.index) +
              warp.program.describe(pc)};
}

}  // namespace

// Registers would set the limit, and only ptxas knows them. A kernel may count on its launch
// bounds.
int blocks_per_sm(Program const& program, Shape const& shape) {
  u32 const shared_bytes = program.dynamic_shared_start + shape.dynamic_shared_bytes;
  return std::min<int>({program.min_blocks_per_sm ? program.min_blocks_per_sm : 2,
                        int(2048 / shape.threads.volume()),
                        int((kMaxSharedBytesPerBlock + kFirstSharedByte) / shared_bytes)});
}

Grid::Grid(Program const& program, Shape const& shape, Settings const& settings)
    : program(program),
      shape(shape),
      settings(settings),
      resident_(std::max<u64>(
          1, settings.sm_count * blocks_per_sm(program, shape) / shape.cluster.volume())),
      random_state_(settings.seed) {}

Grid::~Grid() = default;

u64 Grid::random(u64 bound) {
  random_state_ = random_state_ * 6364136223846793005 + 1442695040888963407;
  return (random_state_ >> 32) * bound >> 32;
}

void Grid::later(Warp& warp, std::function<void()> event) {
  warp.block.cluster.events.emplace(round_ + random_span(kDelayBits),
                                    Event{std::move(event), &warp, warp.pc});
}

void Grid::run() {
  overlap().start_launch(shape.overlaps_earlier_kernel);
  for (start_clusters(); !warps_.empty(); ++round_) {
    for (size_t i = 0; i < warps_.size(); ++i) {
      std::swap(warps_[i], warps_[i + random(warps_.size() - i)]);
      if (warps_[i]->alive && warps_[i]->wake_round <= round_) run_slice(*warps_[i]);
    }
    bool any_ended = false;
    for (auto& cluster : resident_) {
      if (cluster) run_events(*cluster);
      if (cluster && cluster->live_warps == 0) {
        cluster.reset();
        any_ended = true;
      }
    }
    if (any_ended) start_clusters();
    if (round_ - progress_round_ > kRoundsToDeadlock) fail_as_stuck("deadlock");
    if (instructions_ > settings.instruction_limit) {
      fail_as_stuck("too many instructions: an endless loop, or too large a call");
    }
  }
  overlap().end_launch();
}

void Grid::start_clusters() {
  warps_.clear();
  for (auto& cluster : resident_) {
    if (!cluster && started_clusters_ < shape.blocks.volume() / shape.cluster.volume()) {
      cluster = std::make_unique<Cluster>(*this, started_clusters_++, &cluster - resident_.data());
    }
    if (!cluster) continue;
    for (Block& block : cluster->blocks) {
      for (Warp& warp : block.warps) warps_.push_back(&warp);
    }
  }
}

void Grid::run_events(Cluster& cluster) {
  while (!cluster.events.empty() && cluster.events.begin()->first <= round_) {
    Event const event = std::move(cluster.events.extract(cluster.events.begin()).mapped());
    try {
      event.happen();
    } catch (Fault const& fault) {
      fail_at(*event.warp, event.pc, fault);
    }
    note_progress();
  }
}

void Grid::run_slice(Warp& warp) {
  try {
    instructions_ += warp.run(8 + random_span(kSliceBits));
  } catch (Fault const& fault) {
    fail_at(warp, warp.pc, fault);
  }
  if (random(8) == 0) warp.wake_round = round_ + random_span(kDelayBits);
}

void Grid::fail_as_stuck(char const* why) const {
  std::string message = std::string(why) + "\n";
  for (auto const& cluster : resident_) {
    if (!cluster) continue;
    for (Block& block : cluster->blocks) message += block.describe_waits();
  }
  throw Fault{message};
}

}  // namespace sim
