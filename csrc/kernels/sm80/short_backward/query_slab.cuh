// One warp's part of a step in the backward kernel for short sequences: 16 queries of one head,
// from their loads to the store of dq. It leaves their P and dS in shared memory, for dK and dV.
#pragma once

#include "common/attention/softmax_backward.cuh"
#include "kernels/sm80/short_backward/config.cuh"

namespace fae::sm80 {

template <class Cfg>
class QuerySlab {
  using Config = ShortBackwardConfig<Cfg>;
  using RowTile = typename Config::RowTile;
  static constexpr DType kDType = Cfg::kDType;
  static constexpr int kTileKv = Cfg::kTileKv;
  // S, dP and dQ are computed in parts of this many columns, so that more CTAs fit an SM.
  static constexpr int kScoreCols = min(kTileKv, 32);
  static constexpr int kDqCols = 32;

  using TileBias = BiasOf<Cfg, kScoreCols, RowsAre::queries>;
  using Gradient = SoftmaxGradient<kDType, Cfg::kPath, kScoreCols, TileBias, RowsAre::queries>;
  using Dscores = PackedSlabs<1, kTileKv>;

 public:
  // `index` counts the slabs of the head's queries, and `work` is the tile of keys.
  FAE_DEVICE QuerySlab(BackwardParams const& params, WorkTile const& work, int head, int index,
                       typename Config::SlabTiles tiles)
      : params_(params),
        sequence_(work.sequence),
        mask_(params.window, work.sequence),
        kv_tile_(work.tile),
        head_(head),
        index_(index),
        tiles_(tiles) {}

  // Starts the loads, which finish_loads waits for.
  FAE_DEVICE void load() {
    rows_of(params_.q).load(index_, tiles_.q());
    rows_of(params_.dout).load(index_, tiles_.dout());
    rows_of(params_.out).load(index_, tiles_.out());
    tiles_.bias().template load<32>(params_.bias, sequence_, head_, index_, kv_tile_);
    lse_ = read_rows(params_.lse, -kInfinity);
    dlse_ = params_.dlse ? read_rows(params_.dlse, 0.f) : RowPair{};
    if constexpr (Cfg::kListsTiles) kept_ = kept_by_attn_mask();
  }

  FAE_DEVICE void differentiate() const {
    RowPair const delta = find_delta();
    if (params_.delta) store_delta(delta);
    // Keys that no query sees may hold NaN, so such a tile takes no part in any product.
    bool const sees_keys =
        kept_.any && !mask_.visible_keys(first_row(), kBlock).clamped(keys()).empty();
    Dscores dscores = {};
    if (sees_keys) {
      dscores = differentiate_softmax(RowPairStats(lse_, delta));
    } else {
      tiles_.scores().store(PackedFragment<2 * kTileKv>{}, {});
    }
    add_to_dq(dscores, sees_keys);
  }

 private:
  FAE_DEVICE int first_row() const { return index_ * kBlock; }
  FAE_DEVICE int lane_row(int half) const { return TileCoord{first_row()}.lane_row(half); }
  FAE_DEVICE Range keys() const {
    return {kv_tile_ * kTileKv, min((kv_tile_ + 1) * kTileKv, sequence_.k.len)};
  }

  FAE_DEVICE GlobalTiles<RowTile, 32> rows_of(TensorView const& tensor) const {
    return {tensor, sequence_.batch, sequence_.q, head_};
  }

  // The lane's two values of a tensor that is shaped as the lse.
  template <class T>
  FAE_DEVICE RowPair read_rows(StridedView<T> const& view, float past_the_end) const {
    auto const read = [&](int row) {
      return row < sequence_.q.len ? view(sequence_.batch, head_, sequence_.q.start + row)
                                   : past_the_end;
    };
    return {read(lane_row(0)), read(lane_row(1))};
  }

  FAE_DEVICE Coverage kept_by_attn_mask() const {
    if (keys().empty()) return {};
    Range const rows = {first_row(), min(first_row() + kBlock, sequence_.q.len)};
    return params_.block_mask.exact_coverage(sequence_.batch, head_, rows, keys());
  }

  // sum(dout * out) is the diagonal of dO O'. The tensor cores round it as they round dP, so the
  // two cancel exactly in a row whose out is one key's v.
  FAE_DEVICE RowPair find_delta() const {
    Product<kDType, 1, kBlock> product;
    product.template add<Cfg::kHeadDim>(rows_as<Operand::a>(tiles_.dout()),
                                        rows_as<Operand::b>(tiles_.out()));
    RowPair const sums = diagonal_of(product[0]);
    return {sums[0] - dlse_[0], sums[1] - dlse_[1]};
  }

  // For the lane's two rows. See util/fragment.cuh for which lane holds which value.
  static FAE_DEVICE RowPair diagonal_of(Fragment<kBlock> const& square) {
    int const row = lane_index() / 4;
    int const holder = 4 * row + row / 2;
    return {__shfl_sync(kWholeWarp, row % 2 ? square[1] : square[0], holder),
            __shfl_sync(kWholeWarp, row % 2 ? square[7] : square[6], holder)};
  }

  // For the kernels that find the gradients of the sinks and of the bias.
  FAE_DEVICE void store_delta(RowPair delta) const {
    int const half = lane_index() % 4;
    if (half < 2 && lane_row(half) < sequence_.q.len) {
      params_.delta(sequence_.batch, head_, sequence_.q.start + lane_row(half)) =
          half ? delta[1] : delta[0];
    }
  }

  // Leaves P and dS in shared memory, and returns dS.
  FAE_DEVICE Dscores differentiate_softmax(RowPairStats const& stats) const {
    Dscores all;
#pragma unroll
    for (int col = 0; col < kTileKv; col += kScoreCols) {
      Product<kDType, 1, kScoreCols> scores, dprobs;
      scores.template add<Cfg::kHeadDim>(rows_as<Operand::a>(tiles_.q()),
                                         rows_as<Operand::b>(Config::k(), col));
      dprobs.template add<Cfg::kHeadDim>(rows_as<Operand::a>(tiles_.dout()),
                                         rows_as<Operand::b>(Config::v(), col));
      Gradient const softmax = softmax_at(col, stats.has_large_lse);
      tiles_.scores().store(softmax.probabilities(scores[0], stats.lse), {0, col});
      auto const dscores = softmax.score_gradient(scores[0], dprobs[0], stats.delta);
      tiles_.scores().store(dscores, {0, Config::kDscoresCol + col});
#pragma unroll
      for (int i = 0; i < dscores.kSize; ++i) all.slabs[0].v[col / 4 + i] = dscores.v[i];
    }
    return all;
  }

  // For the tile's keys from `col` on.
  FAE_DEVICE Gradient softmax_at(int col, bool has_large_lse) const {
    TileCoord const coord = {first_row(), keys().begin + col};
    Gradient softmax(params_, has_large_lse);
    softmax.place(mask_, sequence_.batch, head_, coord,
                  mask_.may_hide_before(coord.col + kScoreCols));
    if (!kept_.all) softmax.add_block_mask(sequence_.batch, head_, coord);
    if constexpr (Cfg::kBiasStages > 0) {
      softmax.set_bias(tiles_.bias().template read<kScoreCols, RowsAre::queries>({0, col}));
    } else {
      softmax.set_bias({params_.bias, sequence_, head_, coord});
    }
    return softmax;
  }

  // dQ = dS K. It crosses the buffer of O, so that each lane stores 16 bytes at a time.
  FAE_DEVICE void add_to_dq(Dscores const& dscores, bool sees_keys) const {
    __syncwarp();
#pragma unroll 1
    for (int col = 0; col < params_.dq.cols; col += kDqCols) {
      Product<kDType, 1, kDqCols> dq;
      if (sees_keys) dq.template add<kTileKv>(dscores, cols_as<Operand::b>(Config::k(), col));
      if (__builtin_expect(sequence_.k.len > kTileKv, false)) sum_over_tiles(dq[0], col);
      float const scale = params_.score.scale;
      tiles_.out().store(pack<kDType>(dq[0], {scale, scale}), {0, col});
    }
    __syncwarp();
    if (keys().end == sequence_.k.len) rows_of(params_.dq).store(index_, tiles_.out());
  }

  // With several tiles of keys, the sum so far waits in dq_acc. Only this lane touches its values
  // there, so they need no atomics and no barrier.
  FAE_DEVICE void sum_over_tiles(Fragment<kDqCols>& dq, int col) const {
    Accumulator const& acc = params_.dq_acc;
    float* const blocks =
        acc.slab(head_, acc.first_slab(sequence_.batch, sequence_.q.start) + index_) + col * kBlock;
    if (kv_tile_ > 0) {
      Fragment<kDqCols> earlier;
      load_blocks(earlier, blocks, lane_index());
#pragma unroll
      for (int i = 0; i < dq.kSize; ++i) dq[i] += earlier[i];
    }
    if (keys().end < sequence_.k.len) store_blocks(dq, blocks);
  }

  BackwardParams const& params_;
  Sequence const& sequence_;
  Mask mask_;
  int kv_tile_;
  int head_;
  int index_;
  typename Config::SlabTiles tiles_;
  RowPair lse_, dlse_;
  Coverage kept_ = {true, true};
};

}  // namespace fae::sm80
