// The wide kernel's loads of K and V, by cp.async.
//
// The keys are looked up in rounds of several tiles: each thread finds the rows of one key, and
// leaves their addresses in shared memory. A step then only reads an address and copies. So pages
// of any size, and the lists of sparse attention, all cost the same, and little.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "common/attention/paged_rows.cuh"
#include "kernels/decode/wide/config.cuh"

namespace fae::decode::wide {

template <class Cfg, class Steps>
class Loads {
  using Config = WideConfig<Cfg>;
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kThreadsPerKey = Config::kThreads / kKeys;
  static constexpr int kNoKey = -1;

 public:
  static constexpr int kRoundSteps = Config::kThreads / kKeys;
  static_assert(kRoundSteps >= Config::kBuffers, "the first round must fill the pipeline");

  // Starts to read the pages of the first round.
  FAE_DEVICE Loads(InferenceParams const& params, Work const& work, Steps const& steps)
      : params_(params), steps_(steps) {
    read_pages(work, 0);
  }

  // How many tiles are in flight.
  FAE_DEVICE int depth() const { return shares_rows(params_) ? Config::kBuffers - 1 : 1; }

  // Looks up the round that starts at `step`, and starts to read the pages of the next. Barriers
  // must part this from the calls of `load` before and after it.
  FAE_DEVICE void look_up(Work const& work, int step) {
    CacheRows const k = k_rows(work), v = v_rows(work);
    CacheRows::Spot spot = k.spot_of(key_);
    if (params_.indices) spot.is_seen = k_page_ != kNoSlot;
    Config::shared().key_rows[threadIdx.x] = {k.locate(spot, k_page_), v.locate(spot, v_page_)};
    read_pages(work, step + kRoundSteps);
  }

  // Starts the copies of a step's tile, if there is such a step, as one group.
  FAE_DEVICE void load(int step) const {
    if (step < steps_.count()) copy_tile(step);
    cute::cp_async_fence();
  }

  // Waits for this thread's copies of the earliest tile in flight.
  FAE_DEVICE void wait() const {
    shares_rows(params_) ? cute::cp_async_wait<Config::kBuffers - 2>() : cute::cp_async_wait<0>();
  }

 private:
  // The part of each tile that this thread copies.
  static FAE_DEVICE int own_key() { return threadIdx.x / kThreadsPerKey; }
  static FAE_DEVICE int own_col() { return threadIdx.x % kThreadsPerKey * kChunkCols; }

  FAE_DEVICE CacheRows k_rows(Work const& work) const {
    return {params_.k,    params_.k_pages, params_.error_word, work.packed.sequence,
            work.kv_head, work.keys};
  }
  FAE_DEVICE CacheRows v_rows(Work const& work) const {
    return {params_.v,    params_.v_pages, params_.error_word, work.packed.sequence,
            work.kv_head, work.keys};
  }

  FAE_DEVICE void read_pages(Work const& work, int first_step) {
    int const step = first_step + threadIdx.x / kKeys;
    key_ = step < steps_.count() ? steps_.at(step).tile * kKeys + int(threadIdx.x % kKeys) : kNoKey;
    if (params_.indices) {
      int const token = work.packed.sequence.batch;
      k_page_ = v_page_ =
          work.keys.contains(key_) ? params_.indices(token, work.kv_head, key_) : kNoSlot;
    } else {
      k_page_ = k_rows(work).page_of(key_);
      v_page_ = v_rows(work).page_of(key_);
    }
  }

  FAE_DEVICE void copy_tile(int step) const {
    int const buffer = Config::buffer_of(params_, step);
    KeyRows const rows =
        Config::shared().key_rows[unsigned(step) % kRoundSteps * kKeys + own_key()];
    bool const exists = rows.v != nullptr;
    if (params_.indices && own_col() == 0) Config::shared().is_listed[buffer][own_key()] = exists;
    int const k_cols = exists ? params_.k.cols : 0;
    copy_row(rows.v, exists ? params_.v.cols : 0, Config::values(params_, buffer));
    int rope_col = 0;
    if (!shares_rows(params_)) {
      copy_row(rows.k, k_cols, Config::latent(buffer));
      rope_col = Config::LatentTile::kCols;
    }
    copy_row(rows.k + rope_col, k_cols - rope_col, Config::rope(buffer));
  }

  // Copies this thread's chunks of a row. Those from `cols` on become zeros.
  template <class Tile>
  static FAE_DEVICE void copy_row(uint16_t const* row, int cols, Tile tile) {
    constexpr int kColsAtOnce = kThreadsPerKey * kChunkCols;
    if (kColsAtOnce > Tile::kCols && own_col() >= Tile::kCols) return;
    tile.address += own_col() / Tile::kPanelCols * Tile::kRows * Tile::kRowBytes;
    auto const cursor = tile.cursor(own_key(), own_col() % Tile::kPanelCols);
#pragma unroll
    for (int col = 0; col < Tile::kCols; col += kColsAtOnce) {
      uint32_t const to = cute::cast_smem_ptr_to_uint(&cursor.template ahead<uint4>(0, col));
      bool const exists = col < cols - own_col();
      if constexpr (Cfg::kPass == Pass::decode) {
        cp_async_or_zero(to, row + own_col() + col, exists, evict_first_policy());
      } else {
        cp_async_or_zero(to, row + own_col() + col, exists);
      }
    }
  }

  InferenceParams const& params_;
  Steps steps_;
  // This thread's key of the next round, and its pages.
  int key_;
  int k_page_, v_page_;
};

}  // namespace fae::decode::wide
