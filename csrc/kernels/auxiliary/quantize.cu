// Quantises q, k and v to e4m3 in one launch, with one descale for each head and block of
// FAE_FP8_BLOCK tokens (block quantisation, as in FlashAttention 3).
//
// A CTA takes a few heads of one block of tokens, with a quad for each token. It keeps a head in
// registers from the search for the largest value to the store, so the input is read once. The next
// head loads meanwhile.
#include <algorithm>

#include "common/ptx/sync.cuh"
#include "common/util/launch.cuh"
#include "kernels/auxiliary/quantize_row.cuh"
#include "kernels/fill_padding.cuh"

namespace fae {
namespace {

constexpr int kTokens = FAE_FP8_BLOCK;
constexpr int kThreads = 4 * kTokens;
constexpr int kWarps = kThreads / 32;
constexpr float kE4m3Max = 448.f;

// This is small, so that a block of zeros never sets the scale of a sum over V
// (attention/v_descale.cuh). But the product of q's and k's descales must stay a normal float.
constexpr float kMinDescale = 0x1p-48f;

struct TokenBlock {
  int batch;  // -1 or the batch size for rows that are in no sequence
  int index;  // in its sequence
  int first_row;
  int rows;  // to write; 0 or less in a spare token tile
  int used;  // of those, to read
  bool is_valid;
};

// What a CTA works on.
struct Work {
  enum class Of { q, k, v } tensor;
  QuantizeJob const& job;
  SeqlenInfo const& seqlens;
  bool is_rotated;
  Range heads;
  int token_tile;
};

// Neighbouring CTAs take neighbouring heads, which are usually neighbours in memory.
FAE_DEVICE Work find_work(QuantizeParams const& p) {
  int const first_of_k = p.q.ctas();
  int const first_of_v = first_of_k + p.k.ctas();
  bool const is_q = blockIdx.x < first_of_k, is_v = blockIdx.x >= first_of_v;
  QuantizeJob const& job = is_q ? p.q : is_v ? p.v : p.k;
  SeqlenInfo const& seqlens = is_q ? p.layout.q : p.layout.k;
  int const cta = blockIdx.x - (is_q ? 0 : is_v ? first_of_v : first_of_k);
  int const token_tile = job.head_sets.quotient(cta);
  int const head = (cta - token_tile * job.head_sets.value) * job.heads_per_cta;
  Range const heads = {head, min(head + job.heads_per_cta, seqlens.heads)};
  return {is_q   ? Work::Of::q
          : is_v ? Work::Of::v
                 : Work::Of::k,
          job,
          seqlens,
          !is_v && p.hadamard.channels > 0,
          heads,
          token_tile};
}

FAE_DEVICE TokenBlock block_of_extent(int batch, int index, Span extent, int length,
                                      bool is_valid) {
  int const before = index * kTokens;
  return {.batch = batch,
          .index = index,
          .first_row = extent.start + before,
          .rows = extent.len - before,
          .used = length - before,
          .is_valid = is_valid};
}

// The block of tokens in this CTA's token tile. With a bad cu_seqlens, the whole tensor counts as
// one invalid sequence.
FAE_DEVICE TokenBlock find_block(BatchLayout const& layout, Work const& work, bool extents_valid) {
  SeqlenInfo const& seqlens = work.seqlens;
  if (!extents_valid) {
    int const index = min(work.token_tile, ceil_div(seqlens.rows, kTokens));
    return block_of_extent(-1, index, {0, seqlens.rows}, 0, false);
  }
  int batch, index;
  if (seqlens.cu_seqlens) {
    auto const start = [&](int b) {
      return b < 0 ? 0 : b > layout.batch ? seqlens.rows : seqlens.cu_seqlens(b);
    };
    auto const first_tile = [&](int b) { return first_varlen_tile(b, start(b)); };
    batch = last_at_most(layout.batch + 1, work.token_tile, first_tile);
    index = work.token_tile - first_tile(batch);
    if (batch < 0 || batch == layout.batch) {
      return block_of_extent(batch, index, {start(batch), start(batch + 1) - start(batch)}, 0,
                             true);
    }
  } else {
    batch = work.job.by_blocks.quotient(work.token_tile);
    index = work.token_tile - batch * work.job.blocks;
  }
  bool const is_valid = layout.is_valid(batch);
  return block_of_extent(batch, index, seqlens.extent(batch),
                         is_valid ? seqlens.span(batch).len : 0, is_valid);
}

// Writes the descales past a sequence's last token, which no block of tokens writes.
FAE_DEVICE void fill_descales(Work const& work, int batch, bool is_valid) {
  int const first = is_valid ? ceil_div(work.seqlens.span(batch).len, kTokens) : 0;
#pragma unroll 1
  for (int block = first + threadIdx.x; block < work.job.blocks; block += kThreads) {
#pragma unroll 1
    for (int head = work.heads.begin; head < work.heads.end; ++head) {
      work.job.descales(batch, head, block) = is_valid ? kMinDescale : NAN;
    }
  }
}

// The max over the CTA. `x` is not negative, so the floats can be compared by their bits.
FAE_DEVICE float cta_max(float x, int head) {
  __shared__ unsigned buffers[2][kWarps];  // a fast warp may be one head ahead
  unsigned* const of_warps = buffers[head & 1];
  unsigned const of_warp = __reduce_max_sync(kWholeWarp, __float_as_uint(x));
  if (lane_index() == 0) of_warps[threadIdx.x / 32] = of_warp;
  __syncthreads();
  return __uint_as_float(__reduce_max_sync(kWholeWarp, of_warps[lane_index() % kWarps]));
}

// The keys' mean that concerns this head, or null if none is subtracted.
FAE_DEVICE uint16_t const* mean_for(QuantizeParams const& p, Work const& work, TokenBlock block,
                                    int head) {
  if (!p.score_offsets || work.tensor == Work::Of::v || block.used <= 0) return nullptr;
  int const kv_head = work.tensor == Work::Of::q ? floor_div(head, p.layout.group) : head;
  int const nth_head = block.batch * p.layout.k.heads + kv_head;
  return p.key_means.is_used[nth_head] ? p.key_means.of(nth_head) : nullptr;
}

// The mean is subtracted from k. For q, the dot product with the mean is stored as the row's score
// offset, which the attention kernel adds back. A block that is not valid is stored as NaN.
template <class Row>
FAE_DEVICE void quantize_heads(QuantizeParams const& p, Work const& work, TokenBlock block) {
  static_assert(kThreads == kTokens * Row::kLanes);
  extern __shared__ uint4 dynamic_smem[];
  auto& buffer = reinterpret_cast<typename Row::LoadBuffer&>(dynamic_smem);
  TensorView const &from = work.job.from, &to = work.job.to;
  int const token = threadIdx.x / Row::kLanes;
  int const row = block.first_row + token;
  auto const start_load = [&](int head) {
    Row::start_load(buffer, from.at(block.batch, row, head), token < block.used ? from.cols : 0);
  };
  start_load(work.heads.begin);
#pragma unroll 1
  for (int head = work.heads.begin; head < work.heads.end; ++head) {
    typename Row::Mean mean = {mean_for(p, work, block, head), p.key_means.cols};
    Row::finish_load();
    if (work.tensor == Work::Of::q && p.score_offsets) {
      float const offset = mean.values ? Row::dot(buffer, mean) : 0.f;
      if (token < block.rows && threadIdx.x % Row::kLanes == 0) {
        p.score_offsets(block.batch, head, row) = offset;
      }
    }
    // Padding tokens stay zeros.
    if (work.tensor != Work::Of::k || token >= block.used) mean.values = nullptr;
    Row values(buffer, mean, p.hadamard, work.is_rotated, [&] {
      if (head + 1 < work.heads.end) start_load(head + 1);
    });
    float const largest = cta_max(values.max_finite_magnitude(), head);
    float const descale = fmaxf(largest * (1 / kE4m3Max), kMinDescale);
    values.store(to.at(block.batch, row, head), token < block.rows ? 2 * to.cols : 0,
                 block.is_valid ? __frcp_rn(descale) : NAN);
    if (threadIdx.x == 0 && block.used > 0 && block.is_valid) {
      work.job.descales(block.batch, head, block.index) = descale;
    }
  }
}

// Called by a whole CTA.
FAE_DEVICE bool check_extents(QuantizeParams const& p) {
  return extents_are_valid<kThreads>(p.layout, [&](fae_index_error error) {
    if (p.error_word && blockIdx.x == 0) *p.error_word = error;
  });
}

__global__ void __launch_bounds__(kThreads)
    check_extents_once(__grid_constant__ QuantizeParams const p) {
  pdl_wait_and_launch_dependents();
  bool const valid = check_extents(p);
  if (threadIdx.x == 0) *p.extents_valid = valid;
}

// A second CTA on the SM works while the first one waits, if its registers fit.
template <DType kDType, int kCols>
__global__ void __launch_bounds__(kThreads, kCols <= 128 ? 2 : 1)
    quantize(__grid_constant__ QuantizeParams const p) {
  pdl_wait_and_launch_dependents();
  BatchLayout const& layout = p.layout;
  Work const work = find_work(p);
  auto const report = [&](fae_index_error error) {
    if (p.error_word && work.heads.begin == 0) *p.error_word = error;
  };
  bool const extents_valid =
      p.extents_valid ? *p.extents_valid : !layout.q.cu_seqlens || check_extents(p);
  if (int const batch = work.token_tile; batch < layout.batch) {
    if (extents_valid && !layout.is_valid(batch) && threadIdx.x == 0) report(layout.fault(batch));
    fill_descales(work, batch, extents_valid && layout.is_valid(batch));
  }

  TokenBlock block = find_block(layout, work, extents_valid);
  if (block.rows <= 0) return;
  if (block.used > 0 && block.index >= work.job.blocks) {
    block.is_valid = false;
    if (threadIdx.x == 0) report(FAE_DESCALE_IS_SHORT);
  }
  quantize_heads<QuadRow<kDType, kCols>>(p, work, block);
}

template <DType kDType, int kCols>
cudaError_t launch_for_cols(QuantizeParams const& p, LaunchShape shape, cudaStream_t stream) {
  shape.smem_bytes = sizeof(typename QuadRow<kDType, kCols>::LoadBuffer);
  return launch<quantize<kDType, kCols>>(shape, stream, p);
}

template <DType kDType>
cudaError_t launch_for_head_size(QuantizeParams const& p, LaunchShape shape, cudaStream_t stream) {
  static_assert(kMaxFp8HeadDim <= 256, "a wider head needs a wider instance of the kernel");
  int const cols = std::max(p.k.from.cols, p.v.from.cols);
  return cols <= 64    ? launch_for_cols<kDType, 64>(p, shape, stream)
         : cols <= 128 ? launch_for_cols<kDType, 128>(p, shape, stream)
                       : launch_for_cols<kDType, 256>(p, shape, stream);
}

}  // namespace

cudaError_t launch_quantize(QuantizeParams const& p, cudaStream_t stream) {
  int const ctas = p.q.ctas() + p.k.ctas() + p.v.ctas();
  if (ctas == 0) return cudaSuccess;
  if (p.extents_valid) {
    LaunchShape const one = {.grid = dim3(1), .threads = kThreads, .use_pdl = p.use_pdl};
    if (cudaError_t const error = launch<check_extents_once>(one, stream, p)) return error;
  }
  LaunchShape const shape = {.grid = dim3(ctas), .threads = kThreads, .use_pdl = p.use_pdl};
  return p.dtype == DType::fp16 ? launch_for_head_size<DType::fp16>(p, shape, stream)
                                : launch_for_head_size<DType::bf16>(p, shape, stream);
}

}  // namespace fae
