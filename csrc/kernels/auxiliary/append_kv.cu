// Appends new keys and values to a KV cache, before the attention kernel reads it. On the way it
// applies rotary embeddings to the keys and the queries, and quantises for an FP8 cache. A CTA
// takes all heads of one token of one tensor.
#include <algorithm>

#include "common/attention/rotary.cuh"
#include "common/params/auxiliary.h"
#include "common/ptx/sync.cuh"
#include "common/util/fp8.cuh"
#include "common/util/launch.cuh"

namespace fae {
namespace {

constexpr int kThreads = 128;
constexpr int kMaxCtas = 8192;  // for each tensor

// What a CTA does, by blockIdx.y.
enum Job { kKeys, kValues, kQueries, kLengths, kJobs };

FAE_DEVICE void report(AppendParams const& p, fae_index_error error) {
  if (p.error_word) *p.error_word = error;
}

FAE_DEVICE int first_slot(AppendParams const& p, int batch) {
  return p.first_slot ? p.first_slot(batch) : 0;
}

// How many of a sequence's tokens in `tensor` are not padding.
FAE_DEVICE int used_tokens(AppendParams const& p, Transfer const& tensor, int batch) {
  if (p.lengths(batch) == kUnusedRow) return 0;
  return p.counts ? p.counts(batch) : tensor.tokens;
}

// The error that keeps a whole sequence from being appended, or FAE_INDEX_OK.
FAE_DEVICE fae_index_error fault(AppendParams const& p, int batch) {
  int const length = p.lengths(batch);
  int const keys = used_tokens(p, p.k, batch);
  int const queries = used_tokens(p, p.q, batch);
  if (length == kUnusedRow) return FAE_INDEX_OK;
  if (!fits(length, p.slots)) return FAE_BAD_SEQUSED_K;
  if (!fits(keys, p.k.tokens)) return FAE_BAD_SEQUSED_Q;
  if (length + keys > p.slots) return FAE_CACHE_IS_FULL;
  if (!fits(first_slot(p, batch), length)) return FAE_BAD_CACHE_LEFTPAD;
  int const rotated = max(keys, p.q_advances ? queries : min(queries, 1));
  bool const passes_table =
      p.rotary.channels > 0 && rotated > 0 && length + rotated > p.rotary.positions;
  return passes_table ? FAE_ROTARY_IS_SHORT : FAE_INDEX_OK;
}

FAE_DEVICE void write_lengths(AppendParams const& p) {
  for (int b = blockIdx.x * kThreads + threadIdx.x; b < p.batch; b += gridDim.x * kThreads) {
    fae_index_error const error = fault(p, b);
    if (error != FAE_INDEX_OK) report(p, error);
    if (!p.new_lengths) continue;
    p.new_lengths(b) = error ? kFailedAppend : p.lengths(b) + used_tokens(p, p.k, b);
  }
}

// Reads one token, rotates it, and calls `write(head, col, channels)`. A lane takes eight channels,
// and a head stays within one warp, whose lanes exchange the rotary pairs.
template <DType kDType, class Write>
FAE_DEVICE void for_each_head(AppendParams const& p, Transfer const& tensor, int batch, int token,
                              int position, Write write) {
  static_assert(kMaxHeadDim <= 32 * Channels::kCount, "a head must fit in one warp");
  int const head_lanes = tensor.from.cols <= 64 ? 8 : tensor.from.cols <= 128 ? 16 : 32;
  int const col = threadIdx.x % head_lanes * Channels::kCount;
  Rotation<kDType> const rotation(p.rotary, position, col);
  for (int first = 0; first < tensor.heads; first += kThreads / head_lanes) {
    int const head = first + threadIdx.x / head_lanes;
    bool const exists = head < tensor.heads && col < tensor.from.cols;
    auto const* chunk = reinterpret_cast<uint4 const*>(tensor.from.at(batch, token, head) + col);
    Channels channels = Channels::from<kDType>(exists ? *chunk : uint4{});
    rotation.apply(channels);
    if (exists) write(head, col, channels);
  }
}

template <DType kDType>
FAE_DEVICE void append_token(AppendParams const& p, bool is_key, int batch, int token) {
  if (fault(p, batch) || token >= used_tokens(p, p.k, batch)) return;
  int const slot = p.lengths(batch) + token;
  Place const place = p.k_pages.place_of(slot);
  int const k_page = p.k_pages.pages_of(batch).page_at(place);
  int const v_page = p.v_pages.pages_of(batch).page_at(place);
  if (!p.k_pages.has(k_page) || !p.v_pages.has(v_page)) return report(p, p.k_pages.bad_id);

  Transfer const& tensor = is_key ? p.k : p.v;
  Descale const& descale = is_key ? p.k_descale : p.v_descale;
  uint16_t* const row = tensor.to.at(is_key ? k_page : v_page, place.row, 0);
  auto const write = [&](int head, int col, Channels const& channels) {
    uint16_t* const to = row + head * tensor.to.head_stride;
    if (p.cache_is_e4m3) {
      float const divisor = descale.at(batch, head, slot - first_slot(p, batch), p.error_word);
      auto const stored = [&](int i) { return __fdiv_rn(channels.v[i], divisor); };
      *reinterpret_cast<uint2*>(to + col / 2) = {
          pack_e4m3(stored(0), stored(1), stored(2), stored(3)),
          pack_e4m3(stored(4), stored(5), stored(6), stored(7))};
    } else {
      *reinterpret_cast<uint4*>(to + col) = channels.packed<kDType>();
    }
  };
  for_each_head<kDType>(p, tensor, batch, token, is_key ? slot : Rotation<kDType>::kNoPosition,
                        write);
}

// The queries of a failed sequence stay as they are, since they may be the caller's only copy. So
// does padding, which has no position.
template <DType kDType>
FAE_DEVICE void rotate_query(AppendParams const& p, int batch, int token) {
  bool const stays = fault(p, batch) || token >= used_tokens(p, p.q, batch);
  int const position =
      stays ? Rotation<kDType>::kNoPosition : p.lengths(batch) + (p.q_advances ? token : 0);
  for_each_head<kDType>(
      p, p.q, batch, token, position, [&](int head, int col, Channels const& channels) {
        *reinterpret_cast<uint4*>(p.q.to.at(batch, token, head) + col) = channels.packed<kDType>();
      });
}

template <DType kDType>
__global__ void __launch_bounds__(kThreads, 8) append(__grid_constant__ AppendParams const p) {
  pdl_wait_and_launch_dependents();
  if (blockIdx.y == kLengths) return write_lengths(p);
  int const tokens = blockIdx.y == kQueries ? p.q.tokens : p.k.tokens;
  for (int64_t i = blockIdx.x; i < int64_t(p.batch) * tokens; i += gridDim.x) {
    if (blockIdx.y == kQueries) {
      rotate_query<kDType>(p, i / tokens, i % tokens);
    } else {
      append_token<kDType>(p, blockIdx.y == kKeys, i / tokens, i % tokens);
    }
  }
}

}  // namespace

cudaError_t launch_append(AppendParams const& p, cudaStream_t stream) {
  if (p.batch == 0) return cudaSuccess;
  int64_t const tokens = int64_t(p.batch) * std::max({p.k.tokens, p.q.tokens, 1});
  LaunchShape const shape = {.grid = dim3(std::min<int64_t>(tokens, kMaxCtas), kJobs),
                             .threads = kThreads,
                             .use_pdl = p.use_pdl};
  return p.dtype == DType::fp16 ? launch<append<DType::fp16>>(shape, stream, p)
                                : launch<append<DType::bf16>>(shape, stream, p);
}

}  // namespace fae
