// Appends keys and values to a cache, and turns keys and queries by their rotary angles. A warp
// takes one head of one token, and each lane 8 channels.
#include <algorithm>

#include "common/e4m3.cuh"
#include "common/launch.cuh"
#include "common/passes.h"
#include "common/sync.cuh"

namespace fae {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;
constexpr int kMaxBlocks = 8192;

struct Token {
  int batch;
  int index;  // among the new ones
  int head;
};

template <DType kDType>
class Appender {
 public:
  FAE_DEVICE explicit Appender(AppendParams const& params) : p_(params), col_(8 * lane_index()) {}

  FAE_DEVICE void run() {
    int64_t const thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
    for (int64_t batch = thread; batch < p_.batch; batch += gridDim.x * kThreads) {
      fae_index_error const error = fault(batch);
      if (error != FAE_INDEX_OK) report(error);
      if (p_.new_lengths) {
        p_.new_lengths(batch) = error ? kFailedAppend : p_.lengths(batch) + p_.k.tokens;
      }
    }
    // The three tensors go to different warps, so that a single token waits for memory only once.
    int64_t const k_rows = rows_of(p_.k);
    for (int64_t row = thread / 32; row < 2 * k_rows + rows_of(p_.q); row += gridDim.x * kWarps) {
      if (row < k_rows) {
        append(p_.k, p_.k_pages, p_.k_descale, token_at(p_.k, row), true);
      } else if (row < 2 * k_rows) {
        append(p_.v, p_.v_pages, p_.v_descale, token_at(p_.v, row - k_rows), false);
      } else {
        turn_query(token_at(p_.q, row - 2 * k_rows));
      }
    }
  }

 private:
  FAE_DEVICE int64_t rows_of(Transfer const& tensor) const {
    return int64_t(p_.batch) * tensor.tokens * tensor.heads;
  }

  static FAE_DEVICE Token token_at(Transfer const& tensor, int64_t row) {
    int64_t const token = row / tensor.heads;
    return {int(token / tensor.tokens), int(token % tensor.tokens), int(row % tensor.heads)};
  }

  FAE_DEVICE void report(fae_index_error error) const {
    if (p_.error_word) *p_.error_word = error;
  }

  // What stops a whole sequence.
  FAE_DEVICE fae_index_error fault(int batch) const {
    int const length = p_.lengths(batch);
    if (length < 0 || length > p_.slots) return FAE_BAD_SEQUSED_K;
    if (length + p_.k.tokens > p_.slots) return FAE_CACHE_IS_FULL;
    if (first_slot(batch) < 0 || first_slot(batch) > length) return FAE_BAD_CACHE_LEFTPAD;
    int const turned = greater(p_.k.tokens, p_.q_advances ? p_.q.tokens : lesser(p_.q.tokens, 1));
    if (p_.rotary.channels > 0 && turned > 0 && length + turned > p_.rotary.positions) {
      return FAE_ROTARY_IS_SHORT;
    }
    return FAE_INDEX_OK;
  }

  FAE_DEVICE int first_slot(int batch) const { return p_.first_slot ? p_.first_slot(batch) : 0; }

  FAE_DEVICE void append(Transfer const& tensor, PageTable const& table, Descale const& descale,
                         Token token, bool turns) {
    load(tensor, token);
    if (fault(token.batch)) return;
    int const slot = p_.lengths(token.batch) + token.index;
    // K and V are written together or not at all.
    if (!p_.k_pages.has(p_.k_pages.page_of(token.batch, slot)) ||
        !p_.v_pages.has(p_.v_pages.page_of(token.batch, slot))) {
      return report(table.bad_id);
    }
    if (turns) turn(slot);
    if (col_ >= tensor.from.cols) return;
    uint16_t* row = tensor.to.at(table.page_of(token.batch, slot), table.row_of(slot), token.head);
    if (!p_.cache_is_e4m3) return store(row);
    float const unit =
        descale.at(token.batch, token.head, slot - first_slot(token.batch), p_.error_word);
    auto const stored = [&](int i) { return __fdiv_rn(values_[i], unit); };
    *reinterpret_cast<uint2*>(row + col_ / 2) = {
        pack_e4m3(stored(0), stored(1), stored(2), stored(3)),
        pack_e4m3(stored(4), stored(5), stored(6), stored(7))};
  }

  // The queries of a failed sequence stay as they are, since they may be the caller's only copy.
  FAE_DEVICE void turn_query(Token token) {
    load(p_.q, token);
    if (!fault(token.batch)) turn(p_.lengths(token.batch) + (p_.q_advances ? token.index : 0));
    if (col_ < p_.q.from.cols) store(p_.q.to.at(token.batch, token.index, token.head));
  }

  FAE_DEVICE void load(Transfer const& tensor, Token token) {
    uint16_t const* row = tensor.from.at(token.batch, token.index, token.head);
    uint4 const chunk =
        col_ < tensor.from.cols ? *reinterpret_cast<uint4 const*>(row + col_) : uint4{};
    uint32_t const words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float2 const pair = unpack_pair<kDType>(words[i]);
      values_[2 * i] = pair.x;
      values_[2 * i + 1] = pair.y;
    }
  }

  FAE_DEVICE void store(uint16_t* row) const {
    auto const word = [&](int i) { return pack_pair<kDType>(values_[i], values_[i + 1]); };
    *reinterpret_cast<uint4*>(row + col_) = {word(0), word(2), word(4), word(6)};
  }

  // The pair (a, b) becomes (a cos - b sin, b cos + a sin). By the whole warp.
  FAE_DEVICE void turn(int position) {
    Rotary const& rotary = p_.rotary;
    if (rotary.channels == 0) return;
    int const half = rotary.channels / 2;
    int const other_lane = (col_ < half ? col_ + half : col_ - half) / 8;
    float partners[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      partners[i] =
          rotary.interleaved ? values_[i ^ 1] : __shfl_sync(kWholeWarp, values_[i], other_lane);
    }
    if (col_ >= rotary.channels) return;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      int const channel = col_ + i;
      bool const is_first = rotary.interleaved ? i % 2 == 0 : channel < half;
      int const pair = rotary.interleaved ? channel / 2 : is_first ? channel : channel - half;
      float const sin = table_value(rotary.sin(position, pair));
      values_[i] = values_[i] * table_value(rotary.cos(position, pair)) +
                   partners[i] * (is_first ? -sin : sin);
    }
  }

  FAE_DEVICE float table_value(char const& bytes) const {
    if (p_.rotary.is_fp32) return reinterpret_cast<float const&>(bytes);
    return unpack_pair<kDType>(reinterpret_cast<uint16_t const&>(bytes)).x;
  }

  AppendParams const& p_;
  int col_;
  float values_[8];
};

template <DType kDType>
__global__ void __launch_bounds__(kThreads) append(__grid_constant__ AppendParams const params) {
  wait_for_earlier_kernels();
  Appender<kDType>(params).run();
}

}  // namespace

cudaError_t launch_append(AppendParams const& p, cudaStream_t stream) {
  if (p.batch == 0) return cudaSuccess;
  double const rows = p.batch * (2. * p.k.tokens * p.k.heads + 1. * p.q.tokens * p.q.heads);
  LaunchShape const shape = {.blocks = dim3(std::min<double>(rows / kWarps + 1, kMaxBlocks)),
                             .threads = kThreads,
                             .overlap = p.overlap_launches};
  return p.dtype == DType::fp16 ? launch<append<DType::fp16>>(shape, stream, p)
                                : launch<append<DType::bf16>>(shape, stream, p);
}

}  // namespace fae
