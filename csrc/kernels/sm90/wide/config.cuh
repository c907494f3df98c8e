// The tile types, tensor maps and shared storage of the wide kernel. kernel.cuh draws how the warps
// use them.
#pragma once

#include "common/pipeline/paged_kv.cuh"
#include "common/pipeline/work_pipeline.cuh"
#include "kernels/sm90/wide/mailbox.cuh"
#include "kernels/sm90/wide/work_tile.cuh"

namespace fae::sm90::wide {

inline constexpr int kThreads = 3 * kWarpgroupThreads;

// Q, K, V and O are cut into slices of 128 columns. Each slice of K and V has a pipeline of its
// own, so that it is loaded again as soon as its last MMA is done.
inline constexpr int kSlices = 4;
inline constexpr int kSliceCols = kMaxHeadDim / kSlices;
inline constexpr int kConsumerSlices = kSlices / 2;  // of V and O

using Slice = Tile<kKeys, kSliceCols>;
using RopeSlice = Tile<kKeys, kMaxRopeDim>;  // MLA's rotary channels
static_assert(kRows == kKeys, "these types serve Q too");

// The pipeline of one slice of K or V. Only one of the consumers releases it.
template <int kStages>
struct KvPipeline : Pipeline<kStages> {
  Barrier peer_empty[kStages];  // see KvMulticast

  FAE_DEVICE void init(int producers) {
    Pipeline<kStages>::init(producers, kWarpgroupWarps);
    for (Barrier& barrier : peer_empty) barrier.init(1);
  }
};

// In MLA a score is qv.v + q.k, where q and k have only the rotary channels.
template <class Cfg>
struct Config {
  static constexpr bool kIsMla = Cfg::kHeadDim == kMaxRopeDim;
  static constexpr bool kWidensKv = Cfg::kFp8Inputs == Fp8Inputs::kv;
  static constexpr int kStages = Cfg::kStages;
  static_assert(Cfg::kTileQ == kRows && Cfg::kTileKv == kKeys && Cfg::kHeadDimV == kMaxHeadDim);
  static_assert(!kIsMla || kStages > 1, "the next tile's QK precedes half of this tile's PV");
  static_assert(kIsMla || !kWidensKv);

  // The kernel starts with 168 registers for each thread.
  static constexpr int kPvRegisters = kWidensKv ? 176 : 184;
  static constexpr int kQkRegisters = kWidensKv ? 224 : 232;
  static constexpr int kProducerRegisters = 3 * 168 - kQkRegisters - kPvRegisters;

  using KSlice = std::conditional_t<kIsMla, RopeSlice, Slice>;
  static constexpr int kKSlices = Cfg::kHeadDim / KSlice::kCols;

  struct Maps {
    TileMap<KSlice> k;
    TileMap<Slice> v;
    int box_rows;

    cudaError_t init(InferenceParams const& params) {
      bool const has_leftpad = bool(params.first_slot);
      box_rows = kWidensKv ? 0 : cache_box_rows(params.v, params.v_pages, has_leftpad, kKeys);
      bool const read_once = params.schedule.reads_kv_once;
      if (cudaError_t const error = init_for_boxes(k, params.k, box_rows, read_once)) return error;
      return init_for_boxes(v, params.v, box_rows, read_once);
    }

    // Whether K and V are copied without TMA, which their pages or their format do not suit.
    FAE_DEVICE bool go_by_rows() const { return box_rows == 0; }
  };

  struct NoQv {};

  struct SharedStorage {
    KSlice q[kKSlices];
    KSlice k[kKSlices][kStages];
    Slice v[kSlices][kStages];
    [[no_unique_address]] std::conditional_t<kIsMla, Slice[kSlices], NoQv> qv;
    Mailbox mailboxes[kWarpgroupWarps];
    StoreStage<4> store_stages[kWarpgroupWarps];  // of the PV consumer
    Pipeline<1> q_pipeline;
    KvPipeline<kStages> k_pipelines[kKSlices];
    KvPipeline<kStages> v_pipelines[kSlices];
    ClusterFetch cluster_fetch;
    WorkPipeline<WorkInfo> work_pipeline;

    // With cp.async, each thread of the producer arrives for its own copies.
    FAE_DEVICE void init(bool go_by_rows) {
      int const kv_writers = kWidensKv ? kWarpgroupWarps : go_by_rows ? kWarpgroupThreads : 1;
      q_pipeline.init(kWarpgroupThreads, kWarpgroupWarps);
      for (auto& pipeline : k_pipelines) pipeline.init(kv_writers);
      for (auto& pipeline : v_pipelines) pipeline.init(kv_writers);
      cluster_fetch.init();
      work_pipeline.init(kThreads / 32);
    }
  };
};

}  // namespace fae::sm90::wide
