// Transposing V once for all the items that read it, rather than for each.
//
// One warp of each block claims strips of V, in the order in which the schedule takes the heads,
// and writes their transposes to a ring of slots in the workspace. Items load their tiles from
// there.
//
//   an item waits until   all strips of its KV head are written
//   a strip waits until   all items are done with the head that had its slot before
//
// Strips and items are both claimed in rising order, by blocks that already run, and there are more
// slots than the schedule merges heads. So no wait is for a block that has yet to start.
#pragma once

#include "common/util/launch.cuh"
#include "kernels/sm90/forward/fp8/config.cuh"
#include "kernels/sm90/forward/fp8/transpose_v.cuh"

namespace fae::sm90 {

template <class Row>
struct Fp8Slots {
  using Block = Fp8Block<Row>;
  static constexpr int kStrips = Block::kStrips;

  InferenceParams const& params;
  typename Block::Maps const& maps;
  typename Block::Shared& shared;

  FAE_DEVICE void write_strips() const {
    for (uint32_t lap = 0;; lap ^= 1) {
      int const index = draw_from(params.value_slots.next_strip, 1);
      if (!start_load(strip_at(index))) return;
      Cursor(shared.raw_ring, lap).wait_full();
      transpose();
      write(strip_at(uniform(index)));
    }
  }

  FAE_DEVICE void load_values() const {
    ValueSlots const& slots = params.value_slots;
    maps.slot_tiles.prefetch_descriptor();
    Cursor ring(shared.v_ring);
    Pairing const pair(params.schedule, shared.peer_has_room, Kv::values);
    for (ItemFollower items(shared.feed); items.next(); items.release_current()) {
      auto const& item = items.current();
      Slot const slot = slot_of(item.work.sequence.batch * params.geometry.k.heads + item.kv_head);
      ValueSlots::Progress& progress = slots.progress[slot.index];
      wait_for_turn(&progress.strips_written, (slot.lap + 1) * slots.tiles_each * kStrips);
      fence_bulk_copies();
      for (int tile = item.kv_tiles.end - 1; tile >= item.kv_tiles.begin; --tile, ring.advance()) {
        fill_stage(maps.slot_tiles, slot.rows(tile), shared.v, ring, pair);
      }
      wait_for_loads(ring);
      count(progress.items_done);
    }
  }

 private:
  struct Strip {
    int nth_head;  // of the whole batch
    int tile;
    int channel;
  };

  struct Slot {
    int index;
    int lap;

    // A row is a channel of one tile.
    FAE_DEVICE TileRows rows(int tile, int first_channel = 0) const {
      return {0, {tile * Row::kHeadDimV, Row::kHeadDimV}, index, first_channel};
    }
  };

  FAE_DEVICE Slot slot_of(int nth_head) const {
    int const lap = div_down(nth_head, params.value_slots.count);
    return {nth_head - lap * params.value_slots.count, lap};
  }

  FAE_DEVICE Strip strip_at(int index) const {
    int const tiles_each = params.value_slots.tiles_each;
    int const nth_tile = div_down(index, kStrips);
    int const nth_head = div_down(nth_tile, tiles_each);
    return {nth_head, nth_tile - nth_head * tiles_each,
            (index - nth_tile * kStrips) * Row::kStripCols};
  }

  // False for a strip past the last.
  FAE_DEVICE bool start_load(Strip strip) const {
    Side const& keys = params.geometry.k;
    int const batch = div_down(strip.nth_head, keys.heads);
    if (batch >= params.geometry.batch) return false;
    int const head = strip.nth_head - batch * keys.heads;
    maps.v_strips.load(shared.strips.raw, Cursor(shared.raw_ring).full(),
                       {batch, {0, keys.rows}, head, strip.tile * Row::kTileKv}, Reuse::EVICT_FIRST,
                       strip.channel / 2);
    return true;
  }

  FAE_DEVICE void transpose() const {
    using Half = Transposer<typename Block::RawStrip, typename Block::VStrip, Row::kTileKv / 2>;
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      Half(half).run(shared.strips.raw, shared.strips.transposed);
    }
    fence_async_proxy();
    __syncwarp();
  }

  FAE_DEVICE void write(Strip strip) const {
    Slot const slot = slot_of(strip.nth_head);
    ValueSlots::Progress& progress = params.value_slots.progress[slot.index];
    wait_for_turn(&progress.items_done, slot.lap * params.value_slots.items_each);
    fence_bulk_copies();
    maps.slot_strips.store(shared.strips.transposed, slot.rows(strip.tile, strip.channel));
    wait_bulk_writes();
    count(progress.strips_written);
  }

  // Until the latest load into each stage has landed. `ring` stands at the oldest.
  static FAE_DEVICE void wait_for_loads(Cursor<Row::kVStages> ring) {
    for (int stage = 0; stage < Row::kVStages; ++stage, ring.advance()) {
      spin_until([&] { return ring.full().try_wait(ring.lap() ^ 1); });
    }
  }

  // Once for the warp, after its finished copies.
  static FAE_DEVICE void count(int& counter) {
    fence_bulk_copies();
    __syncwarp();
    if (lane_index() == 0) end_turn(&counter);
    __syncwarp();
  }
};

template <class Row>
__global__ void clear_counters(ValueSlots const slots) {
  wait_for_earlier_kernels();
  if (threadIdx.x == 0) *slots.next_strip = 0;
  for (int slot = threadIdx.x; slot < slots.count; slot += blockDim.x) slots.progress[slot] = {};
}

template <class Row>
cudaError_t prepare_slots(InferenceParams const& params, typename Fp8Block<Row>::Maps& maps,
                          cudaStream_t stream) {
  ValueSlots const& slots = params.value_slots;
  // As a tensor, with a head for each slot.
  constexpr int kCols = Fp8Block<Row>::VTile::kCols;
  int64_t const slot_words = int64_t(slots.tiles_each) * Row::kHeadDimV * kCols;
  Rows const rows = {slots.tiles, 0, kCols, slot_words, kCols};
  if (cudaError_t const error = maps.v_strips.init(params.v, params.q)) return error;
  if (cudaError_t const error = maps.slot_strips.init(rows, rows)) return error;
  if (cudaError_t const error = maps.slot_tiles.init(rows, rows)) return error;
  if (cudaError_t const error = maps.out.init(params.out, params.q)) return error;
  return launch<clear_counters<Row>>({.threads = 32, .overlap = params.overlap_launches}, stream,
                                     slots);
}

}  // namespace fae::sm90
