// Appends new keys and values to a KV cache, before the attention kernel reads it. On the way it
// applies rotary embeddings to the keys and the queries, and quantises for an FP8 cache. A CTA
// takes all heads of one token of one tensor.
#include <algorithm>

#include "common/attention/rotary.cuh"
#include "common/params/auxiliary.h"
#include "common/ptx/sync.cuh"
#include "common/util/launch.cuh"

namespace fae {
namespace {

constexpr int kThreads = 128;
constexpr int kMaxCtas = 8192;  // for each tensor

constexpr int kWarpChannels = 32 * Channels::kCount;

// The kernel's instances, from the one with the fewest registers.
enum class Width {
  aligned_rotary,  // The rotary channels are a multiple of 16.
  any_rotary,
  wide_head  // A head has more channels than a warp holds at once.
};

// What a CTA does, by blockIdx.y.
enum Job { kKeys, kValues, kQueries, kLengths, kJobs };

FAE_DEVICE void report(AppendParams const& p, fae_index_error error) {
  if (p.error_word) *p.error_word = error;
}

FAE_DEVICE int first_slot(AppendParams const& p, int batch) {
  return p.first_slot ? p.first_slot(batch) : 0;
}

// Called by the whole CTA. No offset is trusted until all of them are known to be in order.
FAE_DEVICE bool offsets_are_valid(SeqlenInfo const& seqlens, int batch) {
  if (!seqlens.cu_seqlens) return true;
  bool valid = true;
  for (int b = threadIdx.x; b < batch; b += kThreads) valid &= seqlens.extent_is_valid(b);
  return __syncthreads_and(valid);
}

// The error that keeps every sequence from being appended, or FAE_INDEX_OK.
FAE_DEVICE fae_index_error offsets_fault(AppendParams const& p) {
  if (!offsets_are_valid(p.q.seqlens, p.batch)) return FAE_BAD_CU_SEQLENS_Q;
  return offsets_are_valid(p.k.seqlens, p.batch) ? FAE_INDEX_OK : FAE_BAD_CU_SEQLENS_K_NEW;
}

FAE_PORTABLE int64_t all_tokens(SeqlenInfo const& seqlens, int batch) {
  return int64_t(seqlens.cu_seqlens ? 1 : batch) * seqlens.rows;
}

// A token of q, k or v. A packed tensor may have tokens before and after its sequences.
struct Token {
  static constexpr int kNoSequence = -1;

  int batch;
  int row;  // in the tensor
  int nth;  // in the sequence, or kNoSequence
};

FAE_DEVICE Token token_at(SeqlenInfo const& seqlens, int batch, int64_t index) {
  if (!seqlens.cu_seqlens) {
    int const row = index % seqlens.rows;
    return {int(index / seqlens.rows), row, row};
  }
  int const row = index;
  int const b = last_at_most(batch + 1, row, [&](int b) { return seqlens.cu_seqlens(b); });
  if (b < 0 || b == batch) return {0, row, Token::kNoSequence};
  return {b, row, row - seqlens.cu_seqlens(b)};
}

// How many of a sequence's tokens in `tensor` are not padding. If it has as many new keys as
// queries, they are those queries' own keys, and so seqused_q counts them too.
FAE_DEVICE int used_tokens(AppendParams const& p, Transfer const& tensor, int batch) {
  if (p.lengths(batch) == kUnusedRow) return 0;
  bool const is_counted =
      p.counts && (!p.has_q || p.q.seqlens.extent(batch).len == p.k.seqlens.extent(batch).len);
  return is_counted ? p.counts(batch) : tensor.seqlens.extent(batch).len;
}

// The error that keeps a whole sequence from being appended, or FAE_INDEX_OK.
FAE_DEVICE fae_index_error fault(AppendParams const& p, int batch) {
  int const length = p.lengths(batch);
  int const keys = used_tokens(p, p.k, batch);
  int const queries = p.rotates_q ? used_tokens(p, p.q, batch) : 0;
  if (length == kUnusedRow) return FAE_INDEX_OK;
  if (!fits(length, p.slots)) return FAE_BAD_SEQUSED_K;
  if (!fits(keys, p.k.seqlens.extent(batch).len)) return FAE_BAD_SEQUSED_Q;
  if (length + keys > p.slots) return FAE_CACHE_IS_FULL;
  if (!fits(first_slot(p, batch), length)) return FAE_BAD_CACHE_LEFTPAD;
  if (!p.k_pages.rows.exists(batch)) return FAE_BAD_CACHE_BATCH_IDX;
  int const rotated = max(keys, p.q_advances ? queries : min(queries, 1));
  bool const passes_table =
      p.rotary.channels > 0 && rotated > 0 && length + rotated > p.rotary.positions;
  return passes_table ? FAE_ROTARY_IS_SHORT : FAE_INDEX_OK;
}

FAE_DEVICE bool is_used(AppendParams const& p, Transfer const& tensor, Token token) {
  return token.nth != Token::kNoSequence && !fault(p, token.batch) &&
         token.nth < used_tokens(p, tensor, token.batch);
}

FAE_DEVICE void write_lengths(AppendParams const& p, fae_index_error of_offsets) {
  for (int b = blockIdx.x * kThreads + threadIdx.x; b < p.batch; b += gridDim.x * kThreads) {
    fae_index_error const error = of_offsets ? of_offsets : fault(p, b);
    if (error != FAE_INDEX_OK) report(p, error);
    if (!p.new_lengths) continue;
    p.new_lengths(b) = error ? kFailedAppend : p.lengths(b) + used_tokens(p, p.k, b);
  }
}

// Reads one token, rotates it, and calls `write(head, col, channels)`. A lane takes eight channels,
// and a head stays within one warp, whose lanes exchange the rotary pairs.
template <DType kDType, bool kAnyWidth, class Write>
FAE_DEVICE void for_each_narrow_head(AppendParams const& p, Transfer const& tensor, Token token,
                                     int position, Write write) {
  int const head_lanes = tensor.from.cols <= 64 ? 8 : tensor.from.cols <= 128 ? 16 : 32;
  int const col = threadIdx.x % head_lanes * Channels::kCount;
  Rotation<kDType, kAnyWidth> const rotation(p.rotary, position, col);
  for (int first = 0; first < tensor.seqlens.heads; first += kThreads / head_lanes) {
    int const head = first + threadIdx.x / head_lanes;
    bool const exists = head < tensor.seqlens.heads && col < tensor.from.cols;
    uint16_t const* const from = tensor.from.at(token.batch, token.row, head);
    auto const* chunk = reinterpret_cast<uint4 const*>(from + col);
    Channels channels = Channels::from<kDType>(exists ? *chunk : uint4{});
    rotation.apply(channels, exists ? from : nullptr);
    if (exists) write(head, col, channels);
  }
}

// The same with a warp for each head, whose lanes take several runs of channels. All runs are
// rotated before any is written, since a head may be rotated in place.
template <DType kDType, class Write>
FAE_DEVICE void for_each_wide_head(AppendParams const& p, Transfer const& tensor, Token token,
                                   int position, Write write) {
  constexpr int kRuns = ceil_div(kMlaHeadDim, kWarpChannels);
  auto const col_of_run = [](int run) {
    return run * kWarpChannels + lane_index() * Channels::kCount;
  };
#pragma unroll 1
  for (int head = threadIdx.x / 32; head < tensor.seqlens.heads; head += kThreads / 32) {
    uint16_t const* const from = tensor.from.at(token.batch, token.row, head);
    Channels runs[kRuns] = {};
#pragma unroll 1
    for (int run = 0; run < kRuns; ++run) {
      int const col = col_of_run(run);
      bool const exists = col < tensor.from.cols;
      auto const* chunk = reinterpret_cast<uint4 const*>(from + col);
      Channels channels = Channels::from<kDType>(exists ? *chunk : uint4{});
      Rotation<kDType, true>(p.rotary, position, col).apply(channels, exists ? from : nullptr);
#pragma unroll
      for (int i = 0; i < kRuns; ++i) runs[i] = i == run ? channels : runs[i];
    }
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (col_of_run(run) < tensor.from.cols) write(head, col_of_run(run), runs[run]);
    }
  }
}

template <DType kDType, Width kWidth, class Write>
FAE_DEVICE void for_each_head(AppendParams const& p, Transfer const& tensor, Token token,
                              int position, Write write) {
  if constexpr (kWidth == Width::wide_head) {
    for_each_wide_head<kDType>(p, tensor, token, position, write);
  } else {
    for_each_narrow_head<kDType, kWidth == Width::any_rotary>(p, tensor, token, position, write);
  }
}

template <DType kDType, Width kWidth>
FAE_DEVICE void append_token(AppendParams const& p, bool is_key, Token token) {
  if (!is_used(p, p.k, token)) return;
  int const batch = token.batch;
  int const slot = p.lengths(batch) + token.nth;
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
      *reinterpret_cast<uint2*>(to + col / 2) = channels.quantized(divisor);
    } else {
      *reinterpret_cast<uint4*>(to + col) = channels.packed<kDType>();
    }
  };
  for_each_head<kDType, kWidth>(p, tensor, token, is_key ? slot : kNoPosition, write);
}

// The queries of a failed sequence stay as they are, since they may be the caller's only copy. So
// does padding, which has no position.
template <DType kDType, Width kWidth>
FAE_DEVICE void rotate_query(AppendParams const& p, Token token) {
  int const position = is_used(p, p.q, token)
                           ? p.lengths(token.batch) + (p.q_advances ? token.nth : 0)
                           : kNoPosition;
  for_each_head<kDType, kWidth>(p, p.q, token, position,
                                [&](int head, int col, Channels const& channels) {
                                  uint16_t* const to = p.q.to.at(token.batch, token.row, head);
                                  *reinterpret_cast<uint4*>(to + col) = channels.packed<kDType>();
                                });
}

template <DType kDType, Width kWidth>
__global__ void __launch_bounds__(kThreads, kWidth == Width::aligned_rotary ? 6 : 5)
    append(__grid_constant__ AppendParams const p) {
  pdl_wait_and_launch_dependents();
  if (blockIdx.y == kQueries && !p.rotates_q) return;
  if (blockIdx.y == kLengths && int64_t(blockIdx.x) * kThreads >= p.batch) return;
  fae_index_error const of_offsets = offsets_fault(p);
  if (blockIdx.y == kLengths) return write_lengths(p, of_offsets);
  SeqlenInfo const& seqlens = blockIdx.y == kQueries ? p.q.seqlens : p.k.seqlens;
  for (int64_t i = blockIdx.x; i < all_tokens(seqlens, p.batch); i += gridDim.x) {
    Token token = token_at(seqlens, p.batch, i);
    if (of_offsets) token.nth = Token::kNoSequence;
    if (blockIdx.y == kQueries) {
      rotate_query<kDType, kWidth>(p, token);
    } else {
      append_token<kDType, kWidth>(p, blockIdx.y == kKeys, token);
    }
  }
}

template <DType kDType>
cudaError_t launch_for_width(LaunchShape shape, cudaStream_t stream, AppendParams const& p) {
  if (std::max(p.k.from.cols, p.v.from.cols) > kWarpChannels) {
    return launch<append<kDType, Width::wide_head>>(shape, stream, p);
  }
  return p.rotary.channels % (2 * Channels::kCount) == 0
             ? launch<append<kDType, Width::aligned_rotary>>(shape, stream, p)
             : launch<append<kDType, Width::any_rotary>>(shape, stream, p);
}

}  // namespace

cudaError_t launch_append(AppendParams const& p, cudaStream_t stream) {
  int64_t const tokens =
      std::max({all_tokens(p.k.seqlens, p.batch),
                p.rotates_q ? all_tokens(p.q.seqlens, p.batch) : 0, int64_t(p.batch)});
  if (tokens == 0) return cudaSuccess;
  LaunchShape const shape = {.grid = dim3(std::min<int64_t>(tokens, kMaxCtas), kJobs),
                             .threads = kThreads,
                             .use_pdl = p.use_pdl};
  return p.dtype == DType::fp16 ? launch_for_width<DType::fp16>(shape, stream, p)
                                : launch_for_width<DType::bf16>(shape, stream, p);
}

}  // namespace fae
