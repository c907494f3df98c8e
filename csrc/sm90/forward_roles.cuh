// A block of the 16-bit or the e4m3 forward kernel: a warpgroup that copies, and a math group for
// each 64 rows of a tile.
#pragma once

#include "async/pipeline.cuh"
#include "common/launch.cuh"
#include "sm90/tile.cuh"

namespace fae::sm90 {

template <class Row>
struct ForwardRoles {
  static constexpr int kMathGroups = Row::kTileQ / kGroupRows;
  static constexpr int kMathWarps = kMathGroups * kGroupWarps;
  static constexpr int kThreads = (1 + kMathGroups) * kGroupThreads;
  // Of each thread.
  static constexpr int kCopyRegisters = kMathGroups == 2 ? 40 : 32;
  static constexpr int kMathRegisters = kMathGroups == 2 ? 232 : kMathGroups == 3 ? 160 : 112;
};

template <class Block>
LaunchShape launch_shape_of(ForwardParams const& params) {
  return {.blocks = dim3(params.schedule.blocks),
          .threads = Block::kThreads,
          .smem_bytes = sizeof(typename Block::Shared),
          .cluster_blocks = params.schedule.paired ? 2 : 1,
          .overlap = params.overlap_launches};
}

}  // namespace fae::sm90
