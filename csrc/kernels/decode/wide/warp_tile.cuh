// One warp's part of a wide work tile: a slab of 16 query rows, and a slice of their channels.
//
// The warps of a slab add up their terms of the scores through shared memory, all in the same
// order. So each gets the same bits, repeats the same softmax, and applies P to its slice of V.
#pragma once

#include <cstddef>

#include "common/attention/cache_mask_flags.cuh"
#include "common/attention/dropout.cuh"
#include "common/attention/score_mod.cuh"
#include "common/attention/split_rows.cuh"
#include "common/attention/v_descale.cuh"
#include "kernels/decode/wide/epilogue.cuh"
#include "kernels/decode/wide/queries.cuh"

namespace fae::decode::wide {

template <class Cfg>
class WarpTile {
  using Config = WideConfig<Cfg>;
  static constexpr DType kDType = kMmaDType<Cfg>;
  static constexpr int kKeys = Config::kKeys;
  static constexpr bool kTakesDropout = Cfg::kPass != Pass::decode && !Config::kE4m3;
  using Scores = Fragment<kKeys>;
  using TileBias = BiasOf<Cfg, kKeys, RowsAre::queries>;

 public:
  using Segments = CombinedSegments<Config::kLatentCols>;

  // Starts to load Q, and describes the slab's rows in shared memory. A barrier must follow.
  FAE_DEVICE WarpTile(InferenceParams const& params, Work const& work)
      : params_(params), warp_(warp_index()) {
    auto const [batch, queries, keys] = work.packed.sequence;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto const [token, head] = work.query(TileCoord{first_row(), 0}.lane_row(half));
      q_.load(params, slice(), half, batch, queries.start + token, head);
    }
    if (slice() == 0) describe_rows(work);
    q_.prepare();
  }

  // Reads the tile's descales. Call this before waiting for the tile, which hides their latency.
  FAE_DEVICE void read_descales(TileStep const& step, bool is_first) {
    auto const update = [&](float& value, Descale const& descale) {
      if (!is_first && descale.blocks == kMaxRows) return;
      value = descale.at(sequence().batch, work().kv_head, step.tile * kKeys, params_.error_word);
    };
    if constexpr (Config::kE4m3) {
      update(k_descale_, params_.k_descale);
      update(v_descale_, params_.v_descale);
      if (shares_rows(params_)) update(latent_descale_, params_.latent_descale);
    }
  }

  // The same for all warps of a slab.
  FAE_DEVICE bool sees(TileStep const& step) const {
    return step.is_seen_by(first_row() >= Cfg::kTileQ / 2) && tiles().visible.contains(step.tile);
  }

  FAE_DEVICE void write_partial_scores(int buffer) const {
    float const latent_descale = shares_rows(params_) ? latent_descale_ : k_descale_;
    store_blocks(q_.times_keys(buffer, slice(), latent_descale, k_descale_),
                 Config::shared().partial_scores[warp_]);
  }

  // The rest of a step, after all warps of the slab have written their partial scores.
  FAE_DEVICE void attend(TileStep const& step, int buffer) {
    // Masks, biases and dropout read the row of `coord` as a token. Heads are not interleaved then.
    TileCoord const coord = {work().packed.rows.begin + first_row(), step.tile * kKeys};
    Scores scores = summed_scores();
    ScoreLayout<kKeys> const layout = {queries(), tiles().full_tiles, coord.col,
                                       bool(params_.cache_masks), row_masks()};
    TileBias const bias(params_.bias, sequence(), work().packed.kv_head, coord);
    ScoreMod<Path::general, ScoreLayout<kKeys>, TileBias>(params_.score, layout, bias)
        .apply(scores);
    if (params_.indices) hide_unlisted(scores, buffer, layout.seen);
    if (Cfg::kListsTiles && step.is_partial) {
      MaskFlags<kKeys, RowsAre::queries>::of(params_.block_mask, sequence().batch,
                                             work().packed.kv_head, coord)
          .fill_others(scores, -kInfinity);
      layout.seen[0] = layout.seen[1] = 0;  // keys that are not counted set no limit
    }
    scores = softmax_step(scores, layout.seen);
    if constexpr (Config::kE4m3) v_scale_.update(v_descale_, layout.seen, scores, out_[0]);
    PackedSlabs<1, kKeys> probs = {pack<kDType>(scores)};
    if (kTakesDropout && __builtin_expect(params_.dropout.threshold != 0, false)) {
      Dropout const dropout(params_.dropout, sequence().batch, work().packed.kv_head);
      dropout.kept<kKeys, RowsAre::queries>(coord).zero_others(probs.slabs[0]);
    }
    auto const values = slice_of<Cfg>(Config::values(params_, buffer), slice());
    out_.template add<kKeys>(probs, operand<Cfg, DepthAlong::rows>(values));
  }

  // After each segment of keys but the last.
  FAE_DEVICE void end_segment(Segments& segments, bool is_first) {
    add_to(segments, is_first);
    softmax_ = {};
    v_scale_ = {};
    out_[0].clear();
  }

  // Writes out and lse, or the partial result of a split. `partial` is as in RowSlice, or
  // SplitRows::kWhole.
  FAE_DEVICE void store(Segments& segments, bool has_segments, int partial) {
    RowStates rows = states();
    bool const combines = has_segments || (Cfg::kPass == Pass::forward_cache &&
                                           SplitRows::combines_lone_segment(params_, partial));
    if (__builtin_expect(combines, false)) {
      rows = add_to(segments, !has_segments);
      out_[0] = segments.out();
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int const row = TileCoord{first_row(), 0}.lane_row(half);
      if (row >= work().packed.rows.size()) continue;
      RowSlice<Cfg> own = {out_[0], half, row, slice(), rows.states[half], rows.factor[half]};
      partial == SplitRows::kWhole ? own.store_result(params_, work())
                                   : own.store_partial(params_, work(), partial);
    }
  }

 private:
  FAE_DEVICE int slice() const { return unsigned(warp_) % Config::kSlices; }
  FAE_DEVICE int first_row() const { return floor_div(warp_, Config::kSlices) * kBlock; }
  FAE_DEVICE Sequence const& sequence() const { return work().packed.sequence; }
  static FAE_DEVICE Work const& work() { return Config::shared().work; }
  FAE_DEVICE TileRanges& tiles() const {
    return Config::shared().tiles[floor_div(first_row(), kBlock)];
  }
  FAE_DEVICE PackedQueries& queries() const {
    return Config::shared().queries[floor_div(first_row(), 2) + lane_index() / 4];
  }

  FAE_DEVICE RowStates states() const {
    return RowStates::of(softmax_, params_, Config::kE4m3 ? v_scale_.value() : RowPair{1.f, 1.f});
  }

  // Returns the states over all segments so far.
  FAE_DEVICE RowStates add_to(Segments& segments, bool is_first) const {
    RowStates const total = segments.add_states(states(), params_.score, is_first);
    segments.add_out(out_[0], params_.score, is_first);
    return total;
  }

  // ScoreLayout expects 16 RowMasks for each warp. Here the warps of a slab share theirs.
  FAE_DEVICE uint32_t row_masks() const {
    return dynamic_shared_memory() + offsetof(typename Config::Shared, row_masks) +
           (first_row() - warp_ * kBlock) * int(sizeof(RowMask));
  }

  // Lanes 0 and 1 of a quad take its two rows.
  FAE_DEVICE void describe_rows(Work const& work) const {
    CacheMask const mask(params_.cache_masks, params_.window, work.packed.sequence);
    if (int const half = lane_index() % 4; half < 2) {
      auto const [token, head] = work.query(TileCoord{first_row(), 0}.lane_row(half));
      queries().keys[half] = mask.keys_of(token);
      queries().positions[half] = mask.position(token);
      queries().slopes[half] = alibi_slope_of(params_.score, work.packed.sequence.batch, head);
    }
    Range const tokens = work.tokens(first_row(), kBlock);
    TileRanges const seen = key_tiles_by_warp(mask, tokens.begin, tokens.size(), kKeys);
    if (lane_index() == 0) tiles() = first_row() < work.packed.rows.size() ? seen : TileRanges{};
    if (__builtin_expect(mask.is_given(), false)) {
      int const row = first_row() + lane_index() % kBlock;
      Config::shared().row_masks[row].load(mask, work.query(row).token, lane_index() / kBlock);
    }
  }

  // Returns P. This first tries the speculative softmax, which keeps the row max.
  FAE_DEVICE Scores softmax_step(Scores scores, int const (&seen)[2]) {
    if (softmax_.has_limits()) {
      Scores probs = scores;
      RowPair const sums = softmax_.try_without_max(probs, params_.score);
      if (__all_sync(kWholeWarp, softmax_.in_range(sums))) {
        softmax_.accept(sums);
        return probs;
      }
    }
    RowPair const slopes = softmax_.template limit_slopes<kKeys>(seen[0], seen[1]);
    rescale(out_[0], softmax_.update(scores, params_.score, slopes));
    return scores;
  }

  FAE_DEVICE Scores summed_scores() const {
    auto const* const parts = Config::shared().partial_scores + (warp_ - slice());
    Scores scores;
    load_blocks(scores, parts[0], lane_index());
#pragma unroll
    for (int nth = 1; nth < Config::kSlices; ++nth) {
      Scores part;
      load_blocks(part, parts[nth], lane_index());
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i) scores[i] += part[i];
    }
    return scores;
  }

  // Hides the keys for which a sparse list has kNoSlot. Such a call has no other mask.
  static FAE_DEVICE void hide_unlisted(Scores& scores, int buffer, int (&seen)[2]) {
    uint32_t const listed = __ballot_sync(
        kWholeWarp, lane_index() < kKeys && Config::shared().is_listed[buffer][lane_index()]);
    seen[0] = seen[1] = count_ones(listed);
    if (seen[0] == kKeys) return;
    uint32_t const own = listed >> TileCoord{}.lane_col();
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      if (!(own & 1u << col_of(i))) scores[i] = -kInfinity;
    }
  }

  InferenceParams const& params_;
  int warp_;
  QuerySlice<Cfg> q_;
  Softmax<kDType> softmax_;
  Product<kDType, 1, Config::kLatentCols> out_;

  // Only for e4m3.
  float k_descale_ = 1.f;
  float v_descale_ = 1.f;
  float latent_descale_ = 1.f;
  VScale v_scale_;
};

}  // namespace fae::decode::wide
