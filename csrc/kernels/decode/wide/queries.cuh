// A warp's slice of Q, mostly in registers, and its products with the same channels of the keys.
#pragma once

#include "common/mma_sync/e4m3_operand.cuh"
#include "kernels/decode/narrow_query.cuh"
#include "kernels/decode/wide/config.cuh"

namespace fae::decode::wide {

// The format of the MMAs' operands. As in the decode kernel, an e4m3 cache is widened to fp16.
template <class Cfg>
inline constexpr DType kMmaDType = WideConfig<Cfg>::kE4m3 ? DType::fp16 : Cfg::kDType;

// A tile of K or V as an MMA's B operand.
template <class Cfg, DepthAlong kDepthAlong, class Tile>
FAE_DEVICE auto operand(Tile tile) {
  if constexpr (WideConfig<Cfg>::kE4m3) {
    return E4m3Operand<kDepthAlong, Tile>{tile};
  } else {
    return SharedOperand<Operand::b, kDepthAlong, Tile>{tile, 0};
  }
}

// The panels of a tile from a slice's first channel on.
template <class Cfg, class Tile>
FAE_DEVICE Tile slice_of(Tile tile, int slice) {
  static_assert(Tile::kCols / Cfg::kSlices % Tile::kPanelCols == 0);
  return {tile.address + slice * (Tile::kBytes / Cfg::kSlices)};
}

// An operand without its first `skipped` channels.
template <class Source>
struct FromDepth {
  Source const& source;
  int skipped;

  FAE_DEVICE OperandBlock block(int index, int depth) const {
    return source.block(index, skipped + depth);
  }
};

template <class Cfg>
class QuerySlice {
  using Config = WideConfig<Cfg>;
  using Scores = Product<kMmaDType<Cfg>, 1, Config::kKeys>;
  static constexpr int kLatentCols = Config::kLatentCols;
  static constexpr int kRopeCols = Config::kRopeCols;
  static constexpr int kRegisterCols = kLatentCols + kRopeCols - Cfg::kSmemQBlocks * kBlock;

 public:
  // Starts to load one of the lane's two rows. Q is read once, so it goes straight to registers.
  FAE_DEVICE void load(InferenceParams const& params, int slice, int half, int batch, int row,
                       int head) {
    bool const is_mla = shares_rows(params);
    uint16_t const* const q = params.q.at(batch, row, head);
    int const latent_col = slice * kLatentCols;
    int const rope_col = (is_mla ? 0 : kMaxHeadDim) + slice * kRopeCols;
    load_blocks<0, kLatentCols>((is_mla ? params.qv.at(batch, row, head) : q) + latent_col,
                                (is_mla ? params.qv.cols : params.q.cols) - latent_col, half);
    load_blocks<kLatentCols, kRopeCols>(q + rope_col, params.q.cols - rope_col, half);
  }

  // Converts Q if the MMAs need another format, and moves its last blocks to shared memory. This is
  // the first use of Q, and so waits for the load.
  FAE_DEVICE void prepare() {
    if constexpr (kMmaDType<Cfg> != Cfg::kDType) {
      descales_ = {narrow_query(q_.slabs[0], 0), narrow_query(q_.slabs[0], 1)};
    }
#pragma unroll
    for (int depth = kRegisterCols; depth < kLatentCols + kRopeCols; depth += kBlock) {
      in_shared_memory(depth) = q_.block(0, depth);
    }
  }

  // This slice's terms of the scores of a buffer's keys. Each MMA waits for the one before it in
  // the same accumulator, so there are two.
  FAE_DEVICE Fragment<Config::kKeys> times_keys(int buffer, int slice, float latent_descale,
                                                float rope_descale) const {
    auto const latent =
        operand<Cfg, DepthAlong::cols>(slice_of<Cfg>(Config::latent(buffer), slice));
    auto const rope = operand<Cfg, DepthAlong::cols>(Config::rope(buffer));
    Scores first, second;
    second.template add<kRopeCols>(FromDepth{*this, kLatentCols},
                                   FromDepth{rope, slice * kRopeCols});
#pragma unroll
    for (int depth = 0; depth < kLatentCols; depth += kBlock) {
      // In e4m3 the rotary channels have a descale of their own, and so keep `second` to
      // themselves.
      Scores& sums = Config::kE4m3 || depth / kBlock % 2 == 0 ? first : second;
      sums.template add<kBlock>(FromDepth{*this, depth}, FromDepth{latent, depth});
    }
    Fragment<Config::kKeys> scores;
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      scores[i] = Config::kE4m3 ? fmaf(first[0][i], latent_descale, second[0][i] * rope_descale) *
                                      descales_[half_of(i)]
                                : first[0][i] + second[0][i];
    }
    return scores;
  }

  // As an MMA's A operand.
  FAE_DEVICE OperandBlock block(int, int depth) const {
    return depth < kRegisterCols ? q_.block(0, depth) : in_shared_memory(depth);
  }

 private:
  static FAE_DEVICE OperandBlock& in_shared_memory(int depth) {
    return Config::shared().last_q[(depth - kRegisterCols) / kBlock][threadIdx.x];
  }

  // Channels from `cols` on are zeros. Against an e4m3 cache the channels take the order of
  // mma_sync/e4m3_operand.cuh.
  template <int kFirst, int kCols>
  FAE_DEVICE void load_blocks(uint16_t const* from, int cols, int half) {
    int const lane_col = lane_index() % 4 * (Config::kE4m3 ? 4 : 2);
    auto const pair = [&](int col) {
      return col < cols - lane_col ? *reinterpret_cast<uint32_t const*>(from + lane_col + col) : 0;
    };
#pragma unroll
    for (int col = 0; col < kCols; col += kBlock) {
      uint32_t* const words = q_.slabs[0].v + (kFirst + col) / 4 + half;
      words[0] = pair(col);
      words[2] = pair(col + (Config::kE4m3 ? 2 : 8));
    }
  }

  PackedSlabs<1, kLatentCols + kRopeCols> q_;
  RowPair descales_ = {1.f, 1.f};
};

}  // namespace fae::decode::wide
