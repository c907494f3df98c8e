// The kernel of fae_write_kv: copies packed keys and values to the cache slots that the caller has
// chosen, and quantises them for an FP8 cache.
//
// A thread takes the same 16 bytes of one head in k and in v. It loads both along with the slot, so
// that it waits for memory only once.
#include "common/attention/rotary.cuh"
#include "common/params/auxiliary.h"
#include "common/ptx/sync.cuh"
#include "common/util/launch.cuh"

namespace fae {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kSkippedToken = -1;  // as a slot

// The same columns of one head of k and of v. The one with the smaller head size may lack them.
struct Chunk {
  int token, head, col;
};

FAE_PORTABLE int chunks_per_head(WriteParams const& p) {
  return max(p.k.from.cols, p.v.from.cols) / Channels::kCount;
}

FAE_PORTABLE uint64_t all_chunks(WriteParams const& p) {
  return uint64_t(p.tokens) * p.heads * chunks_per_head(p);
}

FAE_DEVICE Chunk chunk_at(WriteParams const& p, uint64_t index) {
  uint64_t const row = index / unsigned(chunks_per_head(p));
  uint64_t const token = row / unsigned(p.heads);
  return {int(token), int(row - token * p.heads),
          int(index - row * chunks_per_head(p)) * Channels::kCount};
}

FAE_DEVICE int64_t slot_of(WriteParams const& p, int token) {
  int64_t const at = token * p.slots_stride;
  return p.slots_are_int64 ? static_cast<int64_t const*>(p.slots)[at]
                           : static_cast<int32_t const*>(p.slots)[at];
}

FAE_DEVICE uint4 load(SlotTransfer const& tensor, Chunk chunk) {
  if (chunk.col >= tensor.from.cols) return {};
  return *reinterpret_cast<uint4 const*>(tensor.from.at(0, chunk.token, chunk.head) + chunk.col);
}

FAE_DEVICE void store(WriteParams const& p, SlotTransfer const& tensor, Chunk chunk, Place place,
                      uint4 bits) {
  if (chunk.col >= tensor.from.cols) return;
  uint16_t* const to = tensor.to.at(place.nth_page, place.row, chunk.head);
  if (!p.quantizes) {
    *reinterpret_cast<uint4*>(to + chunk.col) = bits;
    return;
  }
  Channels const channels = p.dtype == DType::fp16 ? Channels::from<DType::fp16>(bits)
                                                   : Channels::from<DType::bf16>(bits);
  float const descale = tensor.descale ? tensor.descale(chunk.head) : 1.f;
  *reinterpret_cast<uint2*>(to + chunk.col / 2) = channels.quantized(descale);
}

__global__ void __launch_bounds__(kThreads) write_kv(__grid_constant__ WriteParams const p) {
  pdl_wait_and_launch_dependents();
  uint64_t const index = uint64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (index >= all_chunks(p)) return;
  Chunk const chunk = chunk_at(p, index);
  uint4 const key = load(p.k, chunk), value = load(p.v, chunk);
  uint64_t const slot = slot_of(p, chunk.token);
  if (slot >= p.cache_slots) {
    if (int64_t(slot) != kSkippedToken && p.error_word) *p.error_word = FAE_BAD_SLOTS;
    return;
  }
  uint64_t const page = slot / p.page_slots;
  Place const place = {unsigned(page), unsigned(slot - page * p.page_slots)};
  store(p, p.k, chunk, place, key);
  store(p, p.v, chunk, place, value);
}

}  // namespace

cudaError_t launch_write(WriteParams const& p, cudaStream_t stream) {
  uint64_t const ctas = (all_chunks(p) + kThreads - 1) / kThreads;
  if (ctas == 0) return cudaSuccess;
  if (ctas > INT_MAX) return cudaErrorInvalidConfiguration;
  return launch<write_kv>({.grid = dim3(ctas), .threads = kThreads, .use_pdl = p.use_pdl}, stream,
                          p);
}

}  // namespace fae
