// The wide kernel's loads from an e4m3 cache. The tensor cores cannot mix formats, so the rows pass
// through the producer's registers, and reach shared memory in the dtype of Q.
#pragma once

#include "common/util/fp8.cuh"
#include "kernels/sm90/wide/rows.cuh"

namespace fae::sm90::wide {

// A warp's 16 rows of one slice, as they lie in the cache. In each of two passes, a quad has one
// panel of one row. No bank conflicts arise that way.
template <class Tile>
struct E4m3Slice {
  static constexpr int kPasses = 2;
  static constexpr int kPanels = Tile::kCols / Tile::kPanelCols;

  uint4 bytes[kPasses][kPanels];

  template <DType kDType>
  FAE_DEVICE void widen_into(Tile& slice, int warp) const {
    auto const widened = [](uint32_t first, uint32_t second) {
      uint2 const low = widen_e4m3<kDType>(first), high = widen_e4m3<kDType>(second);
      return uint4{low.x, low.y, high.x, high.y};
    };
    unsigned const lane = fresh_lane_index();
    int const offset = Tile::offset(warp * kWarpRows + lane / 4, lane % 4 * 16);
    int const lane_bytes = typename Tile::ByteSwizzle{}(2 * offset);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        char* const first = reinterpret_cast<char*>(
            slice.values + Tile::offset(8 * pass, panel * Tile::kPanelCols));
        auto const [x, y, z, w] = bytes[pass][panel];
        *reinterpret_cast<uint4*>(first + lane_bytes) = widened(x, y);
        *reinterpret_cast<uint4*>(first + (lane_bytes ^ 16)) = widened(z, w);
      }
    }
  }
};

// The addresses of those rows.
class E4m3Rows {
 public:
  FAE_DEVICE explicit E4m3Rows(RowIterator const& rows) : words_(rows.cols()) {
#pragma unroll
    for (int pass = 0; pass < 2; ++pass) {
      rows_[pass] = reinterpret_cast<uint4 const*>(__shfl_sync(
          kWholeWarp, reinterpret_cast<uintptr_t>(rows.located()), 8 * pass + lane_index() / 4));
    }
  }

  // Columns past the head size become zeros.
  template <class Tile>
  FAE_DEVICE void load(int nth, E4m3Slice<Tile>& slice) const {
#pragma unroll
    for (int pass = 0; pass < slice.kPasses; ++pass) {
#pragma unroll
      for (int panel = 0; panel < slice.kPanels; ++panel) {
        int const chunk = 4 * (nth * slice.kPanels + panel) + lane_index() % 4;
        bool const exists = rows_[pass] && 8 * chunk < words_;
        slice.bytes[pass][panel] = exists ? __ldcg(rows_[pass] + chunk) : uint4{};
      }
    }
  }

 private:
  uint4 const* rows_[2];
  int words_;  // of a row, with two channels each
};

}  // namespace fae::sm90::wide
