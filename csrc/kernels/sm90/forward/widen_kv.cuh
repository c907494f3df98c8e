// The loads of K and V from an e4m3 cache, for 16-bit queries. The tensor cores cannot mix the two
// formats, so a further warpgroup widens each tile to fp16 on its way from global to shared memory.
// Widening to bf16 would take four times the instructions, so bf16 queries are narrowed instead
// (attention/narrow_queries.cuh).
//
// Two warps take K and two V, each half of every tile, in runs of a few rows. A run's loads start
// as the run before it leaves their registers. A proxy fence would wait for those loads, so the K
// and V warps of the producer run it instead, and only then publish the stage.
#pragma once

#include "common/util/fp8.cuh"
#include "kernels/sm90/forward/config.cuh"

namespace fae::sm90 {

// A key that no query sees reads as this row, which spares every load a predicate.
static __device__ constexpr uint4 kZeroRow[kMaxFp8HeadDim / 16] = {};

// The widening warps have registers for only half a tile of loads, too few to hide the latency of
// DRAM. So once `tile` is widened, another warp prefetches a later one into L2.
template <int kKeys>
FAE_DEVICE void prefetch_for_widening(CacheRows const& rows, int tile) {
  constexpr int kTilesAhead = 3;
  constexpr int kLineWords = 64;
  int const first_key = (tile - kTilesAhead) * kKeys + lane_index();
  int pages[kKeys / 32];
#pragma unroll
  for (int i = 0; i < kKeys / 32; ++i) pages[i] = rows.page_of(first_key + 32 * i);
#pragma unroll
  for (int i = 0; i < kKeys / 32; ++i) {
    uint16_t const* const row = rows.locate(first_key + 32 * i, pages[i]);
    if (row) prefetch_line_l2(row);
    if (row && rows.cols() > kLineWords) prefetch_line_l2(row + kLineWords);
  }
}

template <class Cfg>
class KvWidener {
  using Config = ForwardConfig<Cfg>;
  using Tile = typename Config::KTile;
  static_assert(Cfg::kHeadDim == Cfg::kHeadDimV && Cfg::kKStages == Cfg::kVStages &&
                Tile::kPanelCols == 64);

  static constexpr int kPanels = Tile::kCols / Tile::kPanelCols;
  static constexpr int kWarpRows = Tile::kRows / Config::kWarpsPerWidenedTile;
  static constexpr int kRunRows = kWarpRows / 2;
  // In one pass, a quad takes one panel of one row. No bank conflicts arise that way.
  static constexpr int kPassRows = 8;
  static constexpr int kPasses = kRunRows / kPassRows;

 public:
  // `warp` is the index in the warpgroup.
  FAE_DEVICE KvWidener(InferenceParams const& params, typename Config::SharedStorage& shared,
                       int warp)
      : params_(params),
        shared_(shared),
        which_(Kv(warp / Config::kWarpsPerWidenedTile)),
        first_row_(warp % Config::kWarpsPerWidenedTile * kWarpRows),
        pipeline_(which_ == Kv::keys ? shared.k_pipeline : shared.v_pipeline) {}

  FAE_DEVICE void run() {
    for (WorkConsumer work_tiles(shared_.work_pipeline); work_tiles.next();
         work_tiles.release_current()) {
      auto const& item = work_tiles.current();
      CacheRows const rows = item.cached(params_, which_);
      // Runs are numbered from the first of tile 0, and visited downwards.
      int run = 2 * item.kv_tiles.first() + 1;
      int page = rows.page_of(lane_key(run));
      auto const locate_next = [&] {
        uint16_t const* const located = rows.locate(lane_key(run), page);
        page = rows.page_of(lane_key(--run));
        return located ? reinterpret_cast<uint4 const*>(located) : kZeroRow;
      };
      uint4 const* const first = locate_next();
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) load(pass, first, rows.cols());

      for (int left = uniform(item.kv_tiles.count()); left > 0; --left) {
        Tile& to = (which_ == Kv::keys ? shared_.k : shared_.v)[pipeline_.wait_empty()];
#pragma unroll 1
        for (int row = first_row_ + kRunRows; row >= first_row_; row -= kRunRows) {
          uint4 const* const next = locate_next();
#pragma unroll
          for (int pass = 0; pass < kPasses; ++pass) {
            store(pass, to, row);
            load(pass, next, rows.cols());
            __syncwarp();  // or ptxas puts all loads off until after the last store
          }
        }
        arrive_as_warp(shared_.widened[int(which_)][pipeline_.stage()]);
        pipeline_.advance();
      }
    }
  }

 private:
  FAE_DEVICE int lane_key(int run) const {
    return (run >> 1) * Tile::kRows + first_row_ + (run & 1) * kRunRows + lane_index() % kRunRows;
  }

  // The first lanes have `located` the run's rows, which hold so many words of two channels.
  // Columns past the head size repeat the last ones. Q is zero there, and O is not stored.
  FAE_DEVICE void load(int pass, uint4 const* located, int words) {
    auto const* const row = reinterpret_cast<uint4 const*>(__shfl_sync(
        kWholeWarp, reinterpret_cast<uintptr_t>(located), pass * kPassRows + lane_index() / 4));
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      bytes_[pass][panel] = __ldcg(row + min(4 * panel + lane_index() % 4, words / 8 - 1));
    }
  }

  FAE_DEVICE void store(int pass, Tile& tile, int first_row) const {
    auto const widened = [](uint32_t first, uint32_t second) {
      uint2 const low = widen_e4m3<DType::fp16>(first), high = widen_e4m3<DType::fp16>(second);
      return uint4{low.x, low.y, high.x, high.y};
    };
    unsigned const lane = lane_index();
    int const lane_bytes = typename Tile::ByteSwizzle{}(2 * Tile::offset(lane / 4, lane % 4 * 16));
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      char* const rows = reinterpret_cast<char*>(
          tile.values + Tile::offset(first_row + pass * kPassRows, panel * Tile::kPanelCols));
      uint4 const bytes = bytes_[pass][panel];
      *reinterpret_cast<uint4*>(rows + lane_bytes) = widened(bytes.x, bytes.y);
      *reinterpret_cast<uint4*>(rows + (lane_bytes ^ 16)) = widened(bytes.z, bytes.w);
    }
  }

  InferenceParams const& params_;
  typename Config::SharedStorage& shared_;
  Kv const which_;
  int const first_row_;
  PipelineState<Cfg::kKStages> pipeline_;
  uint4 bytes_[kPasses][kPanels];
};

}  // namespace fae::sm90
