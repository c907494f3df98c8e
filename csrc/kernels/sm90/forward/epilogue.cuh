// What a consumer of the sm90 forward kernel does at the end of a segment of keys, and of a work
// tile. Both classes have:
//
//   segment_begin()  the lowest KV tile in the segment of a given one
//   between_steps()  returns whether the next step restarts the softmax, as that of a work tile
//   does finalize()       then ends the softmax so far, while the next QK runs; returns factors for
//   O store()          and takes O, once its last PV is done
#pragma once

#include "common/attention/promoted_rows.cuh"
#include "common/attention/split_rows.cuh"
#include "kernels/sm90/forward/mma.cuh"

namespace fae::sm90 {

// A consumer warp's side of the `out` pipeline.
template <class Cfg>
class OutWriter {
  using Config = ForwardConfig<Cfg>;

 public:
  FAE_DEVICE OutWriter(typename Config::SharedStorage& shared, unsigned warp)
      : shared_(shared),
        warp_(warp),
        pipeline_(shared.out_pipeline[consumer()], /*phase=*/consumer() >= Config::kOutTiles) {}

  FAE_DEVICE unsigned warp() const { return warp_; }
  FAE_DEVICE void wait_empty() const { pipeline_.wait_empty(); }
  FAE_DEVICE void write(Fragment<Cfg::kHeadDimV> const& out, RowPair factor) const {
    shared_.out[consumer() % Config::kOutTiles].write(
        pack<Cfg::kDType>(out, factor), warp_ % kWarpgroupWarps * 16, 0, fresh_lane_index());
  }
  FAE_DEVICE void publish() { pipeline_.publish(); }

 private:
  FAE_DEVICE int consumer() const { return floor_div(warp_, kWarpgroupWarps); }

  typename Config::SharedStorage& shared_;
  unsigned const warp_;
  PipelineState<1> pipeline_;
};

// Without split-KV, one softmax runs through the work tile, and the end of a segment only promotes
// the sums (attention/promotion.cuh).
template <class Cfg>
class PromotingEpilogue {
  using Config = ForwardConfig<Cfg>;
  using WorkTiles = WorkConsumer<typename Config::WorkInfo>;
  using RowSoftmax = Softmax<Cfg::kDType>;
  static constexpr unsigned kSegment = kSegmentTiles<Cfg::kTileKv>;

 public:
  using LocalMemory = PromotedRows<Cfg::kDType, Cfg::kHeadDimV>;

  FAE_DEVICE PromotingEpilogue(ForwardParams const& params, typename Config::SharedStorage& shared,
                               unsigned warp, LocalMemory& promoted)
      : params_(params), promoted_(promoted), out_(shared, warp) {}

  FAE_DEVICE int segment_begin(int tile) const { return tile / kSegment * kSegment; }

  // The latest tile's PV is still to come, so it joins the next segment. O is only read, because
  // ptxas serialises all MMAs if O is written here.
  FAE_DEVICE bool between_steps(int tile, bool ends_work_tile, ForwardMma<Cfg>& mma,
                                RowSoftmax& softmax) {
    bool const ends_segment = (tile % kSegment == 0) & (tile > 0);
    if (__builtin_expect(has_promoted_ | ends_segment, false)) {
      if (ends_segment) {
        promoted_.promote(softmax, mma.out_or_zero(), params_.score, !has_promoted_);
        mma.reset_out();
        has_promoted_ = true;
      }
      if (ends_work_tile) promoted_.return_sums(softmax, params_.score);
    }
    return ends_work_tile;
  }

  FAE_DEVICE RowPair finalize(WorkTiles const& work_tiles, RowSoftmax& softmax, bool) const {
    WarpRows const rows = work_tiles.previous().rows_of(out_.warp());
    if constexpr (Cfg::kBiasStages > 0)
      BiasOf<Cfg, Cfg::kTileKv, RowsAre::queries>::clear_hidden_rows(softmax);
    return softmax.finalize(params_, rows.work, rows.first_row);
  }

  FAE_DEVICE void store(WorkTiles const& work_tiles, ForwardMma<Cfg> const& mma, RowPair factor,
                        bool) {
    out_.wait_empty();
    if (__builtin_expect(has_promoted_, false)) {
      out_.write(promoted_.plus(mma.out_or_zero()), factor);
      has_promoted_ = false;
    } else if (Cfg::kListsTiles && __builtin_expect(mma.out_or_zero().is_zero, false)) {
      out_.write({}, factor);  // the consumer has skipped every step
    } else {
      out_.write(mma.out, factor);
    }
    out_.publish();
    work_tiles.release_previous();
  }

 private:
  ForwardParams const& params_;
  LocalMemory& promoted_;
  OutWriter<Cfg> out_;
  int has_promoted_ = false;  // in this work tile
};

// In a prefill kernel each segment has a softmax of its own, and the work tile may be a split
// (attention/split_rows.cuh).
template <class Cfg>
class SplitEpilogue {
  using Config = ForwardConfig<Cfg>;
  using WorkTiles = WorkConsumer<typename Config::WorkInfo>;
  using RowSoftmax = Softmax<kMmaDType<Cfg>>;

 public:
  using LocalMemory = CombinedSegments<Cfg::kHeadDimV>;

  FAE_DEVICE SplitEpilogue(InferenceParams const& params, typename Config::SharedStorage& shared,
                           unsigned warp, LocalMemory& segments)
      : params_(params), segments_(segments), out_(shared, warp) {}

  FAE_DEVICE int segment_begin(int tile) const {
    return KeySegments(Cfg::kTileKv, params_.split_kv.is_batch_invariant).begin_at(tile);
  }

  FAE_DEVICE bool between_steps(int tile, bool ends_work_tile, ForwardMma<Cfg>&,
                                RowSoftmax&) const {
    return ends_work_tile | (segment_begin(tile) == tile);
  }

  FAE_DEVICE RowPair finalize(WorkTiles const& work_tiles, RowSoftmax const& softmax,
                              bool ends_work_tile) const {
    auto const& item = ends_work_tile ? work_tiles.previous() : work_tiles.current();
    float const v_descale = kWidensKv<Cfg> ? item.v_descale : 1.f;
    RowStates states = RowStates::of(softmax, params_, {v_descale, v_descale});
    if (item.is_empty_split) states.states[0].sum = states.states[1].sum = 0.f;
    if (__builtin_expect(combines(item.partial, ends_work_tile), false)) {
      states = segments_.add_states(states, params_.score, !has_segments_);
      if (!ends_work_tile) return {};
    }
    WarpRows const rows = item.rows_of(out_.warp());
    return SplitRows(params_, rows.work, rows.first_row, uniform(item.partial))
        .store_states(states);
  }

  FAE_DEVICE void store(WorkTiles const& work_tiles, ForwardMma<Cfg> const& mma, RowPair factor,
                        bool ends_work_tile) {
    auto const& item = work_tiles.previous();  // read only if the work tile ends
    int const partial = ends_work_tile ? uniform(item.partial) : 0;
    auto const store_out = [&](auto const& values) {
      out_.wait_empty();
      if (__builtin_expect(partial == SplitRows::kWhole, true)) {
        out_.write(values(), factor);
      } else {
        WarpRows const rows = item.rows_of(out_.warp());
        SplitRows(params_, rows.work, rows.first_row, partial).store_partial(values(), factor);
      }
      out_.publish();
      work_tiles.release_previous();
    };
    if (__builtin_expect(combines(partial, ends_work_tile), false)) {
      segments_.add_out(mma.out, params_.score, !has_segments_);
      has_segments_ = !ends_work_tile;
      if (ends_work_tile) store_out([&] { return segments_.out(); });
    } else {
      store_out([&] { return mma.out; });
    }
  }

 private:
  FAE_DEVICE bool combines(int partial, bool ends_work_tile) const {
    return uniform(has_segments_ | !ends_work_tile |
                   SplitRows::combines_lone_segment(params_, partial));
  }

  InferenceParams const& params_;
  LocalMemory& segments_;
  OutWriter<Cfg> out_;
  int has_segments_ = false;  // earlier ones, of this work tile
};

template <class Cfg>
using EpilogueOf = std::conditional_t<kIsPrefill<Cfg>, SplitEpilogue<Cfg>, PromotingEpilogue<Cfg>>;

}  // namespace fae::sm90
