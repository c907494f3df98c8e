#include "api/cache_arguments.h"

#include <optional>

#include "api/describe.h"

namespace fae {
namespace {

// If `part` is a slice of the channels of `whole`, the channel at which it begins.
std::optional<int64_t> first_channel(fae_tensor const& part, fae_tensor whole) {
  int64_t const first = (intptr_t(part.data) - intptr_t(whole.data)) / element_bytes(whole.dtype);
  if (first < 0 || first + Shape(part).cols() > Shape(whole).cols()) return std::nullopt;
  whole.data = part.data;
  whole.sizes[whole.ndim - 1] = Shape(part).cols();
  return is_same_view(part, whole) ? std::optional(first) : std::nullopt;
}

}  // namespace

bool is_one_element(fae_tensor const& tensor) {
  Shape const shape(tensor);
  return std::count(shape.sizes, shape.sizes + shape.ndim, 1) == tensor.ndim;
}

void check_tokens_fit_caches(fae_tensor const& k, fae_tensor const& v, fae_tensor const& k_cache,
                             fae_tensor const& v_cache, Pointers pointers) {
  int const stored = k_cache.dtype == FAE_FLOAT8_E4M3 ? FAE_FLOAT8_E4M3 : k.dtype;
  Shape const cache(k_cache);
  Shape const tokens = Shape(k).with_heads(cache.heads()).with_cols(cache.cols());
  int64_t const head_dim_v = Shape(v_cache).cols();
  Argument("k_cache", k_cache, pointers).is(stored, cache, "").has_aligned_rows().is_writable();
  Argument("v_cache", v_cache, pointers)
      .is(stored, cache.with_cols(head_dim_v), "that of k_cache, but for the head size")
      .has_aligned_rows()
      .is_writable();
  Argument("k", k, pointers)
      .is(k.dtype, tokens, "k_cache's heads and head size")
      .has_aligned_rows();
  Argument("v", v, pointers)
      .is(k.dtype, tokens.with_cols(head_dim_v), "k's, with the head size of v_cache")
      .has_aligned_rows();
}

bool are_same_channels(fae_tensor const& k, fae_tensor const& v, fae_tensor const& k_cache,
                       fae_tensor const& v_cache) {
  auto const first = first_channel(v_cache, k_cache);
  return first && first == first_channel(v, k);
}

void CacheArguments::check(int64_t batch, Pointers pointers) const {
  Argument("cache_batch_idx", batch_idx, pointers).is(FAE_INT32, {batch}, "one per sequence");
  Argument("cache_leftpad", leftpad, pointers).is(FAE_INT32, {batch}, "one per sequence");
  if (given(block_table)) {
    Shape const table(block_table);
    auto const is_size = [](int64_t size) { return 0 <= size && size <= kMaxRows; };
    if (block_table.ndim != 2 || !is_size(table.sizes[0]) || !is_size(table.sizes[1])) {
      fail(kInvalid, "block_table has shape %s. Give it shape (batch, max_pages).",
           table.text().c_str());
    }
    int64_t const rows = given(batch_idx) ? table.sizes[0] : batch;
    Argument("block_table", block_table, pointers)
        .is(FAE_INT32, {rows, table.sizes[1]}, "one row per sequence");
    Argument("block_table_v", block_table_v, pointers).is(FAE_INT32, table, "that of block_table");
    return;
  }
  if (given(block_table_v)) {
    fail(kInvalid, "block_table_v is given without block_table. Give the pages of k there.");
  }
  if (!given(batch_idx) && k.sizes[0] < batch) {
    fail(kInvalid,
         "k_cache has %" PRId64 " rows, for %" PRId64
         " sequences. Give it a row for each, or give cache_batch_idx or block_table.",
         k.sizes[0], batch);
  }
}

int CacheArguments::slots() const {
  int64_t const pages = given(block_table) ? block_table.sizes[1] : 1;
  return std::min<int64_t>(pages * size_from_end(k, 3), kMaxRows);
}

PageTable CacheArguments::pages_in(fae_tensor const& table, int batch) const {
  int const pages = k.ndim == 4 ? k.sizes[0] : batch;
  if (given(table)) {
    return {strided<int const>(table, 2),
            FastDivmod::of(std::max(size_from_end(k, 3), 1)),
            pages,
            FAE_BAD_BLOCK_TABLE,
            {strided<int const>(batch_idx), int(table.sizes[0])}};
  }
  return {strided<int const>(batch_idx), FastDivmod::of(kMaxRows), pages, FAE_BAD_CACHE_BATCH_IDX};
}

void DescaleArgument::check(int64_t batch, int64_t kv_heads, Blocks blocks,
                            Pointers pointers) const {
  if (tensor.dtype != FAE_FLOAT8_E4M3) return;
  Argument const argument(name, descale, pointers);
  if (is_one_element(descale)) {
    argument.is(FAE_FLOAT32, descale, "");
  } else if (descale.ndim != 3 || blocks == Blocks::none) {
    argument.is(FAE_FLOAT32, {batch, kv_heads},
                blocks == Blocks::none ? "one per sequence and KV head, or a single element"
                                       : "one per sequence and KV head, or a single element, or "
                                         "(batch, heads, blocks of 128 tokens)");
  } else {
    Shape const shape(tensor);
    int64_t const count = blocks == Blocks::exactly
                              ? ceil_div(shape.rows(), FAE_FP8_BLOCK)
                              : std::clamp<int64_t>(descale.sizes[2], 0, kMaxRows);
    argument.is(FAE_FLOAT32, {batch, shape.heads(), count},
                "one per sequence, head and block of 128 tokens");
  }
}

Descale DescaleArgument::describe() const {
  if (tensor.dtype != FAE_FLOAT8_E4M3 || !given(descale)) return {};
  if (is_one_element(descale)) return {{static_cast<float const*>(descale.data)}, 1, kMaxRows};
  if (descale.ndim == 3) return {strided<float const>(descale, 3), 1, int(descale.sizes[2])};
  int const group = size_from_end(tensor, 2) / std::max<int>(descale.sizes[1], 1);
  return {strided<float const>(descale, 2), group, kMaxRows};
}

}  // namespace fae
